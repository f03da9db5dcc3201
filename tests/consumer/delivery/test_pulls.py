from collections import Counter

import pytest

from jetray.consumer.limits import Limits
from jetray.wire.gateway import (
    CancelPulls,
    Deliveries,
    InboxesInUse,
    ListInboxes,
    MultiDeliveries,
    Pulls,
    Undelivered,
)
from tests.consumer.rig import SECOND, Rig, summary


@pytest.fixture
def rig():
    return Rig()


def test_messages_come_in_order_with_their_numbers(rig):
    rig.fill(5, "s.{}")
    rig.create()
    received = rig.pull(3)
    assert [(got.subject, got.seq, got.consumer_seq, got.left) for got in received] == [
        ("s.0", 1, 1, 4),
        ("s.1", 2, 2, 3),
        ("s.2", 3, 3, 2),
    ]


def test_waiting_pull_gets_what_is_published_later(rig):
    rig.create()
    assert rig.pull(3) == []
    rig.fill(2)
    assert summary(rig.received()) == [1, 2]
    rig.fill(2)
    assert summary(rig.received()) == [3]


def test_large_backlog_is_delivered_once_and_in_order(rig):
    rig.fill(12_000, payload=b"x" * 600)
    rig.create(max_ack_pending=-1)
    assert summary(rig.pull(20_000)) == list(range(1, 12_001))


def test_count_left_is_right_after_an_idle_spell(rig):
    rig.fill(3)
    rig.create()
    rig.pull()
    rig.world.advance(10)
    rig.fill(4)
    rig.fill(1)
    assert [got.left for got in rig.pull()] == [6]


def test_waiting_pulls_share_the_messages(rig):
    rig.create()
    for inbox in "ab":
        rig.request(to=inbox, batch=10)
    rig.world.run()
    rig.fill(10)
    assert Counter(got.to for got in rig.received()) == {"a": 5, "b": 5}


def test_expiry_tells_what_was_left(rig):
    rig.fill(1)
    rig.create()
    rig.pull(3, expires=SECOND)
    assert rig.received(0.9) == []
    (status,) = rig.received(0.2)
    assert status.status == "408 Request Timeout"
    assert status.headers == {"Nats-Pending-Messages": "2", "Nats-Pending-Bytes": "0"}


def test_heartbeats_come_only_while_idle(rig):
    rig.create()
    rig.pull(5, expires=10 * SECOND, idle_heartbeat=SECOND)
    assert summary(rig.received(1.5)) == ["100 Idle Heartbeat"]
    rig.fill(1)
    assert summary(rig.received(0.9)) == [1]
    (beat,) = rig.received(0.2)
    assert beat.headers == {"Nats-Last-Consumer": "1", "Nats-Last-Stream": "1"}


def test_no_wait_ends_with_404(rig):
    rig.create()
    assert summary(rig.pull(no_wait=True)) == ["404 No Messages"]
    rig.fill(2)
    assert summary(rig.pull(5, no_wait=True)) == [1, 2, "404 No Messages"]


def test_no_wait_with_an_expiry_waits_for_the_first_message(rig):
    rig.create()
    assert rig.pull(5, no_wait=True, expires=SECOND) == []
    rig.fill(1)
    assert summary(rig.received()) == [1, "404 No Messages"]


def test_no_wait_that_has_had_messages_ends_in_place_of_its_next_heartbeat(rig):
    rig.fill(3)
    rig.create(max_ack_pending=2)
    assert summary(rig.pull(5, no_wait=True, expires=SECOND, idle_heartbeat=SECOND // 10)) == [1, 2]
    assert summary(rig.received(0.15)) == ["404 No Messages"]


def test_a_pull_does_not_overtake_the_no_wait_of_its_own_subscription(rig):
    rig.create()
    rig.request(batch=5, no_wait=True, expires=SECOND)
    rig.request(batch=5, expires=SECOND)
    assert rig.received() == []
    rig.fill(1)
    assert summary(rig.received()) == [1, "404 No Messages"]


def test_no_wait_sees_what_the_local_stream_replica_has_yet_to_apply(rig):
    rig.create()
    node = rig.world.leader(rig.groups["C"])
    rig.api("LEADER.STEPDOWN")
    rig.world.until(lambda: rig.world.leader("S") not in (None, node))
    rig.wait_for_leader()
    rig.world.drop = lambda envelope: (
        envelope.to.node == node and envelope.to.mailbox == envelope.sender.mailbox == "S"
    )
    rig.fill(1)
    assert rig.pull(no_wait=True) == []
    rig.world.drop = lambda envelope: False
    rig.fill(1)
    assert summary(rig.received(2)) == [1]


def test_no_wait_is_answered_while_too_many_are_unacknowledged(rig):
    rig.fill(2)
    rig.create(max_ack_pending=1)
    rig.pull()
    assert summary(rig.pull(no_wait=True)) == ["404 No Messages"]


def test_twenty_clients_looping_on_no_wait_each_get_an_answer(rig):
    rig.fill(1000)
    rig.create()
    seqs = []
    for _ in range(51):
        for client in range(20):
            rig.request(to=f"inbox.{client}", client=client, no_wait=True)
        received = rig.received()
        assert sorted(got.to for got in received) == sorted(f"inbox.{n}" for n in range(20))
        seqs += [got.seq for got in received if not got.status]
    assert seqs == list(range(1, 1001))


def test_pull_past_max_waiting_is_refused_and_the_others_expire(rig):
    rig.create(max_waiting=2)
    for inbox in "abc":
        rig.request(to=inbox, expires=SECOND)
    assert [(got.to, got.status) for got in rig.received()] == [("c", "409 Exceeded MaxWaiting")]
    assert rig.info()["num_waiting"] == 2
    assert summary(rig.received(1.1)) == ["408 Request Timeout"] * 2
    assert rig.info()["num_waiting"] == 0


def test_pulls_that_need_not_wait_do_not_count_as_waiting(rig):
    rig.fill(5)
    rig.create(max_waiting=2)
    for _ in range(5):
        rig.request()
    assert summary(rig.received()) == [1, 2, 3, 4, 5]


def test_max_bytes_ends_a_pull_in_each_of_three_ways(rig):
    rig.fill(9, payload=b"x" * 100)
    rig.create()
    (first,) = rig.pull()
    size = len(first.subject) + len(first.reply) + 100
    assert summary(rig.pull(9, max_bytes=2 * size)) == [2, 3]
    *messages, status = rig.pull(9, max_bytes=size + 7)
    assert summary([*messages, status]) == [4, "409 Message Size Exceeds MaxBytes"]
    assert status.headers == {"Nats-Pending-Messages": "8", "Nats-Pending-Bytes": "7"}
    assert summary(rig.pull(1, max_bytes=1000)) == [5, "409 Batch Completed"]
    assert rig.info()["num_waiting"] == 0


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"batch": 11}, "409 Exceeded MaxRequestBatch of 10"),
        ({"expires": 100 * SECOND}, "409 Exceeded MaxRequestExpires of 1m30s"),
        ({"max_bytes": 1001}, "409 Exceeded MaxRequestMaxBytes of 1000"),
        (
            {"expires": SECOND, "idle_heartbeat": 6 * SECOND // 10},
            "400 Bad Request - heartbeat value too large",
        ),
        ({"min_pending": 1}, "400 Bad Request - Not a Overflow Priority consumer"),
        ({"group": "x" * 5000}, "400 Bad Request - a pull request may have at most 4096 bytes"),
    ],
)
def test_bad_pull_is_refused(rig, fields, status):
    rig.create(max_batch=10, max_expires=90 * SECOND, max_bytes=1000)
    assert summary(rig.pull(**fields)) == [status]


@pytest.mark.parametrize(
    ("body", "count"), [(b"", 1), (b" 3 ", 3), (b"next", 1), (b'{"batch":2,"expires":null}', 2)]
)
def test_pull_body_may_be_empty_a_number_or_json(rig, body, count):
    rig.fill(5)
    rig.create()
    rig.gateway.send(rig.groups["C"], Pulls([1], [1], [b"inbox"], [body]))
    assert len(rig.received()) == count


def test_pulls_to_a_departed_inbox_are_cancelled(rig):
    rig.create()
    rig.request(to="gone", client=7, subscription=70)
    rig.request(to="here", client=8, subscription=80)
    rig.gateway.send(rig.groups["C"], CancelPulls([b"gone"]))
    rig.fill(2)
    assert [(got.to, got.seq) for got in rig.received()] == [("here", 1)]


def test_consumer_lists_the_inboxes_of_its_unfinished_pulls(rig):
    rig.fill(1)
    rig.create()
    rig.pull(to="served")
    rig.request(to="waiting")
    rig.request(to="syncing", no_wait=True)
    rig.gateway.send(rig.groups["C"], ListInboxes(7))
    rig.world.run()
    assert rig.gateway.pop_received(InboxesInUse) == [InboxesInUse(7, [b"waiting", b"syncing"])]


@pytest.mark.parametrize("fails_over", [False, True])
def test_delivery_that_reached_nobody_is_made_again_and_does_not_count(rig, fails_over):
    rig.fill(1)
    rig.create(max_deliver=1)
    (lost,) = rig.pull(2, to="gone")
    rig.gateway.send(rig.groups["C"], Undelivered([b"gone"], [lost.reply.encode()]))
    assert rig.info()["num_waiting"] == 0
    if fails_over:
        rig.consumer_fails_over()
    assert [(got.to, got.seq, got.deliveries) for got in rig.pull()] == [("inbox", 1, 1)]
    assert rig.counts() == (0, 1, 0)


def last_envelope(rig, to):
    """The statuses in the last envelope for an inbox, with an empty one for each message."""
    rig.world.run()
    for envelope in reversed(rig.gateway.pop_received(Deliveries | MultiDeliveries)):
        inboxes = (
            envelope.to
            if isinstance(envelope, MultiDeliveries)
            else [envelope.to] * len(envelope.headers)
        )
        if to in inboxes:
            heads = zip(inboxes, envelope.headers, strict=True)
            return [head.split(b"\r")[0][9:12].decode() for inbox, head in heads if inbox == to]
    return []


@pytest.mark.parametrize("metadata", [{}, {"jetray.group.key": "subject"}])
@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("ending", ["too large", "batch completed", "no messages"])
def test_status_that_ends_a_pull_is_in_the_envelope_of_its_messages(rig, metadata, count, ending):
    rig.fill(count, "s.{}")
    if ending != "no messages":
        rig.fill(1, "s.large", bytes(9000))
    rig.create(metadata=metadata)
    fields, status = {
        "too large": ({"batch": 99, "max_bytes": 5000}, "409"),
        "batch completed": ({"batch": count, "max_bytes": 5000}, "409"),
        "no messages": ({"batch": 99, "no_wait": True}, "404"),
    }[ending]
    rig.request(**fields)
    assert last_envelope(rig, b"inbox") == [""] * count + [status]


def test_status_joins_its_messages_though_another_pull_was_served_between(rig):
    rig.create()
    rig.request(to="short", batch=99, no_wait=True, expires=SECOND)
    rig.request(to="other", batch=10)
    rig.world.run()
    rig.fill(20)
    assert last_envelope(rig, b"short") == [""] * 10 + ["404"]


@pytest.mark.parametrize("size_bytes", [300_000, 1_000_000])
def test_last_message_waits_for_the_next_to_be_read_which_may_end_the_pull(rig, size_bytes):
    for _ in range(9):
        rig.fill(1, payload=bytes(size_bytes))
    for fitting in range(1, 9):
        rig.create(f"C{fitting}")
        rig.request(f"C{fitting}", batch=99, max_bytes=fitting * size_bytes + 1000)
        assert last_envelope(rig, b"inbox")[-2:] == ["", "409"]
        assert rig.counts(f"C{fitting}") == (9 - fitting, fitting, 0)


def test_message_that_fills_the_read_ahead_does_not_wait_for_the_next(rig):
    for _ in range(2):
        rig.fill(1, payload=bytes(Limits().read_ahead_bytes))
    rig.create()
    assert summary(rig.pull(99, max_bytes=1 << 30)) == [1, 2]


def test_purged_messages_are_not_delivered_from_the_read_ahead(rig):
    rig.fill(20, "s.{}")
    rig.create()
    rig.pull()
    rig.api("PURGE", filter="s.2")
    assert summary(rig.pull(2)) == [2, 4]
    rig.api("PURGE", keep=1)
    assert summary(rig.pull(5)) == [20]
    assert rig.counts() == (0, 1, 0)


def test_headers_only_gives_the_size_in_place_of_the_payload(rig):
    rig.publish("s.a", b"12345", {"Colour": "red"})
    rig.create(headers_only=True)
    (got,) = rig.pull()
    assert (got.headers, got.data) == ({"Colour": "red", "Nats-Msg-Size": "5"}, b"")


def test_original_replay_keeps_the_gaps_until_it_has_caught_up(rig):
    rig.fill(1)
    rig.world.advance(2)
    rig.fill(1)
    rig.create(replay_policy="original", ack_policy="none")
    rig.world.advance(60)
    rig.fill(1)
    assert summary(rig.pull(9)) == [1]
    assert rig.received(1.9) == []
    assert summary(rig.received(0.2)) == [2]
    assert summary(rig.received(60)) == [3]


def test_names_with_percent_signs_stay_text_in_reply_subjects(rig):
    rig.fill(1)
    rig.create("a%d")
    assert rig.pull(name="a%d")[0].reply.startswith("$JS.ACK.S.a%d.1.1.1.")


def test_idle_consumer_sets_no_timer(rig):
    rig.fill(3)
    rig.create(ack_wait=SECOND)
    rig.ack(*rig.pull(2))
    rig.world.advance(10)
    rig.fill(1)
    rig.world.advance(10)
    envelopes = []
    rig.world.drop = lambda envelope: envelopes.append(envelope)
    rig.fill(1)
    rig.world.advance(10)
    group = rig.groups["C"]
    assert [each for each in envelopes if group in (each.to.mailbox, each.sender.mailbox)] == []
    assert {rig.world.replica(group, node).deadline_s for node in "abc"} == {float("inf")}


def test_info_is_answered_after_messages_that_do_not_match(rig):
    rig.create(filter_subject="s.*.x")
    rig.publish("s.a.x")
    rig.pull()
    rig.publish("s.c")
    assert rig.counts() == (0, 1, 0)


def test_new_filter_applies_from_where_a_waiting_client_had_got_to(rig):
    rig.publish("s.b")
    rig.create(filter_subject="s.a")
    rig.pull()
    rig.create(filter_subject="s.b")
    rig.publish("s.b")
    assert summary(rig.received()) == [2]
