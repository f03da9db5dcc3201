"""Every backup command, with URLs in place of directories."""

import json
import os
import shlex
import sys
from contextlib import chdir

from jetray.backup.storage.object_store import limits
from jetray.backup.storage.object_store.upload import part_bytes_for
from tests.backup.client.test_online import ROWS, filled, publish
from tests.backup.keyed_group import KeyedGroup
from tests.backup.samples import offline, online, read_backup, write_backup
from tests.backup.storage.object_store.samples import large_backup, large_rows
from tests.backup.storage.object_store.servers import BUCKET
from tests.backup.storage.test_sets import ACCOUNTS, counts, fill_accounts, first_message, local
from tests.e2e.cluster.test_security import PATIENT, running
from tests.e2e.test_docs import page_text, run_jetray, shell_lines
from tests.support import tools

FULL = ["backup.json", "stream.arc.s2"]


async def test_the_commands_of_the_manual(jetray_server, s3, tmp_path):
    js = await filled(jetray_server, 3, "ORDERS")
    lines = [line for line in shell_lines(page_text("operations/backup")) if "s3://" in line]
    said = ""
    with chdir(tmp_path):
        for line in lines:
            line = line.replace("s3://acme/", s3 / "")
            said += await run_jetray(jetray_server.url, *shlex.split(line)[1:])
    assert "an increment of ORDERS" in said and "sound: 2 streams" in said
    assert (await js.stream_info("FROM_S3")).state.messages == 3
    assert len(read_backup(tmp_path / "merged")) == 3


async def test_a_command_exits_before_obstores_threads_can_abort_it(jetray_server, s3):
    await filled(jetray_server, 1)
    await online(jetray_server, "create", "S", s3 / "a")
    program = "import atexit, jetray.cli.main as m; atexit.register(print, 'finalized'); m.main()"
    for name, status, lines in ("a", 0, 1), ("missing", 1, 0):
        command = sys.executable, "-c", program, "backup", "cat", s3 / name
        done = await tools.run(*command, check=False, env=os.environ | {"PYTHONUNBUFFERED": ""})
        assert (done.returncode, len(done.stdout.splitlines())) == (status, lines), done


async def test_a_chain_may_lie_partly_in_a_bucket(server, s3, tmp_path):
    js, chain = await filled(server, 2), [s3 / "a", tmp_path / "b", s3 / "c/"]
    await online(server, "create", "S", chain[0])
    await publish(js, [3])
    await online(server, "create", "S", chain[1], "--since", chain[0])
    await publish(js, [4])
    await js.delete_msg("S", 1)
    await online(server, "create", "S", chain[2], "--since", chain[1])
    assert s3.names() == ["a/backup.json", "a/stream.arc.s2", "c/increment.json", "c/increment.s2"]
    assert json.loads(await local("inspect", chain[2]))["increment_after_seq"] == 3
    shown = await local("cat", *chain)
    assert [json.loads(line)["seq"] for line in shown.splitlines()] == [2, 3, 4]
    await local("edit", *chain, s3 / "merged")
    assert await local("cat", s3 / "merged") == shown
    await js.delete_stream("S")
    await online(server, "restore", *chain)
    assert await counts(server) == {"S": 3}


async def test_a_bucket_has_the_layout_of_a_directory(nats_server, nats_cli, s3, tmp_path):
    js, url = await filled(nats_server, 5), nats_server.url
    await nats_cli(url, "backup", "stream", "S", tmp_path / "theirs", "--no-progress")
    assert "sound: 5" in await local("verify", s3.upload(tmp_path / "theirs", "a"))
    await publish(js, [6])
    await online(nats_server, "create", "S", s3 / "a", "--force")
    await local("edit", s3 / "a", s3 / "edited", "--from-seq", 3)
    for name, messages in ("a", 6), ("edited", 4):
        await js.delete_stream("S")
        await nats_cli(url, "backup", "restore", "stream", s3.download(name, tmp_path / name))
        assert await counts(nats_server) == {"S": messages}
        assert f"sound: {messages}" in await local("verify", tmp_path / name)


async def test_a_group_keeps_its_values(jetray_server, s3):
    group = await KeyedGroup.create(jetray_server)
    await group.put({"a": b"1"})
    await online(jetray_server, "create", "--all", s3 / "mon")
    await group.put({"b": b"2"})
    await online(jetray_server, "create", "--all", s3 / "tue", "--since", s3 / "mon")
    await local("edit", s3 / "mon/IN", s3 / "tue/IN", s3 / "hidden", "--obfuscate")
    assert "2 messages, 1 consumer, 2 values" in await local("verify", s3 / "hidden")
    await jetray_server.delete_streams()
    await online(jetray_server, "restore", "--all", s3 / "mon", s3 / "tue")
    assert await group.totals() == {"a": b"1", "b": b"2"}


async def test_every_account_is_saved_and_restored(s3, tmp_path):
    config, data = ACCOUNTS.replace("BILLS", "$B-1") + PATIENT, ("--data", tmp_path / "data")
    async with running(tmp_path / "data", config) as (_, server):
        await fill_accounts(server, "shop")
        await fill_accounts(server, "clerk")
        await local("create", "--all", s3 / "set", *data)
        assert "set/account.$B-1/S/backup.json" in s3.names()
        await (await server.raw(auth_token="shop")).api("STREAM.DELETE.S")
        said = await local("restore", "--all", s3 / "set", *data)
        assert "restored S in account ORDERS" in said and "$B-1 is there already" in said
        assert await first_message(server, "shop") == b"shop"


async def test_a_streams_name_is_its_key_as_it_stands(jetray_server, s3):
    names = ["%41", "A", "a+b&c=größe<'\"~?#"]
    js = (await jetray_server.connect()).jetstream(timeout=30)
    raw = await jetray_server.raw()
    for number, name in enumerate([*names, "bell\a"]):
        await raw.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [str(number)]})
        await js.publish(str(number), name.encode())
    said = await online(jetray_server, "create", "--all", s3 / "a b", fails=True)
    assert "1 stream could not be saved" in said and "back it up by itself" in said
    await raw.api("STREAM.DELETE.bell\a")
    await online(jetray_server, "create", "--all", s3 / "a b", "--force")
    for name in names:
        assert f"a b/{name}/backup.json" in s3.names()
        assert json.loads(await local("cat", s3 / f"a b/{name}"))["payload"] == name


async def test_a_base_that_is_replaced_is_kept_for_its_increment(jetray_server, s3):
    js, sun, mon = await filled(jetray_server, 1), s3 / "sun", s3 / "mon"
    await online(jetray_server, "create", "--all", sun)
    await publish(js, [2])
    await online(jetray_server, "create", "--all", mon, "--since", sun)
    await publish(js, [3])
    assert "--force" in await online(jetray_server, "create", "--all", sun, fails=True)
    said = await online(jetray_server, "create", "--all", sun, "--force")
    assert f"{mon}/S is an increment of it" in said
    assert "2 messages" in await local("verify", sun, mon)
    assert "3 messages" in await local("verify", sun)
    arguments = "create", "--all", f"{sun}/", "--since", sun, "--force"
    assert "is being read" in await online(jetray_server, *arguments, fails=True)


def test_a_replacement_touches_no_other_object(s3, tmp_path):
    others = ["a.txt", "a/data-2026.partial", "a/deeper/backup.json", "a/notes", "ab/backup.json"]
    for name in others:
        s3.store.put(name, b"mine")
    source = write_backup(tmp_path / "source", ROWS)
    offline("edit", source, s3 / "a")
    offline("edit", source, s3 / "a", "--force")
    assert s3.names() == sorted([*others, *(f"a/{name}" for name in FULL)])
    assert {s3.read(name) for name in others} == {b"mine"}
    s3.store.put("b/write.lock", b"mine")
    assert "is not jetray's" in offline("edit", source, s3 / "b", "--force", fails=True)

    root, before = f"s3://{BUCKET}", s3.names()
    offline("edit", source, root)
    offline("edit", source, f"{root}/", "--force", "--to-seq", ROWS[0][0])
    assert "sound: 1 message" in offline("verify", root) and s3.names() == before
    s3.server.store().delete(FULL)


def test_an_object_too_large_to_copy_is_replaced_in_parts(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COPY_BYTES", 1000)
    monkeypatch.setattr(limits, "PART_BYTES", 5 << 20)
    s3.upload(write_backup(tmp_path / "old", ROWS), "a")
    offline("edit", large_backup(tmp_path / "new", 12), s3 / "a", "--force")
    assert s3.names() == [f"a/{name}" for name in FULL]
    assert s3.store.head("a/stream.arc.s2")["e_tag"].endswith('-3"')
    offline("edit", s3 / "a", tmp_path / "back")
    assert read_backup(tmp_path / "back") == large_rows(12)


def test_parts_grow_with_the_stream_and_their_number_is_checked(s3, tmp_path, monkeypatch):
    assert part_bytes_for(1 << 30) == limits.PART_BYTES
    assert part_bytes_for(1 << 40) * limits.MAX_PARTS >= 2 << 40
    assert part_bytes_for(1 << 50) * limits.MAX_PARTS < 5 << 40
    monkeypatch.setattr(limits, "MAX_PARTS", 1)
    monkeypatch.setattr(limits, "LARGEST_PART_BYTES", 5 << 20)
    said = offline("edit", large_backup(tmp_path / "a", 6), s3 / "a", fails=True)
    assert "would have over 5,242,880 bytes" in said
    assert s3.names() == [] and not s3.has_unfinished_upload()
