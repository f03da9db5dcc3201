"""Routing run by run, beside matching each message against each filter."""

from collections import Counter
from unittest.mock import Mock, patch

from hypothesis import given, settings
from hypothesis import strategies as st

from jetray.gateway import router
from jetray.gateway.index import CLIENT, Index, Parcel, Taker
from jetray.gateway.spans import gather, in_order, merge, select
from jetray.protocol.framing import Batch
from jetray.protocol.subjects import is_valid_filter, matches


def dotted(*tokens):
    return st.lists(st.sampled_from(tokens), min_size=1, max_size=3).map(b".".join)


filters = dotted(b"a", b"b", b"*", b">").filter(is_valid_filter)
subjects = dotted(b"a", b"a", b"a", b"b", b"c", b"ab", b"*", b"")
wishes = st.tuples(st.integers(0, 2), filters, st.sampled_from([b"", b"", b"q", b"r"]))
span_lists = st.lists(
    st.builds(
        lambda start, size, sid: (start, start + size, sid),
        st.integers(0, 8),
        st.integers(1, 4),
        st.sampled_from([b"", b"q"]),
    ),
    min_size=1,
)


class Sink:
    kind, window = CLIENT, None

    def __init__(self):
        self.copies = []

    def take(self, parcel, spans):
        self.copies += copies(in_order(spans))


def copies(spans):
    return [(at, sid) for start, stop, sid in spans for at in range(start, stop)]


def numbered(count):
    return Batch(
        *([b"%b%d" % (tag, at) for at in range(count)] for tag in (b"s", b"r", b"h", b"p"))
    )


def route(index, column):
    parcel, at, missed = Parcel("A", numbered(len(column)), column), 0, []
    while at < len(column):
        round_ = router.Round(parcel, router.PUBLISHED)
        at = round_.choose(index, at, len(column))
        round_.hand_over()
        missed += [each for run in round_.missed for each in run]
    return missed


@settings(max_examples=300)
@given(
    st.lists(st.one_of(wishes, st.integers(0, 9), st.lists(subjects, max_size=12)), max_size=14),
    st.sampled_from([1, 12, 10_000]),
)
def test_each_message_reaches_every_plain_taker_and_one_member_of_each_group(steps, budget):
    index, sinks, takers = Index(), [Sink() for _ in range(3)], {}
    for number, step in enumerate(steps):
        if isinstance(step, tuple):
            sid = b"%d" % number
            takers[sid] = Taker(sinks[step[0]], step[1], step[2], sid)
            index.add(takers[sid])
        elif isinstance(step, int):
            if takers:
                index.remove(takers.pop(list(takers)[step % len(takers)]))
        else:
            with patch.object(router, "TURN_DELIVERIES", budget):
                missed = route(index, step)
            passing = {
                (at, sid)
                for at, subject in enumerate(step)
                for sid, taker in takers.items()
                if all(subject.split(b".")) and matches(taker.subject, subject)
            }
            got = [copy for sink in sinks for copy in sink.copies]
            assert set(got) <= passing
            assert Counter((at, takers[sid].queue or sid) for at, sid in got) == Counter(
                {(at, takers[sid].queue or sid) for at, sid in passing}
            )
            assert missed == sorted(set(range(len(step))) - {at for at, _ in passing})
            for sink in sinks:
                assert sink.copies == sorted(sink.copies, key=lambda copy: copy[0])
                sink.copies.clear()
    for taker in takers.values():
        index.remove(taker)
    assert (index.root.literals, index.root.any_token, index.root.any_tail) == ({}, None, None)


def test_inboxes_and_acks_take_one_match_a_batch_and_are_never_cached():
    index, sink = Index(), Sink()
    for filter_ in (b"_INBOX.me.*", b"_INBOX.you.*", b"$JS.ACK.S.C.>"):
        index.add(Taker(sink, filter_))
    column = [b"_INBOX.me.%d" % n for n in range(500)]
    column += [b"$JS.ACK.S.C.1.%d.%d.0.0" % (n, n) for n in range(500)]
    counted = Mock(wraps=index)
    route(counted, column)
    assert (len(sink.copies), counted.match.call_count, index.cache) == (1000, 2, {})


@given(span_lists)
def test_merged_spans_name_the_same_copies_in_a_batch_that_holds_each_message_once(spans):
    batch = numbered(12)
    parts, placed = merge(spans)
    selected = select(batch, parts)
    covered = sorted({at for at, _ in copies(spans)})
    assert selected == gather(batch, spans)
    assert selected.payloads == [batch.payloads[at] for at in covered]
    assert sorted((covered[at], sid) for at, sid in copies(placed)) == sorted(copies(set(spans)))
