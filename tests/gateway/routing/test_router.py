"""Routing run by run, beside matching each message against each filter."""

from collections import Counter
from unittest.mock import Mock, patch

from hypothesis import given, settings
from hypothesis import strategies as st

from jetray.gateway.routing import router
from jetray.gateway.routing.sinks import CLIENT, RoutedBatch, Subscriber
from jetray.gateway.routing.spans import gather, in_message_order, merge_spans, select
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


class RecordingSink:
    kind, window = CLIENT, None

    def __init__(self):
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
        routing = router.RoutingPass(routed, router.PUBLISHED)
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
