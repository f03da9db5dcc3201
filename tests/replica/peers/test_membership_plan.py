from msgspec import msgpack
from msgspec.structs import replace

from jetray.replica.assignment import MembershipReport
from jetray.wire.envelope import META_GROUP, Address, Channel
from tests.replica.toy_machine import toy_world, write

IDS = {"a": 1, "b": 2, "c": 3, "d": 4, "e": 5}


def want(world, nodes):
    """Assign the group to these nodes, and return its last report."""
    reports = []
    world.mailboxes[Address("a", META_GROUP)] = reports.append
    before = world.assignments["J"]
    peers = {node: IDS[node] for node in nodes}
    world.start(replace(before, revision=before.revision + 1, peers=peers, converged=False))
    world.advance(5)
    return msgpack.decode(reports[-1].data, type=MembershipReport)


def test_scaling_and_moving_keep_every_message():
    world, payloads = toy_world(replicas=1), []
    for nodes in ("abc", "b", "bcd", "de", "abcde", "a"):
        payloads += write(world, range(len(payloads), len(payloads) + 30))
        report = want(world, nodes)
        assert (sorted(report.voters), report.learners, report.pending_step) == (
            list(nodes),
            {},
            None,
        )
        assert report.revision == world.assignments["J"].revision
        assert all(world.machine("J", node).payloads() == payloads for node in nodes)


def test_a_move_to_a_dead_node_waits_says_why_and_can_be_cancelled():
    world = toy_world()
    world.restart("d")
    world.crash("d")
    report = want(world, "abd")
    assert (sorted(report.voters), list(report.learners)) == (["a", "b", "c"], ["d"])
    assert (report.pending_step.type, report.pending_step.description) == (
        "unavailable",
        "node-d does not answer",
    )
    report = want(world, "abc")
    assert (report.learners, report.pending_step) == ({}, None)


def test_a_new_replica_is_not_current_before_it_has_answered():
    world = toy_world(replicas=1)
    write(world, range(30))
    world.drop = lambda envelope: envelope.channel == Channel.RAFT and envelope.to.node == "b"
    before = world.assignments["J"]
    world.start(replace(before, revision=2, peers={"a": 1, "b": 2}, converged=False))
    for _ in range(30):
        world.advance(0.05)
        followers = world.machine("J").replica.raft_group_view().followers
        assert not any(peer.current for peer in followers)
    assert len(followers) == 1


def test_a_working_quorum_is_never_given_up():
    world = toy_world()
    world.crash("c")
    report = want(world, "ac")
    assert (sorted(report.voters), report.pending_step.type) == (["a", "b", "c"], "quorum")
    assert write(world, [1]) == world.machine("J").payloads()


def test_a_dead_peer_is_replaced():
    world = toy_world()
    world.crash("c")
    assert sorted(want(world, "abd").voters) == ["a", "b", "d"]


def test_a_leader_with_an_old_assignment_undoes_nothing():
    world = toy_world()
    old = world.assignments["J"]
    want(world, "abcd")
    world.assignments["J"] = old
    for node in "abcd":
        world.restart(node)
    world.advance(5)
    view = world.machine("J").replica.raft_group_view()
    assert (len(view.followers), view.pending_step.type) == (3, "meta")


def test_reports_stop_once_meta_marks_the_assignment_converged():
    world, reports = toy_world(), []
    want(world, "ab")
    world.start(replace(world.assignments["J"], converged=True))
    world.mailboxes[Address("a", META_GROUP)] = reports.append
    world.advance(5)
    assert reports == []
