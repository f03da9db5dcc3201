"""The parser, and each fast path beside the obvious way to do its job, compiled and not."""

import runpy
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetray.protocol import framing, speedups, subjects
from jetray.protocol.framing import (
    ClientCodec,
    MessageBatch,
    ProtocolError,
    Publish,
    Subscribe,
    Unsubscribe,
)

MAX_LINE, MAX_PAYLOAD = 24, 30

interpreted = SimpleNamespace(
    **runpy.run_path(str(Path(framing.__file__).with_name("speedups.py")))
)
walkers = pytest.mark.parametrize("walker", [speedups, interpreted], ids=["installed", "source"])


def glued(*pieces, max_size):
    return st.lists(st.sampled_from(pieces), max_size=max_size).map(b"".join)


names = st.one_of(
    st.sampled_from([b"a", b"b", b"a.b", b"12", b"a.longer.subject"]),
    glued(b"a", b"1", b".", b"*", b">", b"$", b"\xff", b"\x00", max_size=5),
)
bodies = glued(b"x", b"\r\n", b"PUB a 1\r\n", b" ", b"\n", max_size=5)


@st.composite
def publishes(draw):
    header, payload = draw(st.one_of(st.none(), bodies)), draw(bodies)
    fields = [b"PUB" if header is None else b"HPUB", *draw(st.lists(names, min_size=1, max_size=2))]
    fields += [] if header is None else [b"%d" % len(header)]
    body = (header or b"") + payload
    return b" ".join([*fields, b"%d" % len(body)]) + b"\r\n" + body + b"\r\n"


@st.composite
def traffic(draw):
    """Mostly sound frames, with a few bytes then spoiled."""
    others = [b"PING\r\n", b"sub a q 1\n", b"UNSUB 1 2\r\n", b"pub\ta  0\n\r\n", b"CONNECT {}\r\n"]
    frames = st.one_of(publishes(), publishes(), publishes(), st.sampled_from(others))
    data = bytearray(b"".join(draw(st.lists(frames, min_size=1, max_size=6))))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        spoiler = draw(glued(b" ", b"\t", b"\r", b"\n", b"0", b"9", b"-", b"H", max_size=2))
        data[at : at + draw(st.integers(0, 2))] = spoiler
    return bytes(data)


def parse(reads, fast_path=None, with_headers=True):
    """Every operation, with batches taken apart, and last the error if there is one."""
    parser, found = ClientCodec(MAX_LINE, MAX_PAYLOAD), []
    parser.logged_in, parser.with_headers = True, with_headers
    with patch.object(framing, "_parse_publishes", fast_path or framing._parse_publishes):
        try:
            for read in reads:
                parser.feed(read)
                for operation in iter(parser.next, None):
                    if isinstance(operation, MessageBatch):
                        found += map(Publish, *columns(operation))
                    else:
                        found.append(operation)
        except ProtocolError as error:
            found.append(str(error))
    return found


def columns(batch):
    return batch.subjects, batch.replies, batch.headers, batch.payloads


def no_fast_path(data, at, *_):
    return at


def test_operations_are_read_in_any_case_and_spacing():
    data = b"sub\ta.*  q 1\nUnSub 1 5\r\nHPUB a r 2 3\r\nhhx\r\npub  b 0\r\n\r\n"
    assert parse([data]) == [
        Subscribe(b"a.*", b"q", b"1"),
        Unsubscribe(b"1", 5),
        Publish(b"a", b"r", b"hh", b"x"),
        Publish(b"b", b"", b"", b""),
    ]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"PUB a 31\r\n", "Maximum Payload Violation"),
        (b"PUB " + b"a" * 25, "maximum control line exceeded"),
        (b"PUB" + b" " * 25, "maximum control line exceeded"),
        (b"PUB a 1\r\nxx", "Unknown Protocol Operation"),
        (b"PUX", "Unknown Protocol Operation"),
    ],
)
def test_a_bad_frame_is_refused_without_waiting_for_its_end(data, error):
    assert parse([data]) == [error]


@pytest.mark.parametrize(
    "fast_path",
    [speedups.walk_publishes, interpreted.walk_publishes, framing.match_publishes],
    ids=["installed", "source", "regex"],
)
@settings(max_examples=300)
@given(data=traffic(), cuts=st.lists(st.integers(0, 150)), with_headers=st.booleans())
def test_fast_paths_and_cuts_between_reads_change_nothing(fast_path, data, cuts, with_headers):
    expected = parse([data], no_fast_path, with_headers)
    reads = [data[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(data) + 150])]
    assert parse([data], fast_path, with_headers) == expected
    assert parse(reads, fast_path, with_headers) == expected


@walkers
@settings(max_examples=300)
@given(data=st.lists(publishes(), max_size=4).map(b"".join))
def test_both_fast_paths_take_the_same_publishes_and_none_that_needs_a_check(walker, data):
    walked, matched = ([], [], [], []), ([], [], [], [])
    end = walker.walk_publishes(data, 0, MAX_LINE, MAX_PAYLOAD, True, tuple(walked))
    assert end == framing.match_publishes(data, 0, MAX_LINE, MAX_PAYLOAD, True, tuple(matched))
    assert walked == matched
    assert all(map(subjects.is_valid_literal, walked[0]))
    assert not any(reply.startswith(b"$") for reply in walked[1])


def test_ordinary_publishes_come_as_one_batch():
    parser = ClientCodec(MAX_LINE, MAX_PAYLOAD)
    parser.logged_in = parser.with_headers = True
    parser.feed(b"PUB a 1\r\nx\r\nHPUB $JS.b 7 1 2\r\nhy\r\nPUB a r 0\r\n\r\n")
    expected = [b"a", b"$JS.b", b"a"], [b"", b"7", b"r"], [b"", b"h", b""], [b"x", b"y", b""]
    assert parser.next() == MessageBatch(*expected)


@walkers
@given(st.lists(st.tuples(names, names, bodies, st.binary(max_size=1200)), max_size=5), st.data())
def test_messages_are_written_as_they_would_be_joined(walker, rows, data):
    batch = [[row[column] for row in rows] for column in range(4)]
    ends = st.lists(st.integers(0, len(rows)), min_size=2, max_size=2).map(sorted)
    spans = data.draw(st.lists(st.builds(lambda pair, sid: (*pair, sid), ends, names), max_size=3))
    assert walker.write_messages(*batch, spans) == framing.join_messages(*batch, spans)


@walkers
@settings(max_examples=300)
@given(
    st.lists(glued(b"a", b"a.", b".", b"b", max_size=4), max_size=3),
    st.sampled_from([b"", b"a.", b"a", b"a.a."]),
    st.integers(0, 3),
)
def test_runs_of_subjects_end_where_a_scan_says(walker, column, prefix, tokens):
    for start in range(len(column) + 1):
        arguments = column, start, len(column), prefix, tokens
        assert walker.walk_run(*arguments) == subjects.scan_run(*arguments)


@walkers
@given(st.lists(st.tuples(bodies, bodies), max_size=4))
def test_sizes_are_what_a_sum_says(walker, rows):
    one, other = [row[0] for row in rows], [row[1] for row in rows]
    for stop in range(len(rows) + 1):
        for start in range(stop + 1):
            expected = framing.sum_sizes(one, other, start, stop)
            assert walker.walk_sizes(one, other, start, stop) == expected


@walkers
def test_a_range_outside_the_columns_is_refused(walker):
    with pytest.raises(IndexError):
        walker.walk_sizes([b"a"], [], 0, 1)
    with pytest.raises(IndexError):
        walker.write_messages([b"a"], [b""], [b""], [], [(0, 1, b"1")])
    with pytest.raises(IndexError):
        walker.walk_run([b"a"], 0, 2, b"a", 0)
