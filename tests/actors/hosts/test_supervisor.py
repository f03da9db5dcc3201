"""A node is its disk, wherever that is found, and one node never runs twice."""

import shutil

import pytest

from jetray.actors import rpc
from jetray.actors.admin_client import ACCESS_FILE, read_access
from jetray.actors.data_dir import bootstrap
from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.hosts import supervisor as supervisor_module
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.hosts.supervisor import Supervisor
from jetray.config import config_file
from tests.actors.hosts.local_hosts import LocalHosts
from tests.support.waiting import eventually


@pytest.fixture
async def hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor_module, "REPROBE_S", 0)
    async with LocalHosts(tmp_path) as hosts:
        yield hosts


@pytest.fixture
def short_wait_for_meta(monkeypatch):
    """Each look at a cluster without a meta leader otherwise takes two seconds."""
    monkeypatch.setattr(rpc, "STATUS_TIMEOUT_S", 0.25)


def supervise(hosts, nodes, config="", head="head"):
    (hosts.directory / head).mkdir(exist_ok=True)
    return Supervisor(HostDir(hosts.directory / head), config_file.parse(config), nodes, hosts)


async def serving(hosts, supervisor, count):
    await hosts.step_until(supervisor, lambda: len(hosts.serving()) == count)
    return hosts.serving()


@pytest.mark.usefixtures("short_wait_for_meta")
async def test_nodes_keep_ids_names_and_settings_and_meet_when_every_address_changes(hosts):
    config = f"nodes: {{{hosts.address(1)}: {{tags: [ssd]}}}}"
    raylets = [hosts.boot(disk, number) for number, disk in enumerate("abc", 1)]
    before = await serving(hosts, supervise(hosts, 3, config), 3)
    assert [before[disk][1] for disk in "abc"] == list(map(hosts.address, [1, 2, 3]))
    for raylet in raylets:
        await hosts.cut_power(raylet)

    supervisor, moves = supervise(hosts, 3, config, "new-head"), {"a": 2, "b": 9, "c": 1}
    for count, (disk, number) in enumerate(moves.items(), 1):
        hosts.boot(disk, number)
        after = await serving(hosts, supervisor, count)
    assert after == {disk: (*before[disk][:2], hosts.address(moves[disk])) for disk in moves}

    async def united():
        await supervisor.step()
        status = await hosts.cluster_status(read_access(hosts.directory / "new-head"))
        return status and status.ready and status

    status = await eventually(united)
    assert {node.name: node.tags for node in status.nodes if node.tags} == {
        before["a"][1]: ("ssd",)
    }


@pytest.mark.parametrize("name", ["", "alpha"])
async def test_a_node_whose_name_is_only_in_its_spec_keeps_it_at_a_new_address(hosts, name):
    config = f"nodes: {{{hosts.address(1)}: {{name: {name}}}}}" if name else ""
    raylet, supervisor = hosts.boot("a", 1), supervise(hosts, 1, config)
    await serving(hosts, supervisor, 1)
    await hosts.cut_power(raylet)
    HostDir(raylet.disk).name_file.unlink()  # as release c42b996 left it
    for number in 2, 3:
        raylet = hosts.boot("a", number)
        assert (await serving(hosts, supervisor, 1))["a"][1] == (name or hosts.address(1))
        await hosts.cut_power(raylet)


async def test_a_new_disk_at_the_address_that_a_node_has_left_is_a_new_node(hosts):
    raylet, supervisor = hosts.boot("a", 1), supervise(hosts, 1)
    first = (await serving(hosts, supervisor, 1))["a"]
    await hosts.cut_power(raylet)
    hosts.boot("new", 1, zone="east")
    hosts.boot("a", 2)
    nodes = await serving(hosts, supervise(hosts, 2), 2)
    assert nodes["a"] == (*first[:2], hosts.address(2))
    assert nodes["new"][0] != first[0] and nodes["new"][1] == f"{hosts.address(1)}-2"
    assert {each.machine.spec.zone for each in hosts.raylets.values() if each.machine} == {
        "",
        "east",
    }


@pytest.mark.usefixtures("short_wait_for_meta")
async def test_hosts_that_share_a_directory_found_no_cluster(hosts):
    raylets = [hosts.boot("nfs", number) for number in (1, 2, 3)]
    supervisor = supervise(hosts, 3)
    for _ in range(3):
        await supervisor.step()
    assert not any(raylet.machine for raylet in raylets)
    assert len(supervisor.problems) == 3 and "is shared, as over NFS" in supervisor.problems[0]

    for raylet in raylets[1:]:
        raylet.disk = hosts.directory / raylet.node.id
    await serving(hosts, supervisor, 3)
    assert supervisor.problems == []


async def test_a_copy_of_a_running_nodes_disk_never_starts(hosts):
    original, supervisor = hosts.boot("a", 1), supervise(hosts, 1)
    node = (await serving(hosts, supervisor, 1))["a"]
    shutil.copytree(original.disk, hosts.directory / "copy", ignore=shutil.ignore_patterns("*.new"))
    copy = hosts.boot("copy", 2)
    await supervisor.step()
    [problem] = supervisor.problems
    assert (
        f"{hosts.address(2)} gets no node" in problem and f"copy of the node {node[0]}" in problem
    )

    await hosts.cut_power(original)
    supervisor = supervise(hosts, 1)
    await supervisor.step()
    assert copy.machine is None and supervisor.problems == [problem]
    hosts.boot("a", 3)
    assert list(await serving(hosts, supervisor, 1)) == ["a"]


async def test_a_volume_that_two_hosts_mount_moves_once_the_first_has_ended(hosts):
    old, supervisor = hosts.boot("a", 1), supervise(hosts, 1)
    node = (await serving(hosts, supervisor, 1))["a"]
    new = hosts.boot("a", 2)
    await supervisor.step()
    assert new.machine is None and f"is on {hosts.address(1)} too" in supervisor.problems[0]
    await hosts.cut_power(old)
    assert await serving(hosts, supervisor, 1) == {"a": (*node[:2], hosts.address(2))}


async def test_a_volume_that_has_moved_off_a_host_that_is_still_in_ray_is_no_copy(hosts):
    old, supervisor = hosts.boot("a", 1), supervise(hosts, 1)
    node = (await serving(hosts, supervisor, 1))["a"]
    await old.machine.kill(list(old.machine.tasks))  # Ray keeps the actor of a stopped node
    old.disk.rename(hosts.directory / "moved")
    new = hosts.boot("moved", 2)
    await supervisor.step()
    assert new.machine is None and not HostDir(new.disk).copy_file.exists()
    await hosts.cut_power(old)
    assert await serving(hosts, supervisor, 1) == {"moved": (*node[:2], hosts.address(2))}


async def test_a_host_and_jetray_up_refuse_each_others_directories(hosts):
    local = hosts.boot("local", 1)
    local.disk.mkdir()
    cluster = bootstrap.load_or_create_cluster(local.disk, 1)
    host, supervisor = hosts.boot("host", 2), supervise(hosts, 1)
    assert list(await serving(hosts, supervisor, 1)) == ["host"]
    assert "holds the cluster of `jetray up`" in supervisor.problems[0]
    assert bootstrap.load_or_create_cluster(local.disk, 1) == cluster
    with pytest.raises(DataDirError, match="belongs to a host of `ray up` or `jetray deploy`"):
        bootstrap.load_or_create_cluster(host.disk, 1)


async def test_a_blank_host_that_has_been_told_of_a_cluster_founds_no_other(hosts):
    blank, supervisor = hosts.boot("blank", 1), supervise(hosts, 1)
    blank.disk.mkdir()
    (blank.disk / ACCESS_FILE).touch()
    await supervisor.step()
    assert blank.machine is None and "on none of these hosts" in supervisor.problems[0]


async def test_a_node_that_serves_outside_ray_is_listed_and_not_started_again(hosts):
    first, second = hosts.boot("a", 1), hosts.boot("b", 2)
    await serving(hosts, supervise(hosts, 2), 2)
    shutil.copytree(second.disk, hosts.directory / "copy", ignore=shutil.ignore_patterns("*.new"))
    del hosts.raylets[second.node.id]
    supervisor = supervise(hosts, 2, head="new-head")
    try:
        await supervisor.step()
        listed = read_access(hosts.directory / "new-head").nodes
        assert [each.host for each in listed] == [first.node.address, second.node.address]
        copy = hosts.boot("copy", 3)
        await supervisor.step()
        assert copy.machine is None and "another host still runs its node" in supervisor.problems[0]
    finally:
        await hosts.cut_power(second)


async def test_a_disk_of_another_cluster_is_refused_and_left_as_it_is(hosts):
    foreign = hosts.boot("foreign", 1)
    await serving(hosts, supervise(hosts, 1, head="other-head"), 1)
    await hosts.cut_power(foreign)
    del hosts.raylets[foreign.node.id]
    hosts.boot("a", 2)
    supervisor = supervise(hosts, 1)
    await serving(hosts, supervisor, 1)
    spec = HostDir(foreign.disk).spec.read_bytes()
    hosts.boot("foreign", 3)
    await supervisor.step()
    assert "holds a node of another cluster" in supervisor.problems[0]
    assert HostDir(foreign.disk).spec.read_bytes() == spec

    undecided = supervise(hosts, 1, head="new-head")
    await undecided.step()
    assert "belong to different clusters" in undecided.problems[0]


@pytest.mark.usefixtures("short_wait_for_meta")
async def test_a_founding_that_was_interrupted_is_done_again_by_a_new_head(hosts):
    hosts.boot("a", 1)
    broken = hosts.boot("file/b", 2)
    (hosts.directory / "file").mkdir()
    (hosts.directory / "file/b").symlink_to("/proc/none")
    supervisor = supervise(hosts, 2)
    await supervisor.step()
    assert f"could not create a node on {hosts.address(2)}" in supervisor.problems[0]
    broken.disk.unlink()
    await serving(hosts, supervise(hosts, 2, head="new-head"), 2)
