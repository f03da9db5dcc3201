"""What others see while a batch of several entries is being replicated."""

import pytest

from jetray.stream.limits import Limits
from jetray.wire.envelope import Channel
from tests.consumer.rig import Rig, summary
from tests.stream import rig as streams
from tests.stream.rig import batch, message

SMALL_ENTRIES = Limits(entry_bytes=1000)
LARGE = batch(*[message("s.a", bytes(900))] * 12)


def hold_up_once_open(rig):
    """The leader's envelopes about its stream are lost from when it has applied part of a batch."""
    leader = rig.machine

    def drop(envelope):
        about_it = envelope.channel == Channel.RAFT and envelope.sender.mailbox == "S"
        return about_it and envelope.sender.node == "a" and bool(leader.state.open_runs)

    rig.world.drop = drop
    rig.send(*LARGE)
    rig.world.advance(0.5)
    assert leader.state.open_runs


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("survives", [True, False])
def test_a_consumer_gets_all_of_a_batch_or_none(durable, survives):
    rig = Rig(limits=SMALL_ENTRIES, allow_atomic=True)
    rig.create(durable=durable, name="C")
    assert rig.pull(100) == []
    hold_up_once_open(rig)
    assert rig.received() == []
    if not survives:
        rig.world.isolated.add("a")
        rig.world.elect("S")
        rig.world.isolated.clear()
    rig.world.drop = lambda envelope: False
    rig.world.advance(3)
    rig.publish_all(message("s.b"))
    got = [each for each in summary(rig.pull(100) + rig.received(1)) if isinstance(each, int)]
    assert got == list(range(1, 14 if survives else 2))


def test_another_stream_of_the_same_actors_flows_meanwhile():
    rig = streams.StreamRig(limits=SMALL_ENTRIES, allow_atomic=True)
    other = streams.StreamRig(beside=rig, name="T", subjects=["t"])
    rig.send(*LARGE)
    other.send(message("t"))
    assert [answer["stream"] for answer in rig.answers()] == ["T", "S"]
