"""Users' own files, as people and their programs save them."""

import json
import math
import os
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jetray.data import limits
from jetray.data.files import file_rows, parquet
from jetray.data.files.file_rows import BadFile, ReadOptions
from jetray.data.files.input_file import InputFile
from jetray.data.stream_info import Config
from tests.data.files.rig import block

FLOATS = pa.map_(pa.string(), pa.float32())
ORDERS = "id,item,price\n007,thé,1.50\n8,'=jam,1E5\n"
STORED = [
    (b"o.007", b"", '{"id":"007","item":"thé","price":"1.50"}'.encode()),
    (b"o.8", b"", b"""{"id":"8","item":"'=jam","price":"1E5"}"""),
]


def batches(name, contents, **options):
    path = Path(name)
    if isinstance(contents, dict):
        pq.write_table(pa.table(contents), path)
    else:
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    with path.open("rb") as file:
        config = Config("S", "limits", (">",))
        return [*InputFile(file, path, ReadOptions(**options), config, 8 << 20).batches()]


def read(name, contents, **options):
    found = batches(name, contents, **options)
    return [tuple(row.values()) for batch in found for row in batch.messages.to_pylist()]


@pytest.mark.parametrize(
    "contents, options",
    [
        (ORDERS, {}),
        (ORDERS.rstrip(), {}),
        ("\ufeff" + ORDERS.replace("\n", "\r\n"), {}),
        (ORDERS.replace("\n", "\r"), {}),
        (ORDERS.replace(",", ";"), {}),
        (ORDERS.replace(",", ", "), {}),
        (ORDERS.replace(",", "\t"), {}),
        (ORDERS.replace(",", ":"), {"delimiter": ":"}),
        ("sep=;\n" + ORDERS.replace(",", ";"), {}),
        ("\n,,\n" + ORDERS.replace("\n", "\n\n,,\n"), {}),
        (ORDERS.replace("\n", ",,\n"), {}),
        (ORDERS.replace("id,item,price", 'id, item ,"price"'), {}),
        (ORDERS.encode("utf-16"), {"encoding": "utf-16"}),
        (ORDERS.encode("cp1252"), {"encoding": "cp1252"}),
    ],
)
def test_a_csvs_values_stay_as_they_were_written(contents, options):
    assert read("o.csv", contents, subject="o.{ID}", **options) == STORED


@pytest.mark.parametrize(
    "name, contents, place, cause",
    [
        ("o.csv", "", 0, "it is empty"),
        ("o.csv", ORDERS.encode("utf-16"), 1, "not UTF-8 text"),
        ("o.csv", ORDERS.encode("cp1252"), 2, "--encoding cp1252"),
        ("o.csv", b"id\n" + b"1\n" * 9000 + b"\xff\n", 9002, "not UTF-8 text"),
        ("o.csv", "id,a\n1,2\n".encode("utf-16-le"), 1, "--encoding utf-16-le"),
        ("o.csv", "2026-01-01,1.5\n2026-01-02,2\n", 1, "it looks like data"),
        ("o.csv", "id,id\n1,2\n", 1, "2 columns are named 'id'"),
        ("o.csv", "id,,b\n1,2,3\n", 1, "column 2 has no name"),
        ("o.csv", "key,b\n1,2\n", 1, "--subject needs 'id', and it has only 'key', 'b'"),
        ("o.csv", "id;a,b\n1;2,3\n", 1, "--delimiter"),
        ("o.csv", 'id,a\n1,"x\ny"\n2\n', 4, "it has 1 cell, and line 1 names 2 columns"),
        ("o.csv", "Report,,\n,,\n" + ORDERS, 3, "with no title above them"),
        ("o.csv", "id,a\n1,2,\n", 2, "it has 3 cells"),
        ("o.csv", 'id,a\n1,"x\n2,y\n', 2, "a quote is not closed"),
        ("o.csv", "id,a\n,2\n", 2, "its id is empty"),
        ("o.csv", ORDERS + "\ufeff" + ORDERS, 4, "it repeats the column names"),
        ("o.jsonl", '{"id": 1}\n\n{"id": 2', 3, "not one whole JSON object"),
        ("o.jsonl", '[{"id": 1}]', 1, "not a JSON object"),
        ("o.jsonl", '{"id": 1}\n{"a": 1}', 2, "--subject needs 'id'"),
        ("o.jsonl", '{"id": null}', 1, "its id is null"),
        ("o.jsonl", '{"id": [1]}', 1, "its id is not a string"),
        ("o.jsonl", '{"id": 1, "a": ' + "[" * 100_000, 1, "not one whole JSON object"),
        ("o.parquet", ORDERS, 0, "cannot be read as Parquet"),
        ("o.parquet", {"id": [1, None]}, 2, "its id is null"),
        ("o.parquet", {"id": [1, 2, 3], "a": [1.5, None, math.nan]}, 3, "its a has NaN"),
        ("o.parquet", {"id": [1, 2], "a": [None, {"b": [math.inf]}]}, 2, "or infinity"),
        ("o.parquet", {"id": [1, 2], "a": pa.array([{}, {"b": math.nan}], FLOATS)}, 2, "NaN"),
        ("o.parquet", {"id": [1, 2], "a": pa.array([1000, 1], pa.time64("ns"))}, 2, "be cut"),
        ("o.parquet", {"id": [1], "a": pa.array([2**31 - 1], pa.date32())}, 0, "years 1 to 9999"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_of_rows_is_refused_with_its_place(name, contents, place, cause):
    with pytest.raises(BadFile, match=cause) as refusal:
        read(name, contents, subject="o.{id}")
    assert refusal.value.place == place


@pytest.mark.parametrize(
    "name, contents, cause",
    [
        ("m.csv", ORDERS, "it has no subject"),
        ("m.csv", "subject,data,note\na,1,x\n", "'note', which a message has no place for"),
        ("m.csv", "time,subject,data\nnoon,a,1\n", "'time', which a message has no place for"),
        ("m.csv", "sequence,time,subject,data\nACGT,2,a,1\n", "'sequence', 'time', which a"),
        ("m.csv", "sequence,time,subject,headers,data\n1,,a,,'007\n", "put the column base64 back"),
        ("m.csv", "subject,data,base64\na,!,data\n", "its data is not base64"),
        ("m.csv", "subject,data,base64\na,1,yes\n", "names 'yes', which is no column"),
        ("m.csv", "subject,headers,data\na,A: 1,1\n", "its headers are not like"),
        ("m.jsonl", '{"subject": "a", "payload": ""}\n{"subject": "a"}', "others are not"),
        ("m.jsonl", '{"subject": "a", "payload": "", "payload_base64": ""}', "no place for"),
        ("m.jsonl", '{"subject": "a", "payload": "", "headers_base64": "eA=="}', "NATS/1.0"),
        ("m.jsonl", '{"subject": "a", "payload": "\\ud800"}', "JSON"),
        ("m.parquet", {"subject": ["a"], "data": [{"a": 1}]}, "pass --as-json"),
    ],
)
def test_a_bad_file_of_messages_is_refused(name, contents, cause):
    with pytest.raises(BadFile, match=cause):
        read(name, contents)


def test_a_file_of_messages_may_be_written_by_hand():
    stored = [(b"a", block("A: 1"), b"'007"), (b"b", b"", b"")]
    lines = """{"Subject": "a", "headers": {"A": "1"}, "data": "'007"}
        {"payload": "", "subject": "b", "headers": null}"""
    assert read("m.jsonl", lines) == stored
    assert read("m.csv", """Data,SUBJECT,headers\n'007,a,"{""A"": ""1""}"\n,b,\n""") == stored
    table = {"subject": ["a", "b"], "headers": [{"A": "1"}, None], "data": ["'007", ""]}
    assert read("m.parquet", table | {"__index_level_0__": [3, 9]}) == stored


def test_no_column_is_lost_for_being_beside_one_named_data():
    def payloads(contents, **options):
        return [each[2] for each in read("m.csv", contents, subject="a", **options)]

    assert payloads("time,data\n1,2\n") == [b'{"time":"1","data":"2"}']
    assert payloads("subject,data\n1,2\n", as_json=True) == [b'{"subject":"1","data":"2"}']
    assert payloads('data\n1\n""\n\n') == [b"1", b""]
    with pytest.raises(BadFile, match="would leave out its column subject"):
        payloads("subject,data\nHello,2\n")
    assert payloads("sequence,time,subject,headers,data\n1,,b,,2\n") == [b"2"]  # an export
    [row] = read("m.parquet", {"data": [1], "__index_level_0__": ["Oslo"]}, subject="a")
    assert b"Oslo" in row[2]


def test_a_json_line_is_stored_as_it_was_written():
    line = '{"id": 1.50, "who": "a.b@c d", "big": 123456789012345678901234567890}'
    stored = read("o.jsonl", f"\ufeff{line}\r\n\r\n", subject="o%.{id}.{who}")
    assert stored == [(b"o%.1%2E50.a%2Eb%40c%20d", b"", line.encode())]


def test_a_parquet_row_keeps_its_types():
    at = datetime(2026, 1, 2, tzinfo=UTC)
    table = {"id": [7], "price": [Decimal("1.50")], "at": [at], "tags": [["a"]], "note": [None]}
    [(subject, _, payload)] = read("o.parquet", table, subject="o.{id}")
    assert subject == b"o.7"
    assert json.loads(payload) == {
        "id": 7,
        "price": "1.50",
        "at": "2026-01-02T00:00:00Z",
        "tags": ["a"],
        "note": None,
    }


def test_a_line_has_a_limit(monkeypatch):
    monkeypatch.setattr(file_rows, "LINE_CHARACTERS", 100)
    with pytest.raises(BadFile, match="longer than 100 characters"):
        read("o.jsonl", '{"id": "%s"}' % ("x" * 100), subject="o")


@pytest.mark.parametrize("name", ["m.csv", "m.parquet"])
def test_large_rows_come_in_small_batches(name):
    large = "x" * (1 << 20)  # which Parquet stores once, in a dictionary
    contents = "data\n" + f"{large}\n" * 12 if name == "m.csv" else {"data": [large] * 12}
    sizes = [len(each.messages) for each in batches(name, contents, subject="a")]
    assert sum(sizes) == 12 and max(sizes) <= limits.ROUND_BYTES >> 20


def test_a_large_row_group_is_not_read_at_once():
    pq.write_table(pa.table({"data": [os.urandom(1000) for _ in range(30_000)]}), "m.parquet")
    assert pq.read_metadata("m.parquet").num_row_groups == 1
    with open("m.parquet", "rb") as file:
        next(parquet.read(file, ReadOptions(subject="a")))
        assert file.tell() < 10 << 20
