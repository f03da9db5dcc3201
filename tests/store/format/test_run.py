import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.store.errors import UnknownFormat
from jetray.store.format.run import MessageRun, count_messages, decode_head, decode_run, encode_run

rows = st.lists(st.tuples(st.sampled_from([b"a", b"b.c"]), st.binary(max_size=3), st.binary()))


@given(rows, st.binary(), st.booleans())
def test_a_run_and_its_head_decode_to_what_was_encoded(rows, note, explicit):
    subjects, headers, payloads = ([row[column] for row in rows] for column in range(3))
    run = MessageRun(7, 1000, subjects, headers, payloads, note)
    if explicit:
        run.seqs = [7 + 2 * place for place in range(len(rows))]
        run.times = [1000] * len(rows)
    data = encode_run(run)
    head = decode_head(data)
    assert decode_run(data) == run
    assert count_messages(data) == len(rows)
    assert (head.first_seq, head.time_ns, head.subjects, head.metadata) == (7, 1000, subjects, note)
    assert head.sizes == [len(header) + len(payload) for _, header, payload in rows]
    assert list(head.has_headers) == [bool(header) for header in headers]
    assert list(head.seqs) == (run.seqs or list(range(7, 7 + len(rows))))
    assert list(head.times) == (run.times or list(range(1000, 1000 + len(rows))))


def test_the_head_does_not_need_the_payloads():
    data = encode_run(MessageRun(1, 0, [b"a"], [b""], [bytes(5000)]))
    assert decode_head(data[:-5000]).sizes == [5000]


def test_columns_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="a run of 2 subjects has a column of 1"):
        encode_run(MessageRun(1, 0, [b"a", b"b"], [b"", b""], [b"x"]))


def test_a_run_of_another_format_is_refused_by_name():
    with pytest.raises(UnknownFormat, match="format 9"):
        decode_head(b"\x09" + encode_run(MessageRun(1, 0, [], [], []))[1:])
