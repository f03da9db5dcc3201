"""`create --all` and `restore --all`: every stream, or a failure that names the rest."""

import asyncio
import json
import shutil

import pytest
from nats.js.api import StreamSource

from jetray.backup.client.paging import all_names
from jetray.backup.restore.outline import StreamOutline, in_backup_order, in_restore_order
from tests.backup.client.test_online import ROWS, filled, publish
from tests.backup.samples import offline, online, read_backup, write_backup
from tests.e2e.cluster.test_security import PATIENT, running
from tests.support.waiting import eventually


async def local(*arguments, fails=False):
    return await asyncio.to_thread(offline, *arguments, fails=fails)


async def counts(server):
    js = (await server.connect()).jetstream(timeout=30)
    return {each.config.name: each.state.messages for each in await js.streams_info()}


def write_set(root, **configs):
    root.mkdir()
    for name, config in configs.items():
        write_backup(root / name, ROWS, {"name": name, "subjects": [name], **config})
    return root


async def test_a_recreated_stream_gets_a_full_backup_and_the_rest_increments(server, tmp_path):
    tue, wed = tmp_path / "tue", tmp_path / "wed"
    for name in "ABCD":
        js = await filled(server, 3, name)
    await online(server, "create", "--all", tue)
    await js.delete_stream("B")
    await filled(server, 1, "B")
    await filled(server, 2, "NEW")
    await publish(js, [4], "D")
    (tue / "C" / "stream.arc.s2").write_bytes((tue / "C" / "stream.arc.s2").read_bytes()[:-3])
    said = await online(server, "create", "--all", wed, "--since", tue)
    assert "a full backup of B follows, because B has been created or restored" in said
    assert sorted(each.parent.name for each in wed.glob("*/increment.json")) == ["A", "D"]
    assert "sound: 5 streams" in await local("verify", tue, wed)
    await server.delete_streams()
    await online(server, "restore", "--all", tue, wed)
    assert await counts(server) == {"A": 3, "B": 1, "C": 3, "D": 4, "NEW": 2}


async def test_a_stream_without_a_leader_is_named_and_costs_no_other_backup(
    jetray_cluster, tmp_path, monkeypatch
):
    server, cluster, good, new = (
        jetray_cluster,
        jetray_cluster.broker,
        tmp_path / "a",
        tmp_path / "b",
    )
    js = await filled(server, 2, "A", storage="file")
    await filled(server, 2, "Z", num_replicas=3)
    await online(server, "create", "--all", good)
    await publish(js, [3], "Z")
    lost = await cluster.leader_of("A")
    await cluster.crash(lost)
    await cluster.leader_of("Z")
    monkeypatch.setattr("jetray.gateway.api.leader_client.LEADER_WAIT_S", 0.5)
    monkeypatch.setattr("jetray.gateway.api.leader_client.QUERY_S", 0.2)
    url = cluster.urls[(lost + 1) % 3]

    said = await local("create", "--all", good, "--force", "-s", url, fails=True)
    assert "1 stream could not be saved" in said and "\n  A: " in said and "backup stays" in said
    assert await local("verify", good) == (
        "A: sound: 2 messages, 0 consumers\nZ: sound: 3 messages, 0 consumers\nsound: 2 streams\n"
    )
    await local("create", "--all", new, "-s", url, fails=True)
    assert "A: it could not be saved" in await local("verify", new, fails=True)
    assert len(read_backup(new / "Z")) == 3


async def test_a_set_that_lacks_a_stream_restores_the_rest_and_fails(jetray_server, tmp_path):
    root = write_set(tmp_path / "set", A={})
    (root / "streams.json").write_text('{"streams": ["A"], "missing": ["B"]}')
    said = await online(jetray_server, "restore", "--all", root, fails=True)
    assert "B: it could not be saved" in said and await counts(jetray_server) == {"A": 3}
    (root / "streams.json").write_text('{"streams": null}')
    assert "not finished" in await online(jetray_server, "restore", "--all", root, fails=True)


async def test_no_streams_is_a_failure_that_leaves_the_last_set_alone(server, tmp_path):
    await filled(server, 1)
    await online(server, "create", "--all", tmp_path / "a")
    await server.delete_streams()
    for path in tmp_path / "a", tmp_path / "b":
        assert "no streams" in await online(server, "create", "--all", path, "--force", fails=True)
    assert "sound: 1 stream" in await local("verify", tmp_path / "a")
    assert not (tmp_path / "b").exists()


async def test_a_restore_of_a_set_names_every_obstacle_before_it_begins(server, tmp_path):
    root = write_set(tmp_path / "set", A={}, B={}, C={"subjects": ["s.x"]}, D={"subjects": ["A"]})
    await filled(server, 0)
    js = await filled(server, 1, "B")
    said = await online(server, "restore", "--all", root, fails=True)
    assert "nothing was restored" in said and "B: it exists" in said
    assert "C: its subject s.x overlaps with one of S" in said
    assert "D: its subject A overlaps with one of A" in said
    assert await counts(server) == {"S": 0, "B": 1}
    shutil.rmtree(root / "D")
    await js.delete_stream("S")
    assert "skipped B" in await online(server, "restore", "--all", root, "--skip-existing")
    assert await counts(server) == {"A": 3, "B": 1, "C": 3}


async def test_what_only_jetray_can_judge_is_checked_beforehand_too(tmp_path):
    root = write_set(tmp_path / "set", A={}, B={}, C={"num_replicas": 3}, D={"max_age": 1})
    limited = "accounts: {$G: {jetstream: {max_streams: 1}}}\n"
    async with running(tmp_path, limited) as (_, server):
        said = await online(server, "restore", "--all", root, fails=True)
        assert (
            "\n  C: " in said and "D: max age" in said and "may have 1 streams, and needs 2" in said
        )
        assert await counts(server) == {}


async def test_a_restore_of_a_set_resumes(server, tmp_path):
    root, aside = tmp_path / "set", tmp_path / "aside"
    for name in "ABCDE":
        js = await filled(server, 2, name)
    await js.add_consumer("A", durable_name="c")
    await online(server, "create", "--all", root)
    await server.delete_streams()
    for name in "ABC":  # as a run that was interrupted leaves them
        await online(server, "restore", root / name)
    shutil.copytree(root, aside)
    if server.is_jetray:  # which knows a restored stream even once it has changed
        await publish(js, [3], "B")
    said = await online(server, "restore", "--all", aside)
    assert said.count("is there already") == 3 and "restored D: 2 messages" in said
    assert await counts(server) == dict.fromkeys("ACDE", 2) | {"B": 2 + server.is_jetray}


async def test_a_stream_that_fails_midway_stops_no_other_and_is_resumed(tmp_path):
    root = write_set(
        tmp_path / "set", A={"max_bytes": 999}, B={"max_bytes": 9}, C={"max_bytes": 999}
    )
    async with running(tmp_path, "accounts: {$G: {jetstream: {max_storage: 1MB}}}\n") as (
        _,
        server,
    ):
        said = await online(server, "restore", "--all", root, fails=True)
        assert "Run this again" in said and "B: restore failed" in said
        summary = root / "B" / "backup.json"
        summary.write_text(summary.read_text().replace('"max_bytes": 9', '"max_bytes": 999'))
        await online(server, "restore", "--all", root)
        assert await counts(server) == dict.fromkeys("ABC", 3)


async def test_a_set_restores_with_no_message_copied_twice(jetray_server, tmp_path):
    js = await filled(jetray_server, 3)
    await js.add_stream(name="T", sources=[StreamSource("S")])

    async def holds(count):
        return (await js.stream_info("T")).state.messages == count

    await eventually(lambda: holds(3))
    await online(jetray_server, "create", "--all", tmp_path / "a")
    await jetray_server.delete_streams()
    await online(jetray_server, "restore", "--all", tmp_path / "a")
    await js.publish("s.a", b"last")
    await eventually(lambda: holds(4))
    assert (await js.get_msg("T", 4)).data == b"last"


def test_streams_that_hand_messages_on_are_saved_before_those_that_take_them():
    configs = [
        {"name": "LOG"},
        {"name": "MIRROR", "mirror": {"name": "LOG"}},
        {"name": "SECOND", "retention": "workqueue", "sources": [{"name": "FIRST"}]},
        {"name": "FIRST", "retention": "interest"},
    ]
    assert in_backup_order(list(map(StreamOutline.of, configs))) == [
        "FIRST",
        "SECOND",
        "MIRROR",
        "LOG",
    ]


def test_outputs_come_first_in_the_order_of_streams_and_a_cycle_leaves_the_rest_of_it():
    configs = [
        {"name": "DEAD"},
        {"name": "JOBS", "retention": "workqueue"},
        {"name": "LOG"},
        {"name": "MIRROR", "mirror": {"name": "LOG"}},
    ]
    streams = list(map(StreamOutline.of, configs))
    targets = {"LOG": ["JOBS", "LOG", "GONE"]}
    assert in_backup_order(streams, targets) == ["MIRROR", "LOG", "JOBS", "DEAD"]
    assert in_restore_order(streams, {"JOBS": ["LOG"]}) == ["DEAD", "LOG", "JOBS", "MIRROR"]
    cycle = in_backup_order(streams, targets | {"JOBS": ["LOG"]})
    assert cycle == ["JOBS", "MIRROR", "DEAD", "LOG"]


@pytest.mark.parametrize("deleted", [1, 3, 9])
async def test_no_name_is_missed_when_others_are_deleted_between_pages(deleted):
    names = [f"{number:02}" for number in range(30)]
    lasting, pages = names[9:], []

    async def page_at(offset):
        pages.append(offset)
        if len(pages) == 3:
            del names[:deleted]
        return {"names": names[offset : offset + 4], "total": len(names), "limit": 4}

    assert set(await all_names(page_at, "names")) >= set(lasting)


async def test_a_set_is_verified_and_inspected_and_other_commands_say_what_to_name(
    server, tmp_path
):
    root = tmp_path / "set"
    await filled(server, 2)
    await filled(server, 1, "T")
    await online(server, "create", "--all", root)
    assert (await local("verify", root)).endswith("sound: 2 streams\n")
    assert json.loads(await local("inspect", root))["streams"]["T"]["state"]["messages"] == 1
    assert f"{root}/STREAM" in await local("cat", root, fails=True)
    assert f"{root}/STREAM" in await local("edit", root, tmp_path / "new", fails=True)
    assert "--all" in await online(server, "restore", root, fails=True)
    assert "leave out --all" in await online(server, "restore", "--all", root / "S", fails=True)
    assert "a set" in await online(server, "create", "S", root, "--force", fails=True)
    assert "one stream" in await online(
        server, "create", "--all", root / "S", "--force", fails=True
    )
    (root / "S" / "stream.arc.s2").write_bytes(b"junk")
    said = await local("verify", root, fails=True)
    assert "T: sound" in said and "no sound backup of 1 stream\n  S: " in said


async def test_streams_whose_directories_would_be_one_are_not_saved_over_each_other(
    jetray_server, tmp_path
):
    root = tmp_path / "set"
    js = await filled(jetray_server, 2)
    await js.add_stream(name="s")
    (root / "S").mkdir(parents=True)
    (root / "s").symlink_to("S")  # as a file system that ignores letter case has it
    said = await online(jetray_server, "create", "--all", root, "--force", fails=True)
    assert "another stream's directory" in said and len(read_backup(root / "S")) == 2


async def test_no_command_prints_a_names_control_codes(jetray_server, tmp_path):
    server, name, a, b = jetray_server, "A\x1b]0;x\x07\x9b\u202e", tmp_path / "a", tmp_path / "b"
    raw = await server.raw()
    await raw.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [name]})
    config = {"durable_name": name, "deliver_subject": f"to.{name}"}
    await raw.api(f"CONSUMER.CREATE.{name}.{name}", {"stream_name": name, "config": config})
    await raw.request(name, name.encode(), headers={"A": name})
    outputs = [
        await online(server, "create", "--all", a),
        await online(server, "create", name, a / name, fails=True),
        await local("verify", a),
        await local("inspect", a),
        await local("cat", a / name),
        await online(server, "restore", a / name, fails=True),
        await online(server, "restore", a / name, "--name", "B", "--subject", "b"),
        await online(server, "restore", "--all", a),
        await local("edit", a / name, b / name),
    ]
    (a / name / "stream.arc.s2").unlink()
    outputs.append(await local("verify", a / name, fails=True))
    for output in outputs:
        assert output.replace("\n", "").isprintable() and ("\\x9b" in output or "\\u009b" in output)
    assert json.loads(outputs[4])["payload"] == name


ACCOUNTS = """
accounts:
  ORDERS: {users: {shop: {token: shop}}}
  BILLS: {users: {clerk: {token: clerk}}, max_connections: 1}
  OPS: {system: true, users: {admin: {token: admin}}}
"""


async def fill_accounts(server, *tokens):
    for token in tokens:
        js = (await server.connect(token=token)).jetstream(timeout=30)
        await js.add_stream(name="S", subjects=["s"])
        await js.publish("s", token.encode())


async def first_message(server, token):
    return (await (await server.connect(token=token)).jetstream(timeout=30).get_msg("S", 1)).data


async def test_a_missing_permission_is_named(tmp_path):
    user = "{token: t, permissions: {publish: {deny: $JS.API.STREAM.INFO.S}}}"
    async with running(tmp_path, f"accounts: {{A: {{users: {{u: {user}}}}}}}\n" + PATIENT) as (
        _,
        server,
    ):
        login = "--token", "t", "--timeout", "1s"
        said = await online(server, "create", "S", tmp_path / "a", *login, fails=True)
        assert "permissions violation for publish" in said


async def test_the_owner_saves_and_restores_every_account(tmp_path):
    a, b, data = tmp_path / "a", tmp_path / "b", ("--data", tmp_path / "old")
    async with running(tmp_path / "old", ACCOUNTS + PATIENT) as (_, server):
        await fill_accounts(server, "shop", "clerk")
        await local("create", "--all", a, *data)
        await local("create", "--all", b, "--since", a, *data)
        assert (b / "account.ORDERS" / "S" / "increment.json").exists()
    assert "sound: 2 streams" in await local("verify", a, b)

    data = "--data", tmp_path / "new"
    async with running(tmp_path / "new", ACCOUNTS + PATIENT) as (_, server):
        said = await online(server, "restore", "--all", a, b, "--token", "shop", fails=True)
        assert "cannot reach account BILLS" in said
        await online(server, "restore", "--all", a, b, "--token", "shop", "--account", "ORDERS")
        said = await local("restore", "--all", a, b, *data)
        assert "restored S in account BILLS" in said and "ORDERS is there already" in said
        assert [await first_message(server, each) for each in ("shop", "clerk")] == [
            b"shop",
            b"clerk",
        ]

        await (await server.raw(auth_token="shop")).api("STREAM.DELETE.S")
        one = a / "account.ORDERS" / "S"
        assert "lacks account TYPO" in await local(
            "restore", one, "--account", "TYPO", *data, fails=True
        )
        assert "restored S in account ORDERS" in await local("restore", one, *data)


@pytest.mark.parametrize("token", ["owner", "admin"])
async def test_an_operator_without_the_directory_is_told_what_would_be_left_out(tmp_path, token):
    a, login = tmp_path / "a", ("--token", token)
    async with running(tmp_path, "token: owner\n" + ACCOUNTS + PATIENT) as (_, server):
        await fill_accounts(server, "shop", "clerk", token)
        said = await online(server, "create", "--all", a, *login, fails=True)
        assert "\n  BILLS: 1 stream\n  ORDERS: 1 stream" in said and not a.exists()
        said = await online(server, "create", "S", a, "--account", "ORDERS", *login, fails=True)
        assert "cannot reach account ORDERS" in said
        own = {"owner": "$G", "admin": "OPS"}[token]
        await online(server, "create", "--all", a, "--account", own, *login)
        assert read_backup(a / "S")[0][4] == token.encode()

        said = await online(server, "create", "--all", tmp_path / "b", "--token", "shop")
        assert "BILLS" not in said and read_backup(tmp_path / "b" / "S")[0][4] == b"shop"


async def test_a_restored_stream_that_a_restart_emptied_is_not_taken_for_restored(tmp_path):
    root = write_set(tmp_path / "set", A={"storage": "memory"}, B={"storage": "file"})
    async with running(tmp_path, "") as (cluster, server):
        await online(server, "restore", "--all", root)
        await cluster.crash(0)
        await cluster.start(0)
        await cluster.leader_of("A")
        await cluster.leader_of("B")
        await (await server.connect()).jetstream(timeout=30).purge_stream("B")
        said = await online(server, "restore", "--all", root, fails=True)
        assert "A: it exists" in said and "B: " not in said
        said = await online(server, "restore", "--all", root, "--skip-existing")
        assert "B is there already, with 0 messages; the backup has 3" in said


async def test_the_backup_of_a_stream_that_is_gone_is_pointed_out(jetray_server, tmp_path):
    server, root = jetray_server, tmp_path / "nightly"
    await filled(server, 1, "A")
    js = await filled(server, 2, "LOST")
    await online(server, "create", "--all", root)
    await js.delete_stream("LOST")
    outputs = [await online(server, "create", "--all", root, "--force")]
    await js.delete_stream("A")
    outputs += [await local("verify", root), await online(server, "restore", "--all", root)]
    assert all(f"{root / 'LOST'} is not part of the set" in said for said in outputs)
    assert await counts(server) == {"A": 1}
    assert "2 messages" in await online(server, "restore", root / "LOST")


def test_an_account_whose_streams_were_deleted_during_the_backup_spoils_no_set(tmp_path):
    root = write_set(tmp_path / "set", A={})
    (root / "streams.json").write_text('{"streams": ["A"], "accounts": ["X"]}')
    (write_set(root / "account.X") / "streams.json").write_text('{"streams": []}')
    assert offline("verify", root).endswith("sound: 1 stream\n")
