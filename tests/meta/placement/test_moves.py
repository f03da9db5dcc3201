"""Scaling, moving, draining and rebuilding."""

import errno
from random import Random

import pytest
from msgspec import msgpack

from jetray.replica.assignment import FailureReport
from jetray.wire.envelope import META_GROUP, Address, Channel, Envelope
from tests.meta.rig import GRACE_S, Rig, code
from tests.replica.test_recovery import flip

TAGGED = {node: {"tags": ("old" if node in "abc" else "new",)} for node in "abcdef"}


def name(node):
    return f"node-{node}"


def nodes_by_name(rig):
    return {node["name"]: node for node in rig.request("CLUSTER.INFO")["nodes"]}


def test_scaling_keeps_the_data_and_consumers_follow():
    rig = Rig()
    stream = rig.create(replicas=1)
    rig.add_consumers(stream, C=0, ONE=1)
    written = []
    for replicas in (3, 1, 3, 2, 3):
        written.append(b"before %d" % len(written))
        assert rig.write(stream, written[-1]) and rig.write("C", written[-1])
        rig.update(replicas=replicas)
        rig.converge()
        assert len(rig.holders(stream)) == replicas
        assert rig.holders("C") == rig.holders(stream)
        assert len(rig.holders("ONE")) == 1 and rig.holders("ONE") in rig.holders(stream)
    for node in "abc":
        assert rig.machine(stream, node).payloads() == rig.machine("C", node).payloads() == written


def test_stream_reaches_a_node_before_its_consumers_and_leaves_it_after_them():
    rig = Rig("abc", "def", **TAGGED)
    stream = rig.create(placement={"tags": ["old"]})
    rig.add_consumers(stream, C=0, ONE=1)
    rig.write(stream, b"kept")

    def check(envelope):
        assets = rig.catalog.assets
        for consumer in ("C", "ONE"):
            assert set(assets[consumer].all_peers) <= set(assets[stream].voters)
            assert set(assets[consumer].all_peers) <= set(assets[stream].assignment.peers)

    rig.drop = check
    rig.update(placement={"tags": ["new"]})
    rig.converge()
    assert rig.holders(stream) == rig.holders("C") == "def"
    assert rig.machine(stream).payloads() == [b"kept"]
    assert rig.catalog.assets[stream].moved_from is None


def test_stuck_move_says_why_refuses_scaling_and_can_be_cancelled():
    rig = Rig("abc", "def", **TAGGED)
    stream = rig.create(placement={"tags": ["old"]})
    rig.crash("f")  # before meta can know
    rig.drop = lambda envelope: envelope.to == Address("e", stream)
    rig.configure("UPDATE", "S", 3, placement={"tags": ["new"]})
    rig.advance(5)
    (move,) = rig.request("CLUSTER.INFO")["moves"]
    assert move["status"] == "node-e does not answer"
    assert code(rig.update(replicas=1, placement={"tags": ["new"]})) == 10124
    rig.request("STREAM.CANCEL_MOVE", "S")
    rig.converge()
    assert rig.holders(stream) == "abc"
    assert rig.create(placement={"tags": ["old"]}) == stream  # the config is the old one again
    assert code(rig.request("STREAM.CANCEL_MOVE", "S")) == 10129


def test_removing_the_only_peer_needs_another_node():
    rig = Rig(a={"tags": ("x",)})
    stream = rig.create(replicas=1, placement={"tags": ["x"]})
    assert code(rig.request("STREAM.PEER.REMOVE", "S", body={"peer": "node-a"})) == 10075
    assert code(rig.request("STREAM.PEER.REMOVE", "S", body={"peer": "node-b"})) == 10040
    assert rig.write(stream, b"still works")
    rig.update(replicas=1)
    rig.request("STREAM.PEER.REMOVE", "S", body={"peer": "node-a"})
    rig.converge()
    assert rig.holders(stream) in ("b", "c")
    assert rig.machine(stream).payloads() == [b"still works"]


def test_drain_waits_for_a_spare_and_then_empties_the_node():
    rig = Rig()
    stream = rig.create()
    rig.add_consumers(stream, C=0)
    rig.request("NODE.DRAIN", body={"node": "node-a"})
    rig.converge()
    view = rig.request("CLUSTER.INFO")
    assert view["wanted_nodes"] == [[]]
    assert [(move["asset"], move["off"], move["blocked"]) for move in view["moves"]] == [
        ("stream S", ["node-a"], True)
    ]
    assert rig.holders(stream) == "abc"
    rig.join("d")
    rig.converge()
    assert rig.holders(stream) == rig.holders("C") == rig.holders(META_GROUP) == "bcd"
    assert nodes_by_name(rig)["node-a"]["state"] == "drained"
    assert rig.request("CLUSTER.INFO")["moves"] == []


def test_last_active_node_cannot_be_drained():
    assert code(Rig("a").request("NODE.DRAIN", body={"node": "node-a"})) == 10005


def test_meta_grows_to_three_but_not_to_two():
    rig = Rig("a", "b")
    rig.converge()
    assert rig.holders(META_GROUP) == "a"
    for node in "cd":
        rig.join(node)
    rig.converge()
    assert len(rig.holders(META_GROUP)) == 3


def test_lost_node_is_rebuilt_elsewhere_only_after_the_grace_period():
    rig = Rig()
    stream, alone = rig.create(), rig.create("ALONE", replicas=1)
    rig.add_consumers(stream, C=0)
    lost = rig.holders(alone)
    rig.join("d")
    rig.crash(lost)
    rig.advance(GRACE_S - 3)
    assert rig.target(stream) == "abc"
    rig.advance(6)
    rig.converge()
    rest = "abcd".replace(lost, "")
    assert rig.holders(stream) == rig.holders("C") == rig.holders(META_GROUP) == rest
    rig.restart(lost)
    rig.advance(5)
    assert rig.holders(stream) == rig.holders(META_GROUP) == rest
    assert rig.holders(alone) == lost  # it had no other copy, so it was waited for


def test_single_consumer_on_a_lost_node_moves_when_the_node_returns():
    rig = Rig()
    stream = rig.create()
    rig.add_consumers(stream, ONE=1)
    rig.write("ONE", b"position")
    lost = rig.holders("ONE")
    rig.join("d")
    rig.crash(lost)
    rig.advance(GRACE_S + 10)
    assert rig.catalog.assets[stream].converged
    rig.restart(lost)
    rig.converge()
    assert lost not in rig.holders(stream)
    assert rig.machine("ONE").payloads() == [b"position"]


def test_removed_node_is_given_up_at_once_and_replaced_when_one_joins():
    rig = Rig()
    stream = rig.create()
    rig.crash("c")
    rig.request("SERVER.REMOVE", body={"peer": "node-c"})
    rig.converge()
    assert rig.target(stream) == rig.target(META_GROUP) == "ab"
    rig.join("d")
    rig.converge()
    assert rig.holders(stream) == rig.holders(META_GROUP) == "abd"


@pytest.mark.parametrize("spare", ["", "d"])
def test_broken_replica_is_replaced_under_a_new_id(spare):
    rig = Rig()
    stream = rig.create()
    rig.write(stream, b"kept")
    for node in spare:
        rig.join(node)
    rig.advance(2)
    old = rig.catalog.assets[stream].all_peers["c"]
    to, data = (
        Address(rig.leader(META_GROUP), META_GROUP),
        msgpack.encode(FailureReport(stream, old, "")),
    )
    rig.send(Envelope(to, Address("c", stream), Channel.REPORT, data))
    rig.converge()
    new = spare or "c"
    assert rig.holders(stream) == f"ab{new}"
    assert rig.catalog.assets[stream].all_peers[new] > 3
    assert rig.machine(stream, new).payloads() == [b"kept"]


def test_rebalance_evens_out_replicas_and_then_stops():
    rig = Rig()
    streams = [rig.create(f"S{number}") for number in range(9)]
    for node in "de":
        rig.join(node)
    rig.converge()
    planned = rig.request("CLUSTER.REBALANCE", body={"dry_run": True})["moves"]
    assert planned and all(rig.target(stream) == "abc" for stream in streams)
    assert rig.request("CLUSTER.REBALANCE")["moves"] == planned
    rig.converge()
    while rig.request("CLUSTER.REBALANCE")["moves"]:
        rig.converge()
    assert [node["replicas"] for node in nodes_by_name(rig).values()] == [6] * 5


@pytest.mark.parametrize("seed", range(25))
def test_any_step_can_be_interrupted_and_retargeted_with_a_node_down(seed):
    random = Random(seed)
    rig = Rig("abc", "de", seed)
    stream = rig.create()
    rig.add_consumers(stream, C=0, ONE=1)
    down, acked = random.choice("abcde"), {stream: [], "C": [], "ONE": []}
    rig.crash(down)
    for step in range(25):
        node = name(random.choice("abcde"))
        action, names, body = random.choice(
            [
                ("STREAM.UPDATE", ["S"], {"name": "S", "num_replicas": random.randint(1, 4)}),
                ("STREAM.PEER.REMOVE", ["S"], {"peer": node}),
                ("STREAM.CANCEL_MOVE", ["S"], {}),
                ("CONSUMER.PEER.REMOVE", ["S", "ONE"], {"peer": node}),
                ("NODE.DRAIN", [], {"node": node}),
                ("NODE.RESUME", [], {"node": node}),
            ]
        )
        # Without reports, or without catalog updates, a change stops halfway.
        muted = random.choice([None, Channel.REPORT, Channel.MACHINE, Channel.RAFT])
        rig.drop = lambda envelope, muted=muted: envelope.channel == muted and random.random() < 0.3
        if rig.leader(META_GROUP):
            rig.send_request(action, *names, body=body)
        rig.advance(random.choice([0, 0.01, 0.5, 3]))
        for group, payloads in acked.items():
            if rig.write(group, b"%d" % step):
                payloads.append(b"%d" % step)
        if random.random() < 0.3:
            rig.restart(random.choice(list(rig.hosts)))
    rig.drop = lambda envelope: False
    rig.restart(down)
    rig.advance(10)
    rig.converge()
    assert rig.holders("C") == rig.holders(stream) == rig.target(stream)
    assert rig.holders("ONE") in rig.holders(stream)
    for group, payloads in acked.items():
        rig.elect(group)
        assert [each for each in rig.machine(group).payloads() if each in payloads] == payloads


@pytest.mark.parametrize("spare", ["", "d"])
def test_a_majority_that_broke_and_works_again_is_not_deleted(spare):
    rig = Rig("xyz", "abc", **{node: {"tags": ("far",)} for node in "abcd"})
    stream = rig.create(placement={"tags": ["far"]})
    for node in spare:
        rig.join(node)
    for node in "ab":
        rig.replica(stream, node).store._checkpointer.files.fail(
            OSError(errno.EIO, "a sync has failed")
        )
    rig.advance(5)
    for node in "ab":
        rig.restart(node)
    rig.advance(10)
    rig.converge()
    assert rig.write(stream, b"works")
    assert sorted(rig.catalog.assets[stream].all_peers.values()) == [1, 2, 3]


def test_removing_a_name_that_two_nodes_have_removes_the_silent_one():
    rig = Rig()
    stream = rig.create()
    rig.crash("c")
    rig.node_name = lambda node: f"node-{'c' if node == 'd' else node}"
    rig.join("d")
    rig.advance(5)
    assert rig.request("NODE.REMOVE", body={"node": "node-c"})["id"] == "c"
    assert rig.request("NODE.REMOVE", body={"node": "node-c"})["id"] == "c"
    rig.converge()
    assert rig.holders(stream) == "abd"


def test_scaling_down_keeps_the_copies_that_a_repair_needs():
    rig = Rig()
    stream = rig.create()
    payloads = [b"message %03d" % number + bytes(100) for number in range(100)]
    assert all(rig.write(stream, payload) for payload in payloads)
    rig.advance(2)
    rig.drop = lambda envelope: envelope.channel == Channel.TRANSFER  # a long repair
    flip(rig.disks["a", stream], payloads[3])
    rig.restart("a")
    rig.until(lambda: rig.replica(stream, "a").status().problem, 120)
    rig.advance(2)
    rig.request("STREAM.UPDATE", "S", "a", body={"name": "S", "num_replicas": 1})
    rig.advance(10)
    assert rig.holders(stream) == "abc"
    assert "repair" in rig.request("CLUSTER.INFO")["moves"][0]["status"]
    rig.drop = lambda envelope: False
    rig.converge()
    assert rig.holders(stream) == "a"
    assert rig.machine(stream).payloads() == payloads
