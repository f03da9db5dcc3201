"""`jetray group create --state` and `jetray group delete`."""

from tests.cli.group.rig import Rig


async def test_no_update_drops_the_state(jetray_server, nats_cli):
    rig, edit = await Rig.create(jetray_server, "--state"), ("consumer", "edit", "IN", "G", "-f")
    await rig.set(b"a", b"kept")
    await rig.cli("create", "--key=header:K", "--state")
    assert "--state are fixed" in await rig.cli("create", "--key=header:K", exit_code=1)

    key, url = "--metadata=jetray.group.key=header:K", jetray_server.url
    assert "jetray.group.state can not be updated" in await nats_cli(url, *edit, key, check=False)
    await nats_cli(url, *edit, key, "--metadata=jetray.group.state=true", "--metadata=owner=ann")
    await nats_cli(url, *edit, "--max-deliver=3")
    assert await rig.cli("state", "a") == "kept\n"


async def test_a_group_is_deleted_once_the_user_knows_what_goes_with_it(jetray_server):
    rig = await Rig.create(jetray_server, "--state")
    await rig.set(b"a", b"kept", outputs=[b"1"])
    assert "Its 1 value will be lost" in await rig.cli("delete", answer="n\n", exit_code=1)
    assert await rig.cli("state", "a") == "kept\n"
    assert "Deleted group G on IN." in await rig.cli("delete", answer="y\n")
    assert await rig.stored() == [b"1"]
    assert "consumer not found" in await rig.cli("delete", "--yes", exit_code=1)
    await rig.cli("create", "--key=header:K", "--state")
    assert await rig.cli("state") == "0 of 0 values\n"


async def test_a_group_whose_outputs_wait_is_deleted_only_by_force(jetray_server):
    rig = await Rig.create(jetray_server, "--state")
    await rig.hold_up(b"1", b"2")
    await rig.cli("delete", "--yes", exit_code=1)
    assert "Outputs waiting: 2." in await rig.cli("outputs")
    assert "2 waiting outputs will be lost" in await rig.cli("delete", "--force", answer="y\n")
    assert "consumer not found" in await rig.cli("outputs", exit_code=1)


async def test_create_makes_no_plain_consumer_on_nats_server(nats_server):
    rig = Rig(nats_server, await nats_server.raw(), [])
    await rig.client.api("STREAM.CREATE.IN", {"name": "IN"})
    assert "is that server jetray?" in await rig.cli("create", "--key=subject", exit_code=1)
    assert (await rig.client.api("STREAM.INFO.IN"))["state"]["consumer_count"] == 0
