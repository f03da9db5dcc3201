"""A consumer's leader makes few entries, and asks its stream for little."""

from jetray.consumer.limits import ACK_DELAY_S
from jetray.consumer.state.commands import Ack, Deliver, decode_entry
from jetray.stream.limits import POLL_RESULTS
from jetray.wire.consumer_feed import Poll, decode_to_stream
from jetray.wire.envelope import Channel
from tests.consumer.rig import Rig, summary


def store_of(rig):
    group = rig.groups["C"]
    return rig.world.replica(group, rig.world.leader(group)).store


def entries_after(rig, index):
    """The kinds of the commands in each entry."""
    store = store_of(rig)
    entries = (
        store.entries(index + 1, store.last_index + 1, 2**20) if store.last_index > index else []
    )
    return [list(map(type, decode_entry(entry.data).commands)) for entry in entries]


def with_deliveries(count):
    rig = Rig()
    rig.fill(10)
    rig.create()
    return rig, rig.pull(count), store_of(rig).last_index


def test_an_unconfirmed_ack_shares_the_next_entry_or_else_gets_its_own_soon():
    rig, (first, second), index = with_deliveries(2)
    rig.ack(first)
    assert entries_after(rig, index) == []
    rig.pull()
    rig.ack(second)
    rig.world.advance(ACK_DELAY_S)
    assert entries_after(rig, index) == [[Ack, Deliver], [Ack]]


def test_a_confirmed_ack_waits_for_no_timer_even_if_it_repeats_one_that_does():
    rig, (first,), index = with_deliveries(1)
    rig.ack(first)
    assert rig.ack(first, reply="done") == 1
    assert entries_after(rig, index) == [[Ack]]


def test_a_leader_that_steps_down_logs_the_acks_that_it_holds():
    rig, (first,), _ = with_deliveries(1)
    rig.ack(first)
    old = rig.world.leader(rig.groups["C"])
    rig.call(rig.groups["C"], "LEADER.STEPDOWN", ["C"])
    rig.world.until(lambda: rig.world.leader(rig.groups["C"]) not in (None, old))
    assert rig.counts() == (9, 0, 0)


def test_what_comes_while_an_entry_is_in_flight_makes_one_command_of_each_kind():
    rig, received, index = with_deliveries(3)
    rig.world.stalled_disks = {"a", "b", "c"}
    rig.pull()
    for each in received:
        rig.ack(each, reply="done")
        rig.pull()
    rig.world.stalled_disks = set()
    assert summary(rig.received()) == [4, 5, 6, 7]
    assert len(rig.answers()) == 3
    assert entries_after(rig, index) == [[Deliver], [Ack, Deliver]]


def with_a_removal_under_way():
    """A WorkQueue whose stream cannot commit the removal of the first of three deliveries."""
    rig = Rig(retention="workqueue")
    rig.fill(10)
    rig.create()
    first, *others = rig.pull(3)
    index = store_of(rig).last_index
    rig.world.drop = lambda sent: sent.channel == Channel.RAFT and sent.to.mailbox == "S"
    rig.ack(first)
    assert entries_after(rig, index) == [[Ack]]
    return rig, others, index + 1


def test_an_ack_that_must_wait_for_a_removal_shares_the_next_entry_or_gets_its_own_soon():
    rig, (second, third), index = with_a_removal_under_way()
    rig.ack(second, reply="done")
    assert entries_after(rig, index) == []
    rig.pull()
    rig.ack(third, reply="done")
    rig.world.advance(ACK_DELAY_S)
    assert entries_after(rig, index) == [[Ack, Deliver], [Ack]]
    assert rig.answers() == []
    rig.world.drop = lambda sent: False
    rig.world.advance(0.5)
    assert (len(rig.answers()), rig.live()[0]) == (2, 4)


def test_such_an_ack_waits_for_no_timer_once_the_removal_has_ended():
    rig = Rig(retention="workqueue")
    rig.fill(2)
    rig.create()
    first, second = rig.pull(2)
    rig.world.stalled_disks = {"a", "b", "c"}
    rig.ack(first, reply="done")
    rig.ack(second, reply="done")
    rig.world.stalled_disks = set()
    assert len(rig.answers()) == 2
    assert rig.live() == []


def test_one_poll_brings_many_messages_to_a_consumer_that_keeps_up():
    rig, polls = Rig(), []
    rig.create()
    rig.pull(1000)

    def record(sent):
        if sent.channel == Channel.MACHINE and sent.sender.mailbox == rig.groups["C"]:
            polls.append(isinstance(decode_to_stream(sent.data), Poll))

    rig.world.drop = record
    for _ in range(2 * POLL_RESULTS):
        rig.fill(1)
    assert summary(rig.received()) == list(range(1, 2 * POLL_RESULTS + 1))
    assert polls == [True, True]
