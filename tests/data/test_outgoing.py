"""How rows become messages."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.data.columns import BINARY, matching
from jetray.data.errors import StreamError
from jetray.data.outgoing import header_blocks, to_messages
from jetray.data.rows import MESSAGES, SCHEMA, to_rows
from jetray.protocol import subjects


def encoded(subject=None, /, **columns):
    return [
        tuple(row.values()) for row in to_messages(pa.record_batch(columns), subject).to_pylist()
    ]


def test_a_given_subject_replaces_the_column_and_text_is_utf8():
    assert encoded("a", data=["é", ""]) == [(b"a", b"", "é".encode()), (b"a", b"", b"")]
    rows = pa.record_batch({"subject": pa.array(["b"]).dictionary_encode(), "data": [b"\0"]})
    assert to_messages(rows)["subject"].to_pylist() == [b"b"]
    assert to_messages(rows, "a")["subject"].to_pylist() == [b"a"]


@pytest.mark.parametrize(
    "headers",
    [
        [[{"name": "A", "value": "1"}], [], None],
        [[["A", "1"]], [], None],
        pa.array([[("B", "2")], [("A", "1")], [], None], pa.map_(pa.string(), pa.string()))[1:],
        [{"A": "1", "B": None}, {}, None],
        pa.array([[("A", "1")], [], None], pa.map_(pa.string(), pa.string())),
        pa.array([[], [{"value": "1", "name": "A"}], [], None])[1:],
    ],
)
def test_headers_may_be_a_list_or_a_dict(headers):
    blocks = [block for _, block, _ in encoded("a", headers=headers, data=[b""] * 3)]
    assert blocks == [b"NATS/1.0\r\nA: 1\r\n\r\n", b"", b""]


@pytest.mark.parametrize("headers", [[[]], [None]])
def test_headers_whose_type_was_inferred_from_nothing_are_none(headers):
    assert encoded("a", headers=headers, data=[b""]) == [(b"a", b"", b"")]


def test_a_row_without_data_is_json_of_all_but_the_subject_that_it_goes_to():
    columns = {
        "subject": ["a"],
        "headers": [[1.5, None]],
        "at": pa.array([1], pa.timestamp("ns", "UTC")),
        "more": [{"on": date(2026, 1, 2), "at": datetime(2026, 1, 2, tzinfo=UTC)}],
        "price": [Decimal("1.10")],
        "raw": [b"\xff"],
    }
    ((subject, header, data),) = [
        row.values() for row in to_messages(pa.record_batch(columns)).to_pylist()
    ]
    assert (subject, header) == (b"a", b"")
    assert json.loads(data) == {
        "headers": [1.5, None],
        "at": "1970-01-01T00:00:00.000000001Z",
        "more": {"on": "2026-01-02", "at": "2026-01-02T00:00:00Z"},
        "price": "1.10",
        "raw": "/w==",
    }
    rows = pa.record_batch({"subject": ["maths"]})
    assert to_messages(rows, "a")["data"].to_pylist() == [b'{"subject":"maths"}']
    assert to_messages(rows)["data"].to_pylist() == [b"{}"]


@pytest.mark.parametrize(
    ("columns", "text"),
    [
        *(
            ({"subject": ["ok", subject]}, "is not a subject to publish to")
            for subject in ["", "a b", "a\r\nPUB b 0", "a\n", "a..b", ".a", "a.", "a.*", ">", "a\t"]
        ),
        ({"subject": ["ok", "a" * 4001]}, "has over 4000 bytes"),
        ({"subject": ["ok", None]}, "subject is null"),
        ({"data": [b"", None]}, "data is null"),
        ({"data": [1, 2]}, "data holds int64, not text or bytes"),
        ({"headers": [["ab"], []]}, "headers holds list"),
        ({"headers": ["ab", ""]}, "headers holds string"),
        ({"headers": [{"A": 1}, {}]}, "headers holds struct"),
        ({"headers": [1, 2]}, "headers holds int64"),
        ({"headers": [{"A": "1\r\nNats-Rollup: all"}, {}]}, "header 'A' is null or has a line"),
        ({"headers": [{"A": "1\n"}, {}]}, "header 'A' is null or has a line break"),
        ({"headers": [[{"name": "A", "value": None}], []]}, "header 'A' is null"),
        *(
            ({"headers": [{name: "1"}, {}]}, "is not a header's name")
            for name in ["", "A:", " A", "A ", "A\r\nB", "A\n"]
        ),
    ],
)
def test_a_bad_row_is_refused(columns, text):
    with pytest.raises(StreamError, match=text):
        to_messages(pa.record_batch({"subject": ["a", "a"], "data": [b"", b""]} | columns))


def test_rows_need_a_subject():
    with pytest.raises(StreamError, match="no column named subject"):
        encoded(data=[b""])


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\n"), max_size=4)
FIELDS = st.fixed_dictionaries({"name": st.sampled_from(["A", "a b", "ö"]), "value": TEXT})


@given(st.lists(st.lists(FIELDS, max_size=3), min_size=1, max_size=4))
def test_headers_that_are_written_are_read_back(headers):
    blocks = header_blocks(pa.array(headers, SCHEMA.field("headers").type)).to_pylist()
    messages = [{"sequence": 1, "subject": b"a", "header": each, "data": b""} for each in blocks]
    rows = to_rows(pa.RecordBatch.from_pylist(messages, MESSAGES))
    assert rows["headers"].to_pylist() == headers


TOKENS = st.lists(st.sampled_from(["a", "é", "a+", "(", "*", ">", "\\"]), min_size=1, max_size=3)


@given(TOKENS.map(".".join), TOKENS.map(".".join))
def test_matching_a_column_agrees_with_the_protocol(filter_, subject):
    if subjects.is_valid_filter(filter_.encode()):
        (found,) = matching(pa.array([subject.encode()], BINARY), [filter_]).to_pylist()
        assert found == subjects.matches(filter_.encode(), subject.encode())
