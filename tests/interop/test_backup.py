"""Backups cross between nats-server and jetray, by the `nats` CLI."""

import asyncio

import pytest
from nats.js.api import ConsumerConfig

from tests.backup.client.test_online import fetch, filled
from tests.backup.samples import offline, online, read_backup


@pytest.mark.parametrize("to_jetray", [True, False], ids=["to_jetray", "from_jetray"])
async def test_a_backup_of_one_server_restores_into_the_other(
    nats_server, jetray_server, nats_cli, tmp_path, to_jetray
):
    source, target = (nats_server, jetray_server) if to_jetray else (jetray_server, nats_server)
    js = await filled(source, 6000)
    await js.publish("s.large", bytes(range(256)) * 4000)
    await js.delete_msg("S", 77)
    await js.add_consumer("S", ConsumerConfig(durable_name="c"))
    for message in await fetch(js, 40):
        await message.ack_sync(30)
    await nats_cli(source.url, "backup", "stream", "S", str(tmp_path / "a"), "--no-progress")
    await nats_cli(target.url, "backup", "restore", "stream", str(tmp_path / "a"), "--no-progress")
    await nats_cli(target.url, "backup", "stream", "S", str(tmp_path / "b"))
    await nats_cli(source.url, "backup", "validate", str(tmp_path / "a"))
    await asyncio.to_thread(offline, "edit", tmp_path / "a", tmp_path / "edited", "--from-seq", 9)
    await nats_cli(source.url, "backup", "validate", str(tmp_path / "edited"))
    rows = read_backup(tmp_path / "a")
    assert len(rows) == 6000 and read_backup(tmp_path / "b") == rows
    restored = (await target.connect()).jetstream(timeout=30)
    assert (await restored.stream_info("S")).state == (await js.stream_info("S")).state
    assert (await fetch(restored, 1))[0].metadata.sequence.stream == 41


async def test_nats_accepts_what_jetray_adds_to_a_backup(
    nats_server, jetray_server, nats_cli, tmp_path
):
    js, group = (
        await filled(jetray_server),
        {"jetray.group.key": "subject", "jetray.group.on_dead": "hold"},
    )
    await js.add_consumer("S", durable_name="c", metadata=group)
    await (await fetch(js, 1))[0].term()
    await online(jetray_server, "create", "S", tmp_path / "a")
    assert "jetray_parked" in await asyncio.to_thread(offline, "inspect", tmp_path / "a")
    await nats_cli(nats_server.url, "backup", "restore", "stream", str(tmp_path / "a"))
    restored = (await nats_server.connect()).jetstream(timeout=30)
    assert (await restored.stream_info("S")).state == (await js.stream_info("S")).state


async def test_the_cli_is_told_of_a_damaged_file(jetray_server, nats_cli, tmp_path):
    js, path = await filled(jetray_server), tmp_path / "a"
    await nats_cli(jetray_server.url, "backup", "stream", "S", str(path))
    await js.delete_stream("S")
    data = bytearray((path / "stream.arc.s2").read_bytes())
    data[len(data) // 2] ^= 1
    (path / "stream.arc.s2").write_bytes(data)
    output = await nats_cli(
        jetray_server.url, "backup", "restore", "stream", str(path), check=False
    )
    assert "restore failed" in output and not await js.streams_info()
