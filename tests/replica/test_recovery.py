import pytest
from msgspec import msgpack
from msgspec.structs import replace

from jetray.replica.assignment import FailureReport, ForcedRecovery
from jetray.wire.envelope import META_GROUP, Address
from tests.replica.toy_machine import act, toy_world, write


def flip(disk, payload):
    """Damage a stored payload, wherever it is."""
    contents = {name: disk.read(name, 0, disk.size(name)) for name in disk.names()}
    ((name, offset),) = [(n, data.find(payload)) for n, data in contents.items() if payload in data]
    disk.write(name, offset, b"!")


def all_hold(world, payloads, nodes="abc"):
    world.advance(10)
    for node in nodes:
        assert world.replica("J", node).status().problem is None
        assert world.replica("J", node).status().log_intact
        assert world.machine("J", node).payloads() == payloads


def test_every_node_restarts_from_its_checkpoint_and_tail():
    world = toy_world()
    payloads = write(world, range(95))
    world.advance(1)
    payloads += write(world, range(95, 100))
    for node in "abc":
        world.crash(node)
    for node in "abc":
        world.restart(node)
    all_hold(world, payloads)
    assert world.machine("J").restored


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_follower_far_behind_gets_a_snapshot_through_lost_envelopes(in_memory):
    world = toy_world(in_memory=in_memory)
    world.crash("c")
    payloads = write(world, range(200))
    act(world, lambda machine: machine.remove_below(101))
    payloads = payloads[100:] + write(world, range(200, 260))
    assert world.replica("J", "a").store.base_index > 1
    world.restart("c")
    world.drop = lambda envelope: world.random.random() < 0.1
    world.advance(20)
    world.drop = lambda envelope: False
    all_hold(world, payloads)


def test_damage_below_the_checkpoint_is_repaired_and_costs_no_vote():
    world = toy_world()
    payloads = write(world, range(100))
    world.advance(2)
    flip(world.disks["b", "J"], payloads[3])
    world.restart("b")
    assert world.replica("J", "b").status().log_intact
    world.advance(60)
    all_hold(world, payloads)


def test_damage_above_the_checkpoint_costs_the_vote_until_the_log_is_intact():
    world = toy_world()
    payloads = write(world, range(5))
    world.advance(2)
    flip(world.disks["b", "J"], payloads[2])
    world.crash("a")
    world.restart("b")
    world.advance(20)
    assert world.leader("J") is None
    world.restart("a")
    all_hold(world, payloads)


def test_the_last_copy_waits_for_an_operator_and_then_keeps_what_it_can():
    world = toy_world(replicas=1)
    payloads = write(world, range(5))
    world.advance(2)
    flip(world.disks["a", "J"], payloads[2])
    world.restart("a")
    world.advance(20)
    assert world.leader("J") is None
    assert "forced recovery" in world.replica("J", "a").status().problem
    world.start(replace(world.assignments["J"], revision=2, recovery=ForcedRecovery(2, 1, 2)))
    all_hold(world, payloads[:2] + payloads[3:], nodes="a")
    assert world.machine("J").replica.epoch > 0


def test_a_forced_survivor_ignores_its_old_peers():
    world = toy_world()
    payloads = write(world, range(3))
    all_hold(world, payloads)
    world.isolated = {"c"}
    write(world, [9])
    forced = replace(
        world.assignments["J"], revision=2, peers={"c": 3}, recovery=ForcedRecovery(2, 3, 4)
    )
    world.hosts["c"].assign(forced)
    world.isolated = set()
    all_hold(world, payloads, nodes="c")
    assert world.replica("J", "c").status().is_leader


def test_a_memory_group_keeps_its_epoch_until_a_majority_forgets():
    world = toy_world(in_memory=True)
    payloads = write(world, range(3))
    for node in "abc":
        world.restart(node)
        all_hold(world, payloads)
    assert world.machine("J").replica.epoch == 0
    for node in "abc":
        world.restart(node)
    all_hold(world, [])
    assert world.machine("J").replica.epoch > 0


@pytest.mark.interpreted
def test_a_memory_group_that_shrinks_to_one_reports_it_only_once_that_is_on_disk():
    world, reports = toy_world(replicas=2, in_memory=True), []
    world.mailboxes[Address("a", META_GROUP)] = reports.append
    before, node = world.assignments["J"], world.leader("J")
    raft = world.replica("J", node).driver.raft
    change = raft.change_members

    def stall_at_the_last_step(members):
        world.stalled_disks = {node} if len(members.voters) == 1 else set()
        change(members)

    raft.change_members = stall_at_the_last_step
    world.start(replace(before, revision=2, peers={node: before.peers[node]}, converged=False))
    world.advance(1)
    assert len(raft.members.voters) == 1
    assert not reports
    world.stalled_disks = set()
    world.advance(1)
    assert list(msgpack.decode(reports[-1].data)["voters"]) == [node]


def test_a_replica_without_its_hard_state_never_runs_again():
    world, reports = toy_world(), []
    world.mailboxes[Address("a", META_GROUP)] = reports.append
    disk = world.disks["c", "J"]
    for name in disk.names():
        disk.remove(name)
    world.restart("c")
    world.advance(2)
    assert msgpack.decode(reports[-1].data, type=FailureReport) == FailureReport(
        "J", 3, "its vote file is missing"
    )
    assert world.replica("J", "c").driver is None
