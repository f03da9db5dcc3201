"""Turns rows into messages to publish, and refuses any that the protocol would misread.

The result has the binary columns `subject`, `header` and `data`, as `rows.MESSAGES` does.
"""

from datetime import datetime
from typing import Any

import pyarrow as pa
from msgspec import json

from jetray.data.columns import BINARY, Column, compute, first_false, first_true, join
from jetray.data.errors import StreamError
from jetray.data.limits import SUBJECT_BYTES
from jetray.data.rows import HEADER
from jetray.protocol.headers import VERSION

_TOKEN = r"(?:[^\x00- .*>\x7f]|[^\x00- .\x7f]{2,})"
_SUBJECT = rf"^{_TOKEN}(?:\.{_TOKEN})*$"
_HEADER_NAME = r"^[^\x00- :\x7f](?:[^\x00-\x1f:\x7f]*[^\x00- :\x7f])?$"
_HEADERS = pa.large_list(pa.struct([(each.name, BINARY) for each in HEADER]))
_NOTHING = pa.scalar(b"", BINARY)


def to_messages(rows: pa.RecordBatch, subject: str | None = None) -> pa.RecordBatch:
    """Make a message of each row, on `subject` or else on the row's own.

    Rows with a `data` column give their `headers` too. Any other row becomes a JSON object of its
    columns, less the `subject` column if that is used. Raises `StreamError` for a bad row.
    """
    if subject is not None:
        subjects = pa.repeat(pa.scalar(subject.encode(), BINARY), len(rows))
    elif "subject" in rows.column_names:
        subjects, rows = as_bytes(rows, "subject"), rows.drop_columns("subject")
    else:
        raise StreamError("the rows have no column named subject: add one, or pass subject=")
    check_subjects(subjects)
    has_data = "data" in rows.column_names
    blocks = pa.repeat(_NOTHING, len(rows))
    if has_data and "headers" in rows.column_names:
        blocks = rename_nats_headers(header_blocks(rows["headers"]))
    return pa.record_batch(
        {
            "subject": subjects,
            "header": blocks,
            "data": as_bytes(rows, "data") if has_data else as_json(rows),
        }
    )


def check_subjects(subjects: Column) -> None:
    """Raise `StreamError` unless a message can be published to each of the binary subjects."""
    distinct = subjects.unique()
    if (at := first_false(compute.match_substring_regex(distinct, _SUBJECT))) is not None:
        raise StreamError(
            f"{shown(distinct[at])} is not a subject to publish to: it needs tokens between its"
            " dots, none of which is a wildcard or has a space or a control character"
        )
    too_long = compute.greater(compute.binary_length(distinct), SUBJECT_BYTES)
    if (at := first_true(too_long)) is not None:
        raise StreamError(f"the subject {shown(distinct[at])} has over {SUBJECT_BYTES} bytes")


def shown(value: Any) -> str:
    """Quote the start of a binary scalar for an error message."""
    text = (value.as_py() or b"").decode(errors="backslashreplace")
    return repr(text if len(text) <= 100 else text[:100] + "...")


def as_bytes(rows: pa.RecordBatch, name: str) -> Column:
    """Return a column of text or bytes as `BINARY`."""
    column: Column = rows[name]
    if column.null_count:
        raise StreamError(f"a row's {name} is null")
    try:
        return column.cast(BINARY)
    except pa.ArrowNotImplementedError:
        raise StreamError(f"the column {name} holds {column.type}, not text or bytes") from None


def as_json(rows: pa.RecordBatch) -> Column:
    """Return each row as a JSON object."""
    try:
        return pa.array(map(json.Encoder(enc_hook=_plain).encode, rows.to_pylist()), BINARY)
    except (TypeError, ValueError) as error:
        raise StreamError(f"a row cannot be written as JSON: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, datetime):  # pandas's subclass, which has nanoseconds
        return value.isoformat().replace("+00:00", "Z")
    if hasattr(value, "tolist"):  # one of NumPy's arrays or numbers
        return value.tolist()
    raise TypeError(f"it has a value of type {type(value).__name__}")


def rename_nats_headers(blocks: Column, keep_id: bool = False) -> Column:
    """Give each `Nats-*` header the prefix `Jetray-Was-`, so that no stream acts on it.

    With `keep_id`, `Nats-Msg-Id` stays as it is.
    """
    if keep_id:  # no header line has a CR inside, so one can set the name aside meanwhile
        blocks = compute.replace_substring(blocks, "\nNats-Msg-Id:", "\n\rNats-Msg-Id:")
    blocks = compute.replace_substring(blocks, "\nNats-", "\nJetray-Was-Nats-")
    if keep_id:
        blocks = compute.replace_substring(blocks, "\n\rNats-Msg-Id:", "\nNats-Msg-Id:")
    return blocks


def header_blocks(column: Column) -> Column:
    """Build each row's header block. A row without headers gets an empty one."""
    headers = _as_lists(column)
    names, values = headers.flatten().flatten()
    if (at := first_false(compute.match_substring_regex(names, _HEADER_NAME))) is not None:
        raise StreamError(
            f"{shown(names[at])} is not a header's name, which has no colon or control character,"
            " and no space at either end"
        )
    if (at := first_false(compute.match_substring_regex(values, r"^[^\r\n]*$"))) is not None:
        raise StreamError(f"the value of header {shown(names[at])} is null or has a line break")
    offsets = compute.subtract(headers.offsets, headers.offsets[0])
    lines = pa.LargeListArray.from_arrays(offsets, join(names, b": ", values, b"\r\n"))
    blocks = join(VERSION + b"\r\n", compute.binary_join(lines, _NOTHING), b"\r\n")
    return compute.if_else(compute.greater(lines.value_lengths(), 0), blocks, _NOTHING)


def _as_lists(column: Column) -> Column:
    """Return headers as lists of names and values, with no null list."""
    kind = column.type
    try:
        if pa.types.is_map(kind):
            entries = pa.StructArray.from_arrays(column.values.flatten(), HEADER.names)
            column = pa.ListArray.from_arrays(column.offsets, entries)
        elif not pa.types.is_struct(getattr(kind, "value_type", pa.null())):
            column = pa.array(map(_pairs, column.to_pylist()), _HEADERS, size=len(column))
        headers = column.cast(_HEADERS)
    except (TypeError, ValueError, pa.ArrowNotImplementedError):
        raise StreamError(
            f"the column headers holds {kind}, not dicts of texts or lists of names and values"
        ) from None
    return headers.fill_null(pa.scalar([], _HEADERS)) if headers.null_count else headers


def _pairs(headers: Any) -> list[Any]:
    """Return one row's headers, in any form that a user or Ray Data's conversions give them."""
    if isinstance(headers, dict):  # Ray Data gives each row every name that any row has
        return [pair for pair in headers.items() if pair[1] is not None]
    pairs = () if headers is None else headers
    return [each if isinstance(each, dict | str) else tuple(each) for each in pairs]
