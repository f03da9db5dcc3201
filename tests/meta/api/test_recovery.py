"""Forced recovery of a stream, of its consumers, and of meta."""

from msgspec import json, msgpack

from jetray.meta.api.meta_recovery import MetaRecoveryRequest
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address, Channel
from tests.meta.rig import Rig, code

FAR = {node: {"tags": ("far",)} for node in "defgh"}


def stranded():
    """A stream on d, e and f, of which only f is left. It has missed the last message."""
    rig = Rig("abc", "def", **FAR)
    stream = rig.create(placement={"tags": ["far"]})
    rig.add_consumers(stream, C=0, X=1, Y=1, Z=1)
    rig.write(stream, b"kept")
    rig.advance(0.1)  # for the follower that is sent it late
    rig.crash("f")
    rig.elect(stream)
    assert rig.write(stream, b"lost")
    for node in "de":
        rig.crash(node)
    rig.restart("f")
    rig.advance(8)
    return rig, stream


def test_plan_says_what_may_be_lost_and_changes_nothing():
    rig, stream = stranded()
    plan = rig.request("STREAM.RECOVER", "S")
    first, consumer, *single = plan["groups"]
    assert (first["survivor"], first["abandoned"]) == ("node-f", ["node-d", "node-e"])
    assert "acknowledged messages and changes that never reached node-f" in first["may_lose"]
    assert consumer["asset"] == "consumer S > C"
    assert ["whole position" in each["may_lose"] for each in single] == [True, True]
    assert code(rig.request("STREAM.RECOVER", "S", body={"confirm": "another"})) == 10224
    rig.advance(10)
    assert not plan["done"] and rig.leader(stream) is None


def test_survivor_goes_on_and_the_old_majority_cannot_undo_it():
    rig, stream = stranded()
    plan = rig.request("STREAM.RECOVER", "S")
    assert rig.request("STREAM.RECOVER", "S", body={"confirm": plan["id"]})["done"]
    assert [rig.elect(group) for group in (stream, "C", "X", "Y", "Z")] == ["f"] * 5
    assert rig.write(stream, b"after")
    for node in "de":
        rig.restart(node)
    rig.converge()
    assert rig.holders(stream) == rig.holders("C") == "def"
    for node in "def":
        assert rig.machine(stream, node).payloads() == [b"kept", b"after"]


def test_replica_that_is_still_opening_is_not_taken_for_empty():
    rig, stream = stranded()
    replica = rig.replica(stream, "f")
    replica._close_store()
    replica._loading = iter(())  # no step is due, so it stays as a large one does while it opens
    rig.advance(2)
    refusal = rig.request("STREAM.RECOVER", "S")["error"]["description"]
    assert "node-f has not yet reported" in refusal


def test_working_stream_and_one_without_any_copy_are_refused():
    rig = Rig("abc", "d", **FAR)
    rig.create(replicas=1, placement={"tags": ["far"]})
    rig.advance(2)
    assert "have their quorums" in rig.request("STREAM.RECOVER", "S")["error"]["description"]
    rig.crash("d")
    rig.advance(5)
    assert "no working node" in rig.request("STREAM.RECOVER", "S")["error"]["description"]


def recover_meta(rig, through, confirm=""):
    body = msgpack.encode(
        MetaRecoveryRequest(json.encode({"confirm": confirm}), rig.catalogs[through].full_update())
    )
    return rig.request("META.RECOVER", body=body, node="c")


def test_meta_is_recovered_with_what_any_working_node_knows():
    rig = Rig("abc", "def", **FAR)
    assert "has a leader" in recover_meta(rig, "c")["error"]["description"]
    rig.crash("c")
    stream = rig.create(placement={"tags": ["far"]})  # which c never hears of
    for node in "ab":
        rig.crash(node)
    rig.restart("c")
    rig.advance(8)
    assert rig.write(stream, b"without meta")
    assert "has a newer catalog" in recover_meta(rig, "c")["error"]["description"]
    plan = recover_meta(rig, "d")
    assert recover_meta(rig, "d", plan["id"])["done"]
    assert rig.request("STREAM.LIST")["streams"] == {"S": stream}
    rig.converge()
    assert len(rig.holders(META_GROUP)) == 3
    rig.update(replicas=1, placement={"tags": ["far"]})
    for node in "ab":
        rig.restart(node)
    rig.advance(10)
    rig.converge()
    assert rig.holders(META_GROUP) == rig.target(META_GROUP)
    assert len(rig.holders(stream)) == 1
    assert rig.machine(stream).payloads() == [b"without meta"]
    assert len({catalog.revision for catalog in rig.catalogs.values()}) == 1


def test_the_survivor_has_the_newest_log_and_not_the_longest():
    rig = Rig("abc", "defgh", **FAR)
    stream = rig.create(replicas=5, placement={"tags": ["far"]})
    deposed = rig.leader(stream)
    rig.isolated = {deposed}
    for _ in range(5):
        assert not rig.write(stream, b"never committed")
    leader = rig.elect(stream)
    assert rig.write(stream, b"acknowledged")
    for node in set("defgh") - {deposed, leader}:
        rig.crash(node)
    rig.advance(8)
    rig.restart(leader)
    rig.isolated = set()
    rig.advance(8)
    plan = rig.request("STREAM.RECOVER", "S")
    rig.request("STREAM.RECOVER", "S", body={"confirm": plan["id"]})
    rig.elect(stream)
    assert rig.machine(stream).payloads() == [b"acknowledged"]


def test_no_survivor_is_chosen_before_each_has_said_how_much_it_has():
    rig = Rig("abc", "defgh", **FAR)
    stream = rig.create(replicas=5, placement={"tags": ["far"]})
    leader = rig.leader(stream)
    behind, *to_lose = sorted(set("defgh") - {leader})
    rig.crash(behind)
    assert rig.write(stream, b"acknowledged")
    rig.isolated = {behind}
    rig.restart(behind)
    rig.advance(2)
    for node in to_lose:
        rig.crash(node)
        rig.machine(META_GROUP).on_link_changed(Address(node, NODE_MAILBOX), False)
    rig.isolated = set()
    rig.drop = lambda envelope: envelope.to.mailbox == stream and envelope.channel == Channel.RAFT
    rig.advance(1.2)
    assert rig.leader(stream) == leader  # it has yet to notice
    assert f"node-{leader} has not" in rig.request("STREAM.RECOVER", "S")["error"]["description"]
    rig.advance(8)
    assert rig.request("STREAM.RECOVER", "S")["groups"][0]["survivor"] == f"node-{leader}"


def test_plan_says_so_if_the_survivor_has_nothing():
    rig = Rig("abc", "d", **FAR)
    rig.create(replicas=1, placement={"tags": ["far"]})
    rig.crash("d")
    rig.join("e")
    rig.request("NODE.REMOVE", body={"node": "node-d", "force": True})
    rig.advance(5)
    (casualty,) = rig.request("STREAM.RECOVER", "S")["groups"]
    assert casualty["may_lose"] == "everything: the replica on node-e is empty"
