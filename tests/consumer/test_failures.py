import pytest

from jetray.replica.limits import Limits as DriverLimits
from jetray.store.limits import Limits as StoreLimits
from jetray.wire.consumer_feed import Fetch, decode_to_consumer, decode_to_stream
from jetray.wire.envelope import Address, Channel
from jetray.wire.gateway import MultiDeliveries
from tests.consumer.rig import SECOND, Rig, summary
from tests.stream.rig import code


@pytest.fixture(params=["log", "checkpoints"])
def rig(request):
    store = StoreLimits(checkpoint_entries=2) if request.param == "checkpoints" else StoreLimits()
    rig = Rig(driver_limits=DriverLimits(store=store))
    rig.fill(6)
    return rig


def with_local_stream(rig):
    """Whether an envelope is between the consumer and the stream on its present leader's node."""
    group = rig.groups["C"]
    node = rig.world.leader(group)
    return lambda envelope: (
        {envelope.to.mailbox, envelope.sender.mailbox} == {"S", group}
        and envelope.to.node == envelope.sender.node == node
    )


def test_delivery_commits_before_it_is_sent(rig):
    rig.create()
    rig.world.stalled_disks = {"a", "b", "c"}
    assert rig.pull() == []
    rig.world.stalled_disks = set()
    assert summary(rig.received()) == [1]


@pytest.mark.parametrize("fault", [Rig.consumer_fails_over, Rig.restart_all])
def test_state_survives(rig, fault):
    rig.create(ack_wait=20 * SECOND)
    first, second, _ = rig.pull(3)
    rig.ack(second)
    rig.ack(first, body="-NAK")
    rig.pull()
    before = rig.info()
    fault(rig)
    after = rig.info()
    same = ["delivered", "ack_floor", "num_pending", "num_ack_pending", "num_redelivered"]
    assert [after[key] for key in same] == [before[key] for key in same]
    assert summary(rig.pull(5)) == [4, 5, 6]
    assert {got.seq: got.deliveries for got in rig.received(20 - rig.world.now_s + 1)} == {
        1: 3,
        3: 2,
    }


def test_deposed_leader_tells_pulls_whose_messages_never_committed(rig):
    rig.create()
    rig.world.isolated = {rig.world.leader(rig.groups["C"])}
    assert rig.pull() == []
    assert summary(rig.received(8)) == ["409 Leadership Change"]
    rig.await_leader()
    assert [(got.seq, got.deliveries) for got in rig.pull()] == [(1, 1)]


def test_step_down_moves_the_leader_and_tells_waiting_pulls(rig):
    old = rig.create(deliver_policy="new")["cluster"]["leader"]
    rig.pull()
    assert rig.call(rig.groups["C"], "LEADER.STEPDOWN", ["C"])["success"]
    assert summary(rig.received(1)) == ["409 Leadership Change"]
    assert rig.info()["cluster"]["leader"] != old
    assert len(rig.advisories("consumer_leader_elected")) == 2


def test_leader_moves_away_from_a_stream_replica_that_does_not_answer(rig):
    old = rig.create()["cluster"]["leader"]
    rig.world.drop = with_local_stream(rig)
    assert rig.pull() == []
    assert summary(rig.received(5)) == ["409 Leadership Change"]
    assert rig.info()["cluster"]["leader"] != old
    assert summary(rig.pull()) == [1]


def test_result_that_crosses_a_later_poll_does_not_end_the_wait_for_that_one():
    rig, held = Rig(), []
    rig.create()
    group = rig.groups["C"]
    while rig.world.leader(group) == rig.world.leader("S"):
        rig.world.replica(group, rig.world.leader(group)).call(lambda d: d.context.step_down())
        rig.world.advance(1)
    old, is_local = rig.world.leader(group), with_local_stream(rig)
    assert rig.pull(5) == []

    def hold_results(envelope):
        if is_result := is_local(envelope) and envelope.to.mailbox == group:
            held.append(envelope)
        return is_result

    def replica_is_stuck(envelope):
        return envelope.channel == Channel.RAFT and envelope.to == Address(old, "S")

    rig.world.drop = hold_results
    rig.fill(1)
    rig.world.drop = replica_is_stuck
    rig.fill(1)
    rig.request(batch=5, no_wait=True)  # which polls for the stream's read index
    rig.world.advance(0.1)
    (result,) = held
    assert decode_to_consumer(result.data).still_polling
    rig.world.send(result)
    assert summary(rig.received())[0] == 1
    rig.world.advance(5)
    assert rig.world.leader(group) != old


def test_answer_to_a_later_fetch_is_not_taken_for_one_that_met_damage(rig):
    old = rig.create()["cluster"]["leader"]
    rig.ack(*rig.pull(), body="-NAK")
    rig.world.advance(5)  # what was read ahead is let go
    is_local, fetches = with_local_stream(rig), []

    def first_message_is_damaged(envelope):
        fetch = (
            is_local(envelope) and envelope.to.mailbox == "S" and decode_to_stream(envelope.data)
        )
        if isinstance(fetch, Fetch):
            fetches.append(fetch.seqs)
        return isinstance(fetch, Fetch) and 1 in fetch.seqs

    rig.world.drop = first_message_is_damaged
    rig.pull(6)
    assert fetches == [[1], [2, 3, 4, 5, 6]]
    rig.world.advance(5)
    assert rig.info()["cluster"]["leader"] != old
    rig.received(30)
    assert summary(rig.pull(6)) == [1, 2, 3, 4, 5, 6]


def test_lost_envelopes_delay_messages_and_skip_none():
    rig = Rig(replicas=1)
    rig.fill(3)
    rig.create()
    assert summary(rig.pull()) == [1]
    rig.world.advance(5)
    rig.world.drop = with_local_stream(rig)
    rig.fill(2)
    assert rig.pull(9) == []
    rig.world.advance(10)
    rig.world.drop = lambda envelope: False
    assert summary(rig.received(3)) == [2, 3, 4, 5]


def test_info_says_so_when_the_stream_has_no_leader(rig):
    rig.create()
    rig.world.delete("S", [node for node in "abc" if node != rig.world.leader(rig.groups["C"])])
    assert code(rig.info()) == 10008


def test_memory_stream_that_forgot_everything_has_no_consumers():
    rig = Rig(storage="memory")
    rig.fill(3)
    rig.create()
    rig.pull(2)
    rig.restart_all()
    rig.world.advance(5)
    assert (rig.names(), rig.placed) == ([], {})
    rig.fill(1)
    rig.create()
    assert summary(rig.pull(5)) == [1]


def test_memory_consumer_that_forgot_everything_starts_over(rig):
    rig.create(mem_storage=True)
    rig.ack(*rig.pull(2))
    rig.restart_all()
    assert rig.counts() == (6, 0, 0)


def test_pull_is_told_of_a_new_leader_only_once_that_one_is_announced(rig):
    rig.create(deliver_policy="new")
    group = rig.groups["C"]
    old, leaders = rig.world.leader(group), []
    rig.pull()

    def deliver(envelope):
        rig.gateway.deliver(envelope)
        if rig.gateway.pop_received(MultiDeliveries):
            leaders.append(rig.gateway.claims[group][0].node)

    rig.world.mailboxes[rig.gateway.address] = deliver
    rig.call(group, "LEADER.STEPDOWN", ["C"])
    rig.world.advance(0.5)
    assert leaders == [rig.world.leader(group)] != [old]
