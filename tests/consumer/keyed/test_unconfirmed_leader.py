"""A leader that cannot reach its peers may have been deposed, and so reports nothing it finds."""

from msgspec import json, msgpack
from msgspec.structs import replace

from jetray.protocol.api.state_api import NO_VALUE
from jetray.wire.consumer_feed import OutputsStored, decode_to_consumer
from jetray.wire.envelope import Channel
from jetray.wire.gateway import ApiRequest, ApiResponse
from tests.consumer.keyed.rig import StatefulGroup
from tests.consumer.keyed.test_output_sender import blocked_events


def lose_raft_messages(rig):
    group = rig.groups["C"]
    rig.world.drop = lambda sent: sent.channel == Channel.RAFT and sent.to.mailbox == group


def test_a_deletion_is_not_shown_before_it_has_committed():
    rig = StatefulGroup()
    rig.handle("a", b"1")
    rig.add("a")
    (got,) = rig.fetch()
    lose_raft_messages(rig)
    rig.send_commit(got, None)
    rig.world.run()
    request = ApiRequest(10**6, "GROUP.STATE.GET", "$G", ["S", "C"], b'{"key": "a"}')
    rig.gateway.send(rig.groups["C"], request)
    rig.world.advance(0.2)
    assert rig.gateway.pop_received(ApiResponse) == []
    rig.cut_off(None)
    rig.world.advance(1)
    (response,) = rig.gateway.pop_received(ApiResponse)
    assert json.decode(response.body)["error"]["err_code"] == NO_VALUE.err_code


def test_a_stream_that_is_ahead_raises_the_alert_only_once_the_leadership_is_confirmed(caplog):
    rig, held = StatefulGroup(), []
    way = rig.out.group, rig.groups["C"]

    def hold_answer(sent):
        if is_answer := (sent.sender.mailbox, sent.to.mailbox) == way:
            held.append(sent)
        return is_answer

    rig.world.drop = hold_answer
    rig.handle("a", outputs=[b"x"])
    answer = decode_to_consumer(held[0].data)
    assert isinstance(answer, OutputsStored)
    ahead = replace(answer, position=replace(answer.position, count=2))  # as by a later leader
    lose_raft_messages(rig)
    rig.world.send(replace(held[0], data=msgpack.encode(ahead)))
    rig.world.advance(0.2)
    assert (blocked_events(rig), "are blocked" in caplog.text) == ([], False)
    rig.cut_off(None)
    rig.world.advance(1)
    assert (len(blocked_events(rig)), "are blocked" in caplog.text) == (1, True)
