"""Routing run by run, beside matching each message against each filter."""

from collections import Counter
from random import Random
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from jetray.gateway.routing import router
from jetray.gateway.routing.sinks import API, CLIENT, PEER, STREAM, RoutedBatch, Sink, Subscriber
from jetray.gateway.routing.spans import (
    append_messages,
    gather,
    in_message_order,
    merge_spans,
    select,
)
from jetray.gateway.routing.sublist import Sublist
from jetray.protocol.framing import MessageBatch
from jetray.protocol.subjects import is_valid_filter, matches


def dotted(*tokens):
    return st.lists(st.sampled_from(tokens), min_size=1, max_size=3).map(b".".join)


filters = dotted(b"a", b"b", b"*", b">").filter(is_valid_filter)
subjects = dotted(b"a", b"a", b"a", b"b", b"c", b"ab", b"*", b"")
interests = st.tuples(st.integers(0, 2), filters, st.sampled_from([b"", b"", b"q", b"r"]))
span_lists = st.lists(
    st.builds(
        lambda start, size, sid: (start, start + size, sid),
        st.integers(0, 8),
        st.integers(1, 4),
        st.sampled_from([b"", b"q"]),
    ),
    min_size=1,
)


pytestmark = pytest.mark.interpreted


class RecordingSink(Sink):
    def __init__(self, kind=CLIENT, window=None):
        super().__init__(kind, window)
        self.copies = []

    def deliver(self, routed, spans):
        self.copies += copies(in_message_order(spans))


def copies(spans):
    return [(at, sid) for start, stop, sid in spans for at in range(start, stop)]


def numbered(count):
    return MessageBatch(
        *([b"%b%d" % (tag, at) for at in range(count)] for tag in (b"s", b"r", b"h", b"p"))
    )


def route(sublist, column):
    routed, at, missed = RoutedBatch("A", numbered(len(column)), column), 0, []
    while at < len(column):
        routing = router.RoutingPass(routed, router.PUBLISHED, Random(at))
        at = routing.match(sublist, at, len(column))
        routing.deliver()
        missed += [each for run in routing.unmatched for each in run]
    return missed


@settings(max_examples=300)
@given(
    st.lists(st.one_of(interests, st.integers(0, 9), st.lists(subjects, max_size=12)), max_size=14),
    st.sampled_from([1, 12, 10_000]),
)
def test_each_message_reaches_every_plain_subscriber_and_one_member_of_each_group(steps, budget):
    sublist, sinks, subscribers = Sublist(), [RecordingSink() for _ in range(3)], {}
    for number, step in enumerate(steps):
        if isinstance(step, tuple):
            sid = b"%d" % number
            subscribers[sid] = Subscriber(sinks[step[0]], step[1], step[2], sid)
            sublist.add(subscribers[sid])
        elif isinstance(step, int):
            if subscribers:
                sublist.remove(subscribers.pop(list(subscribers)[step % len(subscribers)]))
        else:
            with patch.object(router, "TURN_DELIVERIES", budget):
                missed = route(sublist, step)
            passing = {
                (at, sid)
                for at, subject in enumerate(step)
                for sid, subscriber in subscribers.items()
                if all(subject.split(b".")) and matches(subscriber.subject, subject)
            }
            got = [copy for sink in sinks for copy in sink.copies]
            assert set(got) <= passing
            assert Counter((at, subscribers[sid].queue or sid) for at, sid in got) == Counter(
                {(at, subscribers[sid].queue or sid) for at, sid in passing}
            )
            assert missed == sorted(set(range(len(step))) - {at for at, _ in passing})
            for sink in sinks:
                assert sink.copies == sorted(sink.copies, key=lambda copy: copy[0])
                sink.copies.clear()
    for subscriber in subscribers.values():
        sublist.remove(subscriber)
    assert (sublist.root.literals, sublist.root.any_token, sublist.root.any_tail) == (
        {},
        None,
        None,
    )


class Counted(Subscriber):
    def on_max_messages(self):
        self.kind = 0


CALLS = b"$JS.API.>"
FULL = object()  # a window
SINKS = [(CLIENT, None), (CLIENT, None), (STREAM, None), (PEER, FULL), (API, None)]
served = st.one_of(subjects, st.sampled_from([b"$JS.API.INFO", router.GET_PREFIX + b"S.a"]))
any_interests = st.one_of(
    st.tuples(st.integers(0, 3), filters, st.sampled_from([b"", b"", b"q", b"r"])),
    st.sampled_from([(4, CALLS, b""), (2, router.GET_PREFIX + b">", b"")]),
)


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(any_interests, st.sampled_from([""] * 5 + ["counted", "denied", "ended"])),
        max_size=4,
    ),
    st.lists(served, min_size=1, max_size=8),
    st.sampled_from([router.PUBLISHED, router.PUBLISHED, router.FORWARDED]),
    st.sampled_from([None, None, b"", b"q"]),
    st.tuples(st.booleans(), st.booleans(), st.sampled_from([0, 0.9])),
    st.sampled_from([12, 10_000]),
)
def test_routing_directly_gives_what_passes_alone_give(wanted, column, reach, only, flags, budget):
    echo, full, draw = flags

    def outcome(directly):
        sublist, sinks = Sublist(), [RecordingSink(*each) for each in SINKS]
        subscribers, random = [], Mock(random=lambda: draw)
        for (sink, filter_, queue), trait in wanted:
            subscribers.append(
                each := Counted(sinks[sink], filter_, queue, b"%d" % len(subscribers))
            )
            node = sublist.add(each)
            each.max_messages = 2 * (trait == "counted" and each.kind == CLIENT)
            each.denied_nodes = frozenset([node]) if trait == "denied" else None
            each.kind *= trait != "ended"
        routed, at, missed = RoutedBatch("A", numbered(len(column)), column), 0, []
        no_echo, rest = (
            None if echo else sinks[0],
            (len(column), only, {FULL: None} if full else {}),
        )
        while at < len(column):
            routed.cost = 0
            if directly:
                at = router.route_directly(routed, reach, random, no_echo, sublist, at, *rest)
            routing = router.RoutingPass(routed, reach, random, no_echo)
            at = routing.match(sublist, at, min(at + 1, len(column)), *rest[1:])
            routing.deliver()
            missed += [each for run in routing.unmatched for each in run]
            if routing.blocked_by:
                break
        return at, missed, [sink.copies for sink in sinks], [each.delivered for each in subscribers]

    with patch.object(router, "TURN_DELIVERIES", budget):
        assert outcome(directly=True) == outcome(directly=False)


def test_publishes_gets_replies_and_requests_to_a_queue_group_need_no_pass():
    sublist, sink = Sublist(), RecordingSink()
    sublist.add(Subscriber(RecordingSink(API), CALLS))
    for each in (
        (b"a.>",),
        (b"_INBOX.me.*",),
        (router.GET_PREFIX + b">",),
        (b"q", b"q"),
        (b"q", b"q"),
    ):
        sublist.add(Subscriber(sink, *each))
    column = [b"a.b.c", b"a.b.d", b"_INBOX.me.1", router.GET_PREFIX + b"S.a", b"q"]
    routed = RoutedBatch("A", numbered(5), column)
    router.route_directly(routed, router.PUBLISHED, Random(0), None, sublist, 0, 5, None, None)
    assert sink.copies == [(at, b"") for at in range(5)]


def test_inboxes_and_acks_take_one_match_a_batch_and_are_never_cached():
    sublist, sink = Sublist(), RecordingSink()
    for filter_ in (b"_INBOX.me.*", b"_INBOX.you.*", b"$JS.ACK.S.C.>"):
        sublist.add(Subscriber(sink, filter_))
    column = [b"_INBOX.me.%d" % n for n in range(500)]
    column += [b"$JS.ACK.S.C.1.%d.%d.0.0" % (n, n) for n in range(500)]
    counted = Mock(wraps=sublist)
    route(counted, column)
    assert (len(sink.copies), counted.match.call_count, sublist.cache) == (1000, 2, {})


@given(span_lists)
def test_merged_spans_name_the_same_copies_in_a_batch_that_holds_each_message_once(spans):
    batch = numbered(12)
    parts, placed = merge_spans(spans)
    selected = select(batch, parts)
    covered = sorted({at for at, _ in copies(spans)})
    assert selected == gather(batch, spans)
    assert selected.payloads == [batch.payloads[at] for at in covered]
    assert sorted((covered[at], sid) for at, sid in copies(placed)) == sorted(copies(set(spans)))


@given(span_lists)
def test_appending_messages_is_selecting_them(spans):
    batch, gathered = numbered(12), numbered(0)
    size = sum(append_messages(gathered, batch, start, stop) for start, stop, _ in spans)
    assert gathered == select(batch, [slice(start, stop) for start, stop, _ in spans])
    assert size == sum(len(item) for column in astuple(gathered) for item in column)
