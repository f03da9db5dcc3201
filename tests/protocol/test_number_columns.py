import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.consumer.acks.ack_format import parse_subject
from jetray.protocol import number_columns, speedups
from tests.protocol.test_framing import interpreted

TEXT = st.binary(max_size=5) | st.sampled_from([b"%d", b"%", b"$JS.ACK.S.C."])
EDGES = st.sampled_from([0, 9, 10, 2**63 - 1])
NUMBERS = st.integers(0, 2**63 - 1) | EDGES
ODD = st.sampled_from(["", "x", "-1", "1_0", " 1", "9" * 19, "1" * 20, "0" * 20, "1.1"])
GOOD_ACK = st.lists(NUMBERS.map(str), min_size=5, max_size=5)
ANY_ACK = st.lists(NUMBERS.map(str) | ODD, max_size=7)


def obvious(prefix, columns, suffix):
    lines = (".".join(map(str, row)).encode() for row in zip(*columns, strict=False))
    return [prefix + line + suffix for line in lines]


@pytest.mark.parametrize(
    "write", [speedups.write_rows, interpreted.write_rows, number_columns.format_rows]
)
@given(TEXT, st.lists(st.lists(NUMBERS, max_size=4), min_size=1, max_size=5), TEXT)
def test_rows_are_written_as_one_would_by_hand(write, prefix, columns, suffix):
    assert write(prefix, columns, suffix) == obvious(prefix, columns, suffix)


@pytest.mark.parametrize("number", [-1, -(2**63), 2**63, 10**30])
def test_a_number_of_any_size_is_written(number):
    assert number_columns.rows(b"a.", [[1, number]], b"}") == [b"a.1}", b"a.%d}" % number]


@pytest.mark.parametrize(
    "read",
    [speedups.walk_ack_numbers, interpreted.walk_ack_numbers, number_columns.split_ack_numbers],
)
@given(st.lists(GOOD_ACK | GOOD_ACK | ANY_ACK, max_size=4))
def test_ack_subjects_are_read_together_as_they_are_singly(read, tails):
    subjects = [".".join(["$JS.ACK.S.C", *tail]).encode() for tail in tails]
    each = list(map(parse_subject, subjects))
    expected = ([d.seq for d in each], [d.consumer_seq for d in each]) if all(each) else None
    assert read(subjects) == expected
