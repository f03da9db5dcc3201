"""The supervisor of `jetray deploy`, and `jetray node stop`, on hosts in this process."""

import asyncio

import pytest
from click.testing import CliRunner
from msgspec import json, msgpack

from jetray.actors.admin_client import AdminClient, read_access
from jetray.actors.existing_ray import host_tasks
from jetray.actors.existing_ray.host_tasks import Settings
from jetray.actors.existing_ray.supervisor import LabelledSupervisor
from jetray.actors.hosts.host_dir import HostDir
from jetray.cli.main import main
from jetray.config import config_file
from jetray.meta.api.nodes import NodeApi
from jetray.protocol.api.operator_api import NodeRequest
from tests.actors.hosts.local_hosts import LocalHosts

LOGINS = "accounts: {A: {users: {ann: {password: a-long-password}}}}"


@pytest.fixture
async def hosts(tmp_path):
    async with LocalHosts(tmp_path) as hosts:
        yield hosts


def settings(revision, config=""):
    return msgpack.encode(Settings(revision, config_file.parse(config)))


def supervise(hosts, nodes, config="", revision=1):
    directory = hosts.directory / f"supervisor-{revision}"
    directory.mkdir()
    return LabelledSupervisor(HostDir(directory), settings(revision, config), nodes, hosts)


async def configured(hosts, supervisor, count):
    await hosts.step_until(
        supervisor, lambda: len(hosts.serving()) == len(supervisor.report.configured) == count
    )
    return {disk: name for disk, (_, name, _) in hosts.serving().items()}


async def jetray(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)))


async def test_every_host_gets_a_node_once_enough_are_there_and_a_name_is_never_reused(hosts):
    hosts.boot("a", 1)
    supervisor = supervise(hosts, 2, f"nodes: {{{hosts.address(3)}: {{zone: east}}}}")
    await supervisor.step()
    assert (supervisor.report.hosts, supervisor.report.access) == (1, None)
    second = hosts.boot("b", 2)
    hosts.boot("c", 3)
    assert await configured(hosts, supervisor, 3) == {"a": "n1", "b": "n2", "c": hosts.address(3)}

    await hosts.cut_power(second)
    hosts.boot("new", 2)
    assert (await configured(hosts, supervisor, 3))["new"] == "n3"
    assert hosts.marked_dead == []
    assert read_access(hosts.directory / "new") == supervisor.report.access


async def test_a_token_is_generated_only_while_no_logins_are_configured(hosts):
    raylet, tokens = hosts.boot("a", 1), []
    for revision, config in enumerate(["", LOGINS, ""], 1):
        await configured(hosts, supervise(hosts, 1, config, revision), 1)
        tokens.append(read_access(raylet.disk).token)
        assert (await raylet.machine.node.status()).auth_revision == revision
    assert len(tokens[0]) >= 32 and tokens == [tokens[0], "", tokens[0]]

    hosts.run_on_host(raylet.node.id, host_tasks.save_settings, settings(2, LOGINS), None)
    assert hosts.run_on_host(raylet.node.id, host_tasks.read_settings) == settings(3)
    (raylet.disk / "logins.yaml").write_text(LOGINS)
    outcome = await jetray("config", "reload", raylet.disk / "logins.yaml", "--data", raylet.disk)
    assert outcome.exit_code == 1 and "run `jetray deploy` with this file" in outcome.output


async def test_a_drained_node_stays_since_its_host_would_get_another(hosts):
    for number, disk in enumerate("ab", 1):
        hosts.boot(disk, number)
    supervisor = supervise(hosts, 1)
    await configured(hosts, supervisor, 2)
    before, access = hosts.serving(), supervisor.report.access
    with AdminClient(access.credentials) as admin:
        body = json.encode(NodeRequest("n2"))
        assert "drained" in await admin.request_meta(access.nodes, NodeApi.drain.action, body)
    for _ in range(3):
        await supervisor.step()
    states = [node.state for node in (await hosts.cluster_status(access)).nodes]
    assert hosts.serving() == before and states == ["active", "draining"]


async def test_stopping_a_node_waits_for_a_quorum_without_it_unless_forced(hosts):
    raylets = [hosts.boot(disk, number) for number, disk in enumerate("abc", 1)]
    supervisor = supervise(hosts, 3, "actors: {lame_duck_grace: 10ms, lame_duck_spread: 10ms}")
    await configured(hosts, supervisor, 3)
    first, second = (["node", "stop", "--data", each.disk] for each in raylets[:2])
    assert (await jetray(*first)).output == "n1 has stopped\n"
    await supervisor.step()
    assert sorted(hosts.serving()) == ["b", "c"]
    assert (await jetray(*first)).output.startswith("No node is running")

    refused = await jetray(*second, "--wait", "0s")
    assert refused.exit_code == 1 and "meta would lose its quorum without n2" in refused.output
    assert sorted(hosts.serving()) == ["b", "c"]
    await hosts.cut_power(raylets[2])
    assert (await jetray(*second, "--wait", "0s", "--force")).output.endswith("n2 has stopped\n")
