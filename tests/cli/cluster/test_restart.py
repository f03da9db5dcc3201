"""`jetray restart`, `jetray host stop` and `jetray down` lose no memory stream unless forced."""

import asyncio
import shlex
import sys
from types import SimpleNamespace

import click
import pytest
import yaml
from click.testing import CliRunner
from msgspec.structs import replace

from jetray import version
from jetray.actors.admin_client import ACCESS_FILE, ClusterAccess
from jetray.actors.data_dir import identity
from jetray.actors.hosts import memory_replicas, ssh
from jetray.actors.hosts.host_dir import HostDir, run_root
from jetray.actors.spec import save_spec
from jetray.cli.cluster import restart
from jetray.cli.deploy import host
from jetray.cli.main import main
from jetray.link import handshake
from tests.gateway.api.test_cluster import running
from tests.gateway.api.test_streams import create

QUICK = "actors: {lame_duck_grace: 1ms, lame_duck_spread: 1ms}"


@pytest.fixture(autouse=True)
def _poll_quickly(monkeypatch):
    monkeypatch.setattr(restart, "POLL_S", 0.02)


def access_to(cluster):
    spec = cluster.machines[-1].spec
    return ClusterAccess(identity.FORMAT, spec.credentials, list(spec.seeds), cluster.urls, "")


async def fill(client, name, consumer=None, **config):
    """A stream of 100 messages, whose consumer has acked the first."""
    await create(client, name, **config)
    for number in range(100):
        await client.request(name, b"%d" % number)
    fields = {"durable_name": "C", "ack_policy": "explicit", **(consumer or {})}
    await client.api(f"CONSUMER.CREATE.{name}.C", {"stream_name": name, "config": fields})
    await client.request((await client.request(f"$JS.API.CONSUMER.MSG.NEXT.{name}.C")).reply)


async def state_of(client, name):
    stream = await client.api(f"STREAM.INFO.{name}")
    consumer = await client.api(f"CONSUMER.INFO.{name}.C")
    return stream["state"]["messages"], consumer["ack_floor"]["stream_seq"]


async def incarnations(cluster):
    return [node.incarnation for node in (await cluster.status()).nodes]


async def test_a_restart_of_every_node_keeps_what_is_in_memory(tmp_path, capsys):
    async with running(tmp_path, 3, QUICK) as (cluster, server):
        client = await server.raw()
        await fill(client, "ONE", storage="memory")
        await fill(client, "TWO", storage="memory", num_replicas=2)
        await fill(client, "FILE", {"mem_storage": True, "num_replicas": 1}, num_replicas=3)
        await restart.rolling_restart(access_to(cluster), [], 60, force=False)
        assert await incarnations(cluster) == [2, 2, 2]
        client = await server.raw()
        for name in ("ONE", "TWO", "FILE"):
            assert await state_of(client, name) == (100, 1)
    output = capsys.readouterr().out
    assert "Moving stream ONE" in output and "Moving consumer FILE > C" in output


async def test_a_lone_node_with_memory_streams_is_restarted_only_by_force(tmp_path, capsys, caplog):
    async with running(tmp_path, 1, QUICK) as (cluster, server):
        client = await server.raw()
        await fill(client, "CACHE", storage="memory")
        await fill(client, "FILE", {"mem_storage": True})
        with pytest.raises(click.ClickException, match="consumer FILE > C; stream CACHE"):
            await restart.rolling_restart(access_to(cluster), [], 60, force=False)
        assert await incarnations(cluster) == [1]
        assert await state_of(client, "CACHE") == (100, 1)
        await restart.rolling_restart(access_to(cluster), [], 60, force=True)
        assert (await (await server.raw()).api("STREAM.INFO.CACHE"))["state"]["messages"] == 0
    assert "This empties stream CACHE; consumer CACHE > C" in capsys.readouterr().out
    assert any("stream CACHE" in line and "starts empty" in line for line in caplog.messages)


class InstalledVersions:
    """Stands in for ssh to the hosts, all of which have one version installed."""

    def __init__(self, installed):
        self.installed = self.activate = lambda _: installed


async def test_a_restart_succeeds_only_if_nodes_run_what_the_head_has(tmp_path, monkeypatch):
    async with running(tmp_path, 3, QUICK) as (cluster, _):
        access = access_to(cluster)

        async def refusal(access, installed):
            with pytest.raises(click.ClickException) as raised:
                await restart.rolling_restart(access, [], 60, False, InstalledVersions(installed))
            return raised.value.message

        assert "has jetray 9 installed, and the head has" in await refusal(access, "9")
        partial_view = replace(access, nodes=access.nodes[:2], urls=access.urls[:2])
        assert "n3 is up, but does not answer" in await refusal(partial_view, version.running())
        assert await incarnations(cluster) == [1, 1, 1]
        monkeypatch.setattr(restart, "version", SimpleNamespace(running=lambda: "9"))
        message = await refusal(access, "9")
        assert "although its host has 9. Not restarted: " in message
        assert sorted(await incarnations(cluster)) == [1, 1, 2]


@pytest.mark.parametrize("command", ["restart", "status"])
async def test_nodes_of_another_link_version_are_told_apart_from_none(tmp_path, command):
    async with running(tmp_path, 1) as (cluster, _):
        identity.write_json(tmp_path / ACCESS_FILE, access_to(cluster))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(handshake, "encode", lambda greeting: b"jetray\0\7")
            outcome = await invoke(command, "--data", tmp_path)
        assert outcome.exit_code == 1
        assert "Run `jetray down` and then `ray up`" in outcome.output
        assert await incarnations(cluster) == [1]
        await cluster.crash(0)
        assert "is it running?" in (await invoke(command, "--data", tmp_path)).output


async def invoke(*arguments, answer=None):
    return await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)), answer)


async def test_a_host_with_a_last_copy_in_memory_is_stopped_only_by_force(tmp_path, monkeypatch):
    async with running(tmp_path / "cluster", 2) as (cluster, server):
        client = await server.raw()
        await fill(client, "BOTH", storage="memory", num_replicas=2)
        await fill(client, "ONE", storage="memory")
        machine = cluster.machines[await cluster.leader_of("ONE")]
        directory = HostDir(tmp_path / "host")  # laid out as `jetray host start` would
        directory.data.mkdir()
        directory.node.symlink_to(machine.spec.data_dir)
        save_spec(directory.spec, machine.spec)
        monkeypatch.setenv("HOME", str(tmp_path))
        run_root().mkdir()
        (run_root() / machine.node.id).symlink_to(machine.spec.run_dir)
        stopped = []
        monkeypatch.setattr(host.host_agent, "kill_strays", stopped.append)

        listed = await invoke("host", "memory", "--data", directory.data)
        assert '"stream BOTH", "stream ONE"]' in listed.output
        refused = await invoke("host", "stop", "--data", directory.data)
        assert "last copy of consumer ONE > C; stream ONE." in refused.output
        assert (refused.exit_code, stopped) == (1, [])
        assert (await invoke("host", "stop", "--data", directory.data, "--force")).exit_code == 0
        assert [each.data for each in stopped] == [directory.data]
        await cluster.crash(0, 1)
        assert (await invoke("host", "stop", "--data", directory.data)).exit_code == 0


@pytest.mark.parametrize(
    "listing, warning",
    [
        ("""echo '["stream CACHE"]'""", "kept in memory: stream CACHE."),
        ("exit 2", "any memory streams and consumers on worker"),  # a jetray without the command
    ],
)
async def test_down_names_what_it_would_empty_first(tmp_path, monkeypatch, listing, warning):
    stops, program = tmp_path / "stops", tmp_path / "jetray"
    program.write_text(
        f'#!/bin/sh\nif [ "$2" = memory ]; then {listing}; '
        """elif [ "$2" = list ]; then echo '["worker", "unlisted"]'; """
        f'else echo "$*:${memory_replicas.FORCE_VARIABLE}" >> {stops}; fi\n'
    )
    program.chmod(0o700)
    (tmp_path / ".bashrc").write_text(f"PATH={shlex.quote(str(tmp_path))}:$PATH")
    monkeypatch.setenv("HOME", str(tmp_path))
    local = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[-1], shell=True))"
    monkeypatch.setattr(ssh, "_command", lambda *_: ["setsid", "-w", sys.executable, "-c", local])
    provider = {"type": "local", "head_ip": "head", "worker_ips": ["worker"]}
    file = tmp_path / "cluster.yaml"
    file.write_text(yaml.safe_dump({"provider": provider, "auth": {}}))

    for outcome in [await invoke("down", file, "--yes"), await invoke("down", file, answer="n")]:
        assert outcome.exit_code == 1 and warning in outcome.output
    assert not stops.exists()
    assert (await invoke("down", file, answer="y")).exit_code == 0
    assert stops.read_text().splitlines() == ["host stop --forget-ray:", *["host stop:1"] * 2]
