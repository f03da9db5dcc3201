"""Publishes gather in one draft while an earlier entry awaits its commit."""

import pytest
from msgspec import msgpack

from jetray.store.format.run import count_messages
from jetray.stream.limits import DRAFT_MESSAGES, Limits
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import FlowAck, FlowProbe, Publishes, Replies
from tests.stream.rig import ROLLUP, StreamRig, message


def raft_of(rig):
    return rig.world.replica("S", rig.world.leader("S")).driver.raft


def with_an_open_draft(**config):
    """The first message is in an entry that cannot commit, and the second is in the draft."""
    rig = StreamRig(**config)
    rig.world.advance(1)
    rig.world.stalled_disks = {"a", "b", "c"}
    first_index = raft_of(rig).last_index + 1
    assert rig.publish_all(message(payload=b"1")) == rig.publish_all(message(payload=b"2")) == []
    assert raft_of(rig).last_index == first_index
    return rig


def let_commit(rig):
    rig.world.stalled_disks = set()
    return [answer["seq"] for answer in rig.answers()]


def message_counts(rig, first_index):
    """How many messages each entry has, from that index on."""
    store = rig.world.replica("S", rig.world.leader("S")).store
    entries = store.entries(first_index, store.last_index + 1, 2**20)
    return [count_messages(entry.data) for entry in entries]


def test_writes_from_all_gateways_share_an_entry_and_each_gets_its_own_answers():
    rig, other, received = with_an_open_draft(), Address("b", "gateway"), []
    rig.world.mailboxes[other] = lambda sent: received.append(
        msgpack.decode(sent.data, type=Replies)
    )
    frame, last_index = Publishes([b"s.a"], [b"other"], [b""], [b"3"]), raft_of(rig).last_index
    rig.world.send(
        Envelope(rig.gateway.claims["S"][0], other, Channel.CLIENT, msgpack.encode(frame))
    )
    rig.publish_all(message(payload=b"4"))
    assert let_commit(rig) == [1, 2, 4]
    assert received == [Replies("$G", [b"other"], [b'{"stream":"S","seq":3}'])]
    assert raft_of(rig).last_index == last_index + 1


def test_a_message_that_joins_an_old_draft_gets_its_own_time():
    rig = with_an_open_draft()
    rig.world.advance(0.5)
    sent_ns = rig.world.now.wall_ns
    rig.publish_all(message(), message())
    assert let_commit(rig) == [1, 2, 3, 4]
    rig.restart_all()
    times = rig.machine.contents.messages.read(rig.live(), 2**20).times
    assert times[1] < sent_ns - 0.4e9 and times[2:] == [sent_ns, sent_ns + 1]


def test_a_draft_closes_at_the_entry_size_between_writes():
    rig = with_an_open_draft(limits=Limits(entry_bytes=100))
    first_index = raft_of(rig).last_index + 1
    for _ in range(5):
        rig.publish_all(*[message(payload=bytes(30))] * 2)
    assert let_commit(rig) == list(range(1, 13))
    assert message_counts(rig, first_index) == [4, 3, 3, 1]


def test_a_read_sees_the_draft():
    rig = with_an_open_draft()
    rig.send_request("INFO")
    assert let_commit(rig) == [1, 2]
    assert rig.responses()[0]["state"]["last_seq"] == 2


def test_a_config_update_does_not_rewind_the_sequence_beneath_the_draft():
    rig = with_an_open_draft()
    rig.update(wait=False, max_msgs=100)
    rig.publish_all(message())
    assert let_commit(rig) == rig.live() == [1, 2, 3]


def test_a_flow_probe_is_answered_after_the_draft():
    rig = with_an_open_draft()
    rig.gateway.send("S", FlowProbe(7))
    rig.world.run()
    rig.world.stalled_disks = set()
    rig.world.run()
    assert [type(each) for each in rig.gateway.pop_received()] == [Replies, Replies, FlowAck]


def test_a_leader_that_steps_down_proposes_the_draft_first():
    rig = with_an_open_draft()
    old = rig.world.leader("S")
    rig.world.hosts[old].transfer_leaderships()
    rig.world.advance(0.3)  # longer than it waits for its entries to commit
    rig.world.stalled_disks = set()
    rig.world.until(lambda: rig.world.leader("S") not in (None, old))
    assert rig.live() == [1, 2]


@pytest.mark.parametrize("frames", [[[0, 1]], [[0], [1]]])
def test_a_rollup_does_not_undo_the_eviction_of_the_write_before_it(frames):
    rig = StreamRig(max_msgs=2, allow_rollup_hdrs=True)
    rig.publish_all(message("s.a"), message("s.b"))
    messages = [message("s.b"), message("s.b", headers={ROLLUP: "sub"})]
    for frame in frames:
        rig.send(*[messages[at] for at in frame])
    assert rig.live() == [4]


def test_a_draft_of_empty_messages_closes_at_the_message_limit():
    rig = with_an_open_draft()
    first_index = raft_of(rig).last_index + 1
    for _ in range(3):
        rig.publish_all(*[message(reply="")] * DRAFT_MESSAGES)
    assert let_commit(rig) == [1, 2]
    assert max(message_counts(rig, first_index)) < 2 * DRAFT_MESSAGES


def test_a_batch_of_more_messages_than_a_draft_takes_is_still_split_by_size():
    limits = Limits(entry_bytes=100_000, batch_messages=DRAFT_MESSAGES)
    rig = StreamRig(1, limits, allow_atomic=True)
    first_index = raft_of(rig).last_index + 1
    assert rig.commit(*[message(payload=bytes(100))] * DRAFT_MESSAGES)["count"] == DRAFT_MESSAGES
    assert max(message_counts(rig, first_index)) <= 1000
