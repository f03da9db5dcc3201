"""Batched gets, and who may answer them."""

import pytest

from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import check_metadata, decode_create
from jetray.protocol.headers import status_of
from jetray.replica.limits import Limits as ReplicaLimits
from jetray.stream.limits import Limits
from jetray.wire.envelope import Channel
from jetray.wire.gateway import ApiResponse, GetResults, Gets
from tests.stream.rig import StreamRig, message

LOCAL = {"jetray.reads": "local"}


def get(rig, *subjects, node=None):
    """A payload or a status for each subject; "declined"; or None if there is no answer yet."""
    subjects = [subject.encode() for subject in subjects]
    rig.gateway.send("S", Gets(1, subjects), node)
    rig.world.run()
    if rig.gateway.pop_received(ApiResponse) == [ApiResponse(1, None)]:
        return "declined"
    return [
        (status_of(header) or [payload])[0]
        for results in rig.gateway.pop_received(GetResults)
        for header, payload in zip(results.headers, results.payloads, strict=True)
    ] or None


def followers(rig):
    return [node for node in rig.world.hosts if node != rig.world.leader("S")]


def test_by_default_only_a_leader_that_a_quorum_confirms_answers():
    rig = StreamRig(allow_direct=True)
    rig.publish("s.a", b"1")
    assert get(rig, "s.a", "s.b") == [b"1", 404]
    assert get(rig, "s.a", node=followers(rig)[0]) == "declined"
    rig.world.isolated = {rig.world.leader("S")}
    assert get(rig, "s.a") is None


def test_a_stream_without_direct_gets_has_no_responders():
    assert get(StreamRig(), "s.a") == [503]


def test_large_values_come_in_several_parts():
    rig = StreamRig(allow_direct=True)
    rig.publish("s.a", bytes(600_000))
    assert get(rig, *["s.a"] * 5) == [bytes(600_000)] * 5


def test_with_local_reads_every_replica_answers_without_asking_the_others():
    rig = StreamRig(allow_direct=True, metadata=LOCAL)
    rig.publish("s.a", b"1")
    rig.world.drop = lambda envelope: envelope.channel == Channel.RAFT
    assert [get(rig, "s.a", node=node) for node in rig.world.hosts] == [[b"1"]] * 3


def test_an_update_turns_local_reads_on_and_off_and_a_restart_keeps_them():
    rig = StreamRig(allow_direct=True)
    rig.publish("s.a", b"1")
    rig.update(metadata=LOCAL)
    assert rig.gateway.claims["S"][1].local_reads
    assert get(rig, "s.a", node=followers(rig)[1]) == [b"1"]
    rig.restart_all()
    rig.world.advance(0.3)
    assert get(rig, "s.a", node=followers(rig)[1]) == [b"1"]
    rig.update(metadata={"jetray.reads": "linearizable"})
    assert get(rig, "s.a", node=followers(rig)[1]) == "declined"


def test_a_replica_that_has_lost_its_leader_declines_until_it_has_caught_up():
    rig = StreamRig(allow_direct=True, metadata=LOCAL)
    rig.publish("s.a", b"1")
    node = followers(rig)[0]
    rig.world.isolated = {node}
    rig.world.advance(4)
    rig.publish("s.a", b"2")
    assert get(rig, "s.a", node=node) == "declined"
    rig.world.isolated = set()
    rig.world.until(lambda: get(rig, "s.a", node=node) != "declined")
    assert get(rig, "s.a", node=node) == [b"2"]


def test_an_unknown_kind_of_read_is_refused():
    config = decode_create("S", b'{"name":"S","metadata":{"jetray.reads":"Local"}}')
    with pytest.raises(ApiError, match="must be linearizable or local"):
        check_metadata(config, None)


@pytest.mark.parametrize("stage", ["loading", "restoring"])
def test_a_replica_that_is_still_opening_declines_gets(stage):
    limits = {"limits": Limits(slice_size=2), "driver_limits": ReplicaLimits(turn_work=8)}
    rig = StreamRig(allow_direct=True, metadata=LOCAL, **limits)
    rig.publish_all(*[message(f"s.{n}", reply="") for n in range(300)])
    rig.world.advance(3)
    node = followers(rig)[0]
    rig.world.restart(node)
    replica = rig.world.replica("S", node)
    while stage == "restoring" and replica.driver is None:
        replica.flush()
    assert replica.status().opening == (stage == "loading")
    assert get(rig, "s.1", node=node) == "declined"
