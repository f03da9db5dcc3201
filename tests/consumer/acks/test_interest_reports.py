"""An interest stream learns what its consumer has finished from the changes alone."""

from random import Random

import pytest

from jetray.consumer.limits import RETRY_S
from jetray.consumer.state.delivery_state import DeliveryState
from jetray.stream.state import entries
from jetray.wire.consumer_feed import (
    InterestChanges,
    InterestProgress,
    LeaderRequest,
    OpenSession,
    Poll,
    decode_to_stream,
)
from jetray.wire.envelope import Channel
from tests.consumer.acks.test_replay import GROUP, PLAIN, Replaying, either_kind
from tests.consumer.rig import SECOND, Rig

BY_SUBJECT = {"jetray.group.key": "subject"}


def registered(rig, node=None):
    return rig.world.machine("S", node).state.registry.consumers[rig.groups["C"]]


def with_every_other_message_unacked(unacked, metadata):
    rig = Rig(1, retention="interest")
    rig.create(metadata=metadata, max_ack_pending=-1, ack_wait=3600 * SECOND)
    rig.fill(2 * unacked, "s.{}")
    rig.ack(*rig.pull(2 * unacked)[::2], reply="done")
    assert len(rig.live()) == unacked
    return rig


def bytes_logged_by_rounds(rig):
    store = rig.world.replica("S", "a").store
    first = store.last_index + 1
    for _ in range(10):
        rig.fill(1, "s.new")
        assert rig.ack(*rig.pull(), reply="done") == 1
    return sum(len(entry.data) for entry in store.entries(first, store.last_index + 1, 1 << 30))


@pytest.mark.parametrize("metadata", [{}, BY_SUBJECT], ids=["plain", "group"])
def test_a_round_logs_as_little_beside_many_unacked_messages_as_beside_few(metadata):
    few, many = (with_every_other_message_unacked(count, metadata) for count in (150, 1500))
    assert bytes_logged_by_rounds(many) == bytes_logged_by_rounds(few)
    assert len(many.live()) == 1500


@pytest.mark.interpreted
@pytest.mark.parametrize("metadata", [{}, BY_SUBJECT], ids=["plain", "group"])
def test_a_round_neither_builds_nor_decodes_the_set_of_unacked_messages(metadata, monkeypatch):
    rig = with_every_other_message_unacked(150, metadata)
    unfinished = registered(rig).unfinished
    monkeypatch.delattr(DeliveryState, "unfinished")
    bytes_logged_by_rounds(rig)
    assert registered(rig).unfinished is unfinished


@either_kind
@pytest.mark.parametrize("seed", range(4))
def test_the_changes_add_up_to_what_the_consumer_has_not_finished(metadata, seed):
    random, held = Random(seed), []
    metadata = metadata if seed % 2 else {key: GROUP[key] for key in metadata.keys() - PLAIN.keys()}
    rig = Replaying(metadata, "", "interest", max_deliver=2, ack_wait=SECOND)
    contents = rig.machine.contents
    for _ in range(120):
        step = random.randrange(12)
        if step < 3:
            rig.add(random.choices("abcd", k=3))
        elif step < 6:
            held += rig.fetch(random.randint(1, 4))
        elif step < 10 and held:
            body = random.choice(["+ACK", "+ACK", "-NAK", "+TERM"])
            rig.fail(held.pop(random.randrange(len(held))), body=body)
        elif step == 10:
            rig.world.advance(0.6)
        elif live := list(contents.live):
            rig.api("MSG.DELETE", seq=random.choice(live), no_erase=True)
        rig.store_dead_letters()
        state, record = rig.world.machine(rig.groups["C"]).state, registered(rig)
        assert list(record.unfinished) == [seq for seq in state.unfinished if seq <= record.cursor]
        assert all(seq in state.unfinished or seq > state.cursor for seq in contents.live)


def test_changes_survive_a_checkpoint_and_new_leaders():
    rig = Rig(retention="interest")
    rig.create()
    rig.fill(6)
    received = rig.pull(6)
    rig.ack(received[1], reply="done")
    rig.api("MSG.DELETE", seq=6)  # an erasure saves a checkpoint
    rig.ack(received[3], reply="done")
    rig.restart_all()
    rig.await_leader()
    rig.ack(received[0])
    rig.world.advance(1)
    assert rig.live() == [3, 5]
    assert [list(registered(rig, node).unfinished) for node in "abc"] == [[3, 5]] * 3


def with_an_outdated_record():
    """Return a rig whose stream will refuse the next changes, and a message to ack."""
    rig = Rig(1, retention="interest")
    rig.create()
    rig.fill(3)
    first, second, _ = rig.pull(3)
    rig.ack(first, reply="done")
    record = registered(rig)
    record.version = record.version[0], record.version[1] - 1
    return rig, second


def test_changes_that_do_not_follow_the_streams_record_are_sent_again_whole():
    (rig, second), sent = with_an_outdated_record(), []

    def note(envelope):
        if envelope.channel == Channel.MACHINE and envelope.sender.mailbox == rig.groups["C"]:
            sent.append(type(getattr(decode_to_stream(envelope.data), "task", None)))

    rig.world.drop = note
    assert rig.ack(second, reply="done") == 1
    assert [kind for kind in sent if kind is not type(None)] == [InterestChanges, InterestProgress]
    assert rig.live() == [3]


def test_refused_changes_are_not_repeated_while_the_session_opens_again():
    """Each refusal ends the session, so one that is slow to open would never catch up."""
    (rig, second), sent = with_an_outdated_record(), []

    def drop_polls(envelope):
        if envelope.channel != Channel.MACHINE or envelope.sender.mailbox != rig.groups["C"]:
            return False
        sent.append(decode_to_stream(envelope.data))
        return isinstance(sent[-1], Poll)

    rig.world.drop = drop_polls
    rig.ack(second)
    rig.world.advance(4 * RETRY_S)
    assert sum(isinstance(each, OpenSession) for each in sent) == 1
    rig.world.drop = lambda envelope: False
    rig.world.until(lambda: 2 not in rig.machine.contents.live)
    assert rig.live() == [3]


@pytest.mark.parametrize("metadata", [{}, BY_SUBJECT], ids=["plain", "group"])
@pytest.mark.parametrize("seed", range(3))
def test_reports_that_are_lost_late_or_repeated_remove_only_what_is_acked(metadata, seed):
    random, rig = Random(seed), Rig(retention="interest")
    rig.create(metadata=metadata, max_ack_pending=-1, ack_wait=3600 * SECOND)
    rig.fill(200, "s.{}")
    held, unacked, reports = [], set(range(1, 201)), []

    def lose_some(envelope):
        if envelope.channel != Channel.MACHINE or rig.groups["C"] != envelope.sender.mailbox:
            return False
        if not isinstance(decode_to_stream(envelope.data), LeaderRequest):
            return False
        reports.append(envelope)
        return random.random() < 0.3

    rig.world.drop = lose_some
    for _ in range(150):
        step = random.randrange(30)
        if step < 6:
            held += [got for got in rig.pull(4, no_wait=True) if not got.status]
        elif step < 20 and held:
            acked = held.pop(random.randrange(len(held)))
            unacked.discard(acked.seq)
            rig.ack(acked)
        elif step < 28 and reports:
            rig.world.send(random.choice(reports))
        elif step == 28:
            rig.consumer_fails_over()
        elif step == 29:
            rig.fail_over()
            rig.await_leader()
        rig.world.advance(random.choice([0, 0, RETRY_S]))
        for contents in (each.contents for each in rig.machines()):
            assert all(seq in contents.live or seq > contents.last_seq for seq in unacked)
    rig.world.drop = lambda envelope: False
    rig.world.advance(2)
    assert set(rig.live()) == unacked
    assert len(unacked) < 170


def test_changes_that_are_logged_again_later_do_nothing():
    rig = Rig(1, retention="interest")
    rig.create()
    rig.fill(2)
    first, second = rig.pull(2)
    rig.ack(first, reply="done")
    store = rig.world.replica("S", "a").store
    (entry,) = store.entries(store.last_index, store.last_index + 1, 1 << 20)
    changes = entries.decode_registry(entry.data[1:])
    assert isinstance(changes, entries.AdvanceConsumerBy)
    rig.ack(second, reply="done")
    rig.machine.state.registry.apply(changes)
    assert not registered(rig).unfinished
