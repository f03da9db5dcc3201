"""The Arrow schemas of messages, and how stored messages become rows.

A batch of *messages* has subjects and header blocks as the bytes that a stream holds. A batch of
*rows* has them as text. A message that text cannot express is refused, never altered.
"""

import pyarrow as pa

from jetray.data.columns import BINARY, Column, compute, first_false
from jetray.data.errors import StreamError

TIME: pa.DataType = pa.timestamp("ns", "UTC")
HEADER = pa.struct([("name", pa.string()), ("value", pa.string())])

# Headers are a list, since a name may repeat, which most readers of Parquet refuse in a map.
SCHEMA = pa.schema(
    {
        "sequence": pa.int64(),
        "time": TIME,
        "subject": pa.string(),
        "headers": pa.list_(HEADER),
        "data": pa.binary(),
    }
)
# `header` is the whole block, or empty.
MESSAGES = pa.schema(
    {
        "sequence": pa.int64(),
        "time": TIME,
        "subject": BINARY,
        "header": BINARY,
        "data": BINARY,
    }
)

_BLOCK = r"^(?:NATS/1\.0\r\n(?:[^:\r\n]+:[^\r\n]*\r\n)*\r\n)?$"


def to_rows(messages: pa.RecordBatch) -> pa.RecordBatch:
    """Turn `MESSAGES` into `SCHEMA`, or raise `StreamError` with the sequence at fault."""
    subjects = _as_text(messages, "subject")
    blocks = _as_text(messages, "header")
    if (at := first_false(compute.match_substring_regex(messages["header"], _BLOCK))) is not None:
        raise _refusal(messages, at, "its headers are not lines of 'Name: value'")
    columns = [messages["sequence"], messages["time"], subjects, _parse_headers(blocks)]
    return pa.record_batch([*columns, messages["data"].cast(pa.binary())], schema=SCHEMA)


def _parse_headers(blocks: Column) -> Column:
    lines = compute.split_pattern(blocks, "\r\n")
    is_field = compute.match_substring(lines.values, ":")
    fields = compute.split_pattern(lines.values.filter(is_field), ":", max_splits=1)
    values = compute.list_element(fields, 1)
    values = compute.if_else(
        compute.starts_with(values, " "), compute.utf8_slice_codeunits(values, 1), values
    )
    headers = pa.StructArray.from_arrays(
        [compute.list_element(fields, 0), values], fields=list(HEADER)
    )
    fields_before = pa.concat_arrays(
        [pa.array([0], pa.int32()), compute.cumulative_sum(is_field.cast(pa.int32()))]
    )
    offsets: Column = fields_before.take(lines.offsets)
    return pa.ListArray.from_arrays(offsets, headers)


def _as_text(messages: pa.RecordBatch, name: str) -> Column:
    try:
        return messages[name].cast(pa.string())
    except pa.ArrowInvalid:
        values: Column = messages[name].to_pylist()
        at = [each.decode(errors="ignore").encode() == each for each in values].index(False)
        raise _refusal(messages, at, f"its {name} is not UTF-8") from None


def _refusal(messages: pa.RecordBatch, at: int, reason: str) -> StreamError:
    return StreamError(
        f"message {messages['sequence'][at]} cannot be a row: {reason}."
        " Read the sequences before it and after it, or filter it out"
    )
