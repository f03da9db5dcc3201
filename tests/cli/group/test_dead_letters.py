"""`jetray group dead`, and the error of a key in `jetray group keys`."""

import json

from tests.cli.group.rig import Rig
from tests.gateway.api.test_streams import create

ERROR = "KeyError: '\x1b[2J[red]card'" + " and so on" * 20
NAK = b"-NAK " + json.dumps({"jetray_error": ERROR}).encode()
SHOWN = ERROR.replace("\x1b", "\\x1b")


def ids(listing):
    return [int(row.split()[0]) for row in listing.splitlines()[3:]]


async def test_a_consumer_sees_its_own_dead_letters_with_their_errors(jetray_server):
    rig = await Rig.create(jetray_server, "--dead-letter=dead", "--max-deliver=1")
    transform = {"src": "dead", "dest": "kept"}
    await create(rig.client, "DEAD", subjects=["dead"], subject_transform=transform)
    assert await rig.cli("dead") == "0 dead letters in stream DEAD.\n"
    for count, key in enumerate([b"a", b"b c", b"a"], 1):
        await rig.client.request((await rig.deliver(key, b"\xff\x1b\n")).reply, NAK)
        listing = await rig.until_shown(f"{count} dead letter", "dead")

    config = {"durable_name": "P", "ack_policy": "explicit", "max_deliver": 1}
    config |= {"deliver_policy": "new", "metadata": {"jetray.dead_letter": "dead"}}
    await rig.client.api("CONSUMER.CREATE.IN.P", {"stream_name": "IN", "config": config})
    await rig.client.request((await rig.deliver(b"x", group="P")).reply, NAK)
    plain = await rig.until_shown("1 dead letter", "dead", group="P")
    assert ids(plain) == [4] and SHOWN[:40] in plain

    assert listing == await rig.cli("dead") and ids(listing) == [1, 2, 3]
    assert listing.splitlines()[4].split()[2:8] == [
        "in",
        "2",
        "b%20c",
        "1",
        "max_deliver",
        "KeyError:",
    ]
    assert ids(await rig.cli("dead", "--key=b c")) == [2]
    assert "go on with --from 3" in await rig.cli("dead", "--limit=2")
    assert ids(await rig.cli("dead", "--from=3")) == [3]

    shown = await rig.cli("dead", 2)
    assert f"\nJetray-Error: {SHOWN}\n" in shown and shown.endswith("\n\n\\xff\\x1b\\n\n")
    assert (await rig.invoke("dead", 2, "--raw")).stdout_bytes == b"\xff\x1b\n"
    for other in 4, 5:
        assert f"IN.G has no dead letter {other}" in await rig.cli("dead", other, exit_code=1)
    await rig.cli("dead", "--raw", exit_code=2)
    assert "delivery: 1." in await rig.cli("replay", "--key=b c")


async def test_a_subject_that_no_stream_stores_is_named(jetray_server):
    rig = await Rig.create(jetray_server, "--dead-letter=misspelt")
    assert "no stream stores misspelt" in await rig.cli("dead", exit_code=1)


async def test_a_parked_key_has_the_error_in_place_of_a_dead_letter(jetray_server):
    rig = await Rig.create(jetray_server, "--max-deliver=1")
    await rig.client.request((await rig.deliver(b"a")).reply, NAK)
    assert "keeps no dead letters" in await rig.cli("dead", exit_code=1)
    listing = await rig.until_shown("parked", "keys")
    assert SHOWN[:40] in listing and SHOWN not in listing
    assert SHOWN in await rig.cli("keys", "--key=a")
