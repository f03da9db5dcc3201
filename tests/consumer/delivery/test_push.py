import pytest

from jetray.consumer.limits import INITIAL_FLOW_BYTES, RATE_BURST_BYTES
from jetray.wire.gateway import Undelivered, WatchPushInterest
from tests.consumer.rig import SECOND, Rig, summary

PAYLOAD = b"x" * 100_000


@pytest.fixture
def rig():
    return Rig()


def test_messages_flow_only_while_somebody_listens(rig):
    rig.fill(2)
    assert "push_bound" not in rig.create(deliver_subject="out")
    assert rig.received(1) == []
    assert [(got.to, got.seq) for got in rig.subscribe()] == [("out", 1), ("out", 2)]
    assert rig.info()["push_bound"]
    rig.subscribe(plain=False)
    rig.fill(1)
    assert rig.received(1) == []


def test_creator_sees_the_consumer_before_its_first_delivery(rig):
    rig.fill(2)
    rig.create(deliver_subject="out", wait=False)
    rig.await_leader()
    assert rig.subscribe() == []
    assert rig.info()["num_pending"] == 2
    assert summary(rig.received()) == [1, 2]


def test_deliver_group_needs_a_member_of_that_group(rig):
    rig.fill(1)
    rig.create(deliver_subject="out", deliver_group="workers")
    assert rig.subscribe(queues=["others"]) == []
    assert summary(rig.subscribe(plain=False, queues=["workers"])) == [1]


def test_delivery_that_reached_nobody_goes_first_to_the_next_listener(rig):
    rig.fill(1)
    rig.create(deliver_subject="out")
    (lost,) = rig.subscribe()
    rig.subscribe(plain=False)
    rig.gateway.send(rig.groups["C"], Undelivered([b"out"], [lost.reply.encode()]))
    rig.fill(1)
    assert [(got.seq, got.deliveries) for got in rig.subscribe()] == [(1, 1), (2, 1)]


def test_pull_is_refused(rig):
    rig.create(deliver_subject="out")
    assert summary(rig.pull()) == ["409 Consumer is push based"]


def test_flow_control_stalls_until_it_is_answered(rig):
    for _ in range(6):
        rig.fill(10, payload=PAYLOAD)
    rig.create(deliver_subject="out", ack_policy="none", flow_control=True, idle_heartbeat=SECOND)
    received = rig.subscribe()
    (request,) = [got for got in received if got.status]
    assert request.status == "100 FlowControl Request"
    assert len(received) - 1 == INITIAL_FLOW_BYTES // len(PAYLOAD) + 1
    (beat,) = rig.received(1.1)
    assert beat.headers["Nats-Consumer-Stalled"] == request.reply
    seqs = [got.seq for got in received if not got.status]
    while len(seqs) < 60:
        rig.ack(request, body="")
        received = rig.received()
        assert received
        seqs += [got.seq for got in received if not got.status]
        request = next((got for got in received if got.status), None)
    assert seqs == list(range(1, 61))


def test_rate_limit_spaces_messages_after_a_burst(rig):
    rig.fill(20, payload=PAYLOAD)
    rig.create(deliver_subject="out", rate_limit_bps=8 * len(PAYLOAD))
    assert len(rig.subscribe()) == RATE_BURST_BYTES // len(PAYLOAD) + 1
    assert [len(rig.received(1)) for _ in range(4)] == [1, 1, 1, 1]


def test_new_deliver_subject_gets_the_unacknowledged_at_once(rig):
    rig.fill(1)
    rig.create(deliver_subject="out")
    rig.subscribe()
    rig.create(deliver_subject="other")
    assert [(got.to, got.deliveries) for got in rig.subscribe(subject="other")] == [("other", 2)]


def test_ephemeral_consumer_goes_after_its_listener(rig):
    rig.create(durable=False, deliver_subject="out")
    rig.subscribe()
    rig.world.advance(60)
    assert rig.names() == ["C"]
    rig.subscribe(plain=False)
    rig.world.advance(5.2)
    assert rig.names() == []


def test_unacknowledged_message_does_not_keep_a_consumer_without_a_listener(rig):
    rig.fill(1)
    rig.create(deliver_subject="out", inactive_threshold=SECOND // 20, ack_wait=3 * SECOND)
    assert summary(rig.subscribe()) == [1]
    rig.subscribe(plain=False)
    rig.world.advance(0.2)
    assert rig.names() == []


def test_short_threshold_waits_for_a_slow_gateway_but_not_for_ever(rig):
    for name in "CD":
        rig.create(name, deliver_subject="out", inactive_threshold=SECOND // 20)
    rig.world.advance(1)
    rig.subscribe("C")
    rig.world.advance(2)
    assert rig.names() == ["C"]


def test_gateway_whose_answer_was_lost_is_asked_again(rig):
    rig.fill(1)
    rig.create(deliver_subject="out")
    assert rig.gateway.pop_received(WatchPushInterest)
    rig.world.advance(1)
    assert summary(rig.subscribe()) == [1]
    rig.gateway.pop_received(WatchPushInterest)
    rig.world.advance(2)
    assert rig.gateway.pop_received(WatchPushInterest) == []
