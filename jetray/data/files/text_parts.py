"""How JSON Lines and CSV write the parts of a message as text, and read them back.

Headers are a JSON object that has a list of values for each name. Where that would change them,
as when a name returns after another, the whole block is written in base64.
"""

import binascii
import re
from collections.abc import Iterator

import pyarrow as pa
from msgspec import DecodeError, Raw, json

from jetray.data.columns import Column
from jetray.data.files.file_rows import Fields

HeaderValues = dict[str, list[str]]

_FIELD = re.compile(r"(?! )([^\x00-\x1f\x7f:]+)(?<! ): ?+([^\r\n]*)\r\n")
_BLOCK = re.compile(rf"NATS/1\.0\r\n(?:{_FIELD.pattern})+\r\n")

_decode_headers = json.Decoder(dict[str, list[str] | str] | None).decode


def each_message(messages: pa.RecordBatch) -> Iterator[tuple[int, int, bytes, bytes, bytes]]:
    """Yield the sequence, time in nanoseconds, subject, header block and payload of `MESSAGES`."""
    columns: list[Column] = messages.columns
    columns[1] = columns[1].cast(pa.int64())
    return zip(*(column.to_pylist() for column in columns), strict=True)


def as_text(value: bytes) -> str | None:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None


def header_values(block: bytes) -> HeaderValues | None:
    """Return a block's values by name, or None if the block cannot be built from them again."""
    text = as_text(block)
    if text is None or not _BLOCK.fullmatch(text):
        return None
    values: HeaderValues = {}
    previous = ""
    for name, value in _FIELD.findall(text, text.index("\n")):
        if name != previous and name in values:
            return None
        values.setdefault(previous := name, []).append(value)
    return values


def header_fields(document: bytes | Raw) -> Fields:
    """Parse headers from JSON. A single value needs no list. Raises `ValueError`."""
    try:
        headers = (_decode_headers(document) if document else None) or {}
    except DecodeError as error:
        raise ValueError(f'its headers are not like {{"Name": ["value"]}}: {error}') from None
    return [
        (name, value)
        for name, values in headers.items()
        for value in ([values] if isinstance(values, str) else values)
    ]


def to_base64(value: bytes) -> str:
    return binascii.b2a_base64(value, newline=False).decode()


def from_base64(name: str, text: bytes) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except binascii.Error as error:
        raise ValueError(f"its {name} is not base64: {error}") from None
