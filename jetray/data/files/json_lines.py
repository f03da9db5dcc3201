"""Writes and reads JSON Lines. An export's lines are those that `jetray backup cat` prints."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, TypeVar

import pyarrow as pa
from msgspec import DecodeError, Raw, Struct, ValidationError, json

from jetray.data import limits
from jetray.data.files.file_rows import (
    BadFile,
    Fields,
    FileRows,
    ReadOptions,
    convert,
    text_lines,
    text_rows,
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

T = TypeVar("T")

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
    is_json = None
    for places, lines in _batches(text_lines(file, options.encoding)):
        objects = convert(_parse, lines, places)
        by_names: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for offset, names in enumerate(map(tuple, objects)):
            by_names[names].append(offset)
        subjects, payloads = [b""] * len(lines), lines
        headers: list[Fields | bytes] = [()] * len(lines)
        for names, offsets in by_names.items():
            alike = _Objects([objects[at] for at in offsets], [places[at] for at in offsets])
            layout = find_layout(names, options, alike.places[0])
            is_json = layout.data is None if is_json is None else is_json
            if is_json != (layout.data is None):
                raise BadFile(
                    alike.places[0],
                    "some lines are messages, with a payload, and others are not:"
                    " pass --as-json to store each whole line",
                )
            values = [alike.values(layout, column) for column in layout.subject_columns]
            _scatter(layout.subjects(values, alike.places), subjects, offsets)
            if layout.headers is not None:
                _scatter(alike.headers(layout, layout.headers), headers, offsets)
            if layout.data is not None:
                _scatter(alike.values(layout, layout.data), payloads, offsets)
        yield text_rows(file, places, subjects, headers, payloads, bool(is_json))


class _Objects(Struct):
    """Lines that have the same names, in the same order."""

    objects: list[dict[str, Raw]]
    places: list[int]

    def values(self, layout: Layout, column: int) -> list[bytes]:
        """Return a member of each: a string's text, or another value's JSON as it was written."""
        name = layout.names[column]
        written = [each[name] for each in self.objects]
        try:
            values = [*map(str.encode, map(_decode_string, written))]
        except DecodeError:
            values = convert(partial(_value, layout, column), written, self.places)
        if column in layout.base64_columns:
            return convert(partial(from_base64, name), values, self.places)
        return values

    def headers(self, layout: Layout, column: int) -> Sequence[Fields | bytes]:
        if column in layout.base64_columns:
            return self.values(layout, column)
        name = layout.names[column]
        return convert(header_fields, [each[name] for each in self.objects], self.places)


def _batches(texts: Iterator[str]) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield the numbers and contents of the lines that are not blank, a round at a time."""
    places, lines, size_bytes = list[int](), list[bytes](), 0
    for number, text in enumerate(texts, 1):
        if line := text.strip().encode():
            places.append(number)
            lines.append(line)
            size_bytes += len(line)
            if len(lines) >= limits.ROUND_MESSAGES or size_bytes >= limits.ROUND_BYTES:
                yield places, lines
                places, lines, size_bytes = [], [], 0
    if lines:
        yield places, lines


def _parse(line: bytes) -> dict[str, Raw]:
    try:
        return _decode_object(line)
    except ValidationError:
        raise ValueError("it is not a JSON object, as each line must be") from None
    except (DecodeError, RecursionError) as error:
        raise ValueError(f"it is not one whole JSON object: {error}") from None


def _value(layout: Layout, column: int, raw: Raw) -> bytes:
    written = bytes(raw)
    if written.startswith(b'"'):
        return _decode_string(written).encode()
    if written == b"null":
        raise ValueError(f"its {layout.names[column]} is null")
    is_nested = written.startswith((b"{", b"["))
    if column in layout.base64_columns or (is_nested and column != layout.data):
        raise ValueError(f"its {layout.names[column]} is not a string")
    return written


def _scatter(values: Sequence[T], into: list[T], offsets: list[int]) -> None:
    for offset, value in zip(offsets, values, strict=True):
        into[offset] = value
