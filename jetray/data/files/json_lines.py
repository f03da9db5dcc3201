"""Writes and reads JSON Lines. An export's lines are those that `jetray backup cat` prints."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO

import pyarrow as pa
from msgspec import DecodeError, Raw, Struct, ValidationError, json

from jetray.data.files.file_rows import (
    BadFile,
    Fields,
    FileRows,
    ReadOptions,
    Row,
    in_batches,
    text_lines,
)
from jetray.data.files.layout import Layout, find_layout
from jetray.data.files.text_parts import (
    HeaderValues,
    as_text,
    each_message,
    from_base64,
    header_fields,
    header_values,
)
from jetray.protocol.api.api_json import format_time

# What JSON leaves unescaped, and a terminal would obey or a reader take for the end of a line.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")

_decode_object = json.Decoder(dict[str, Raw]).decode
_decode_string = json.Decoder(str).decode
_encode_lines = json.Encoder().encode_lines


class _Line(Struct, omit_defaults=True, gc=False):
    seq: int
    time: str
    subject: str | None = None
    subject_base64: bytes | None = None
    headers: HeaderValues | None = None
    headers_base64: bytes | None = None
    payload: str | None = None
    payload_base64: bytes | None = None


@contextmanager
def writer(file: BinaryIO) -> Iterator[Callable[[pa.RecordBatch], None]]:
    def write(messages: pa.RecordBatch) -> None:
        lines = _encode_lines([_line(*message) for message in each_message(messages)])
        if not lines.isascii() or b"\x7f" in lines:
            lines = _UNSAFE.sub(lambda found: rf"\u{ord(found[0]):04x}", lines.decode()).encode()
        file.write(lines)

    yield write


def _line(seq: int, time_ns: int, subject: bytes, block: bytes, payload: bytes) -> _Line:
    line = _Line(seq, format_time(time_ns), as_text(subject), payload=as_text(payload))
    if line.subject is None:
        line.subject_base64 = subject
    if block:
        line.headers = header_values(block)
        line.headers_base64 = None if line.headers else block
    if line.payload is None:
        line.payload_base64 = payload
    return line


def read(file: BinaryIO, options: ReadOptions) -> Iterator[FileRows]:
    return in_batches(file, _rows(file, options))


def _rows(file: BinaryIO, options: ReadOptions) -> Iterator[Row]:
    @lru_cache(256)
    def layout_of(*names: str) -> Layout:
        return find_layout(names, options, number)

    first_is_json = None
    for number, text in enumerate(text_lines(file, options.encoding), 1):
        if not (line := text.strip().encode()):
            continue
        try:
            members = _decode_object(line)
            layout, values = layout_of(*members), list(members.values())
            is_json = layout.data is None
            if first_is_json is None:
                first_is_json = is_json
            elif is_json != first_is_json:
                raise ValueError(
                    "some lines are messages, with a payload, and others are not:"
                    " pass --as-json to store each whole line"
                )
            subject = layout.subject_of(
                [_value(layout, values, column) for column in layout.subject_columns]
            )
            headers: Fields | bytes = ()
            if (column := layout.headers) is not None:
                if column in layout.base64_columns:
                    headers = _value(layout, values, column)
                else:
                    headers = header_fields(memoryview(values[column]))
            payload = line if layout.data is None else _value(layout, values, layout.data)
        except ValidationError:
            raise BadFile(number, "it is not a JSON object, as each line must be") from None
        except (DecodeError, RecursionError) as error:
            raise BadFile(number, f"it is not one whole JSON object: {error}") from None
        except ValueError as error:
            raise BadFile(number, str(error)) from None
        yield number, subject, headers, payload, is_json


def _value(layout: Layout, values: list[Raw], column: int) -> bytes:
    """Return a string's text, or any other value's JSON as it was written."""
    written = bytes(values[column])
    if written.startswith(b'"'):
        text = _decode_string(written).encode()
        return from_base64(text, layout.names[column]) if column in layout.base64_columns else text
    if written == b"null":
        raise ValueError(f"its {layout.names[column]} is null")
    is_nested = written.startswith((b"{", b"["))
    if column in layout.base64_columns or (is_nested and column != layout.data):
        raise ValueError(f"its {layout.names[column]} is not a string")
    return written
