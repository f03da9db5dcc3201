"""The two checksummed framings on disk: a record within a segment, and a sealed file.

A record's checksum is seeded with its file's id, so bytes that land in the wrong file fail it.
"""

import struct
from collections.abc import Iterator
from typing import Final

from cramjam import snappy
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest as _hash

from jetray.raft.entry import EntryKind
from jetray.store.errors import Damaged, UnknownFormat
from jetray.store.format.run import count_messages

FORMAT = 1

_RECORD_MAGIC: Final = b"\xd1\x7e" + bytes([FORMAT])
_RECORD_HEAD: Final = struct.Struct("<3sBIQQ")  # magic, kind, bytes of data, index, term
_RECORD: Final = struct.Struct("<3sBIQQQ")  # the same, and the checksum
RECORD_HEADER_BYTES: Final = _RECORD.size

COMPRESSED: Final = 128  # the kind of a record that holds a run as one Snappy block

_SEAL_MAGIC: Final = b"JRAY"
_SEAL_HEADER: Final = struct.Struct("<4sHQQ")  # magic, format, bytes of body, checksum


class Record(Struct, gc=False):
    """A record that has passed its checksum, with its start and end in the buffer."""

    kind: int
    index: int
    term: int
    data: memoryview
    offset: int
    end: int

    @property
    def has_messages(self) -> bool:
        return self.kind == EntryKind.MESSAGES and count_messages(self.data) > 0


def record_header(file: int, kind: int, index: int, term: int, data: bytes) -> bytes:
    """Encode the header, with its checksum, that goes before a record's `data`."""
    head = _RECORD_HEAD.pack(_RECORD_MAGIC, kind, len(data), index, term)
    return head + _hash(data, _hash(head, file)).to_bytes(8, "little")


def peek_record(buffer: bytes | bytearray, offset: int) -> tuple[int, int]:
    """A record's index and whole length, not yet checked against its checksum."""
    if len(buffer) - offset >= RECORD_HEADER_BYTES:
        magic, _, size, index, _ = _RECORD_HEAD.unpack_from(buffer, offset)
        if magic == _RECORD_MAGIC:
            return index, RECORD_HEADER_BYTES + size
    raise Damaged("no record starts where one should")


def parse_record(file: int, buffer: memoryview, offset: int) -> Record | None:
    """The record at `offset`, if it is complete and passes its checksum."""
    start = offset + RECORD_HEADER_BYTES
    if start > len(buffer):
        return None
    magic, kind, size, index, term, checksum = _RECORD.unpack_from(buffer, offset)
    if magic != _RECORD_MAGIC or start + size > len(buffer):
        return None
    data = buffer[start : start + size]
    if _hash(data, _hash(buffer[offset : offset + _RECORD_HEAD.size], file)) != checksum:
        return None
    return Record(kind, index, term, data, offset, start + size)


def decompressed(intact: bytes) -> bytes:
    """Decompress the checked record at the start of `intact`, if need be, keeping its header."""
    _, kind, size, _, _ = _RECORD_HEAD.unpack_from(intact)
    if kind != COMPRESSED:
        return intact
    block = memoryview(intact)[RECORD_HEADER_BYTES : RECORD_HEADER_BYTES + size]
    return intact[:RECORD_HEADER_BYTES] + bytes(snappy.decompress_raw(block))


def scan_records(file: int, buffer: bytes) -> Iterator[Record]:
    """Yield every intact record, decompressed, and skip any damage between records."""
    view, offset = memoryview(buffer), 0
    while (offset := buffer.find(_RECORD_MAGIC, offset)) >= 0:
        if record := parse_record(file, view, offset):
            if record.kind == COMPRESSED:
                data = memoryview(bytes(snappy.decompress_raw(record.data)))
                record = replace(record, kind=EntryKind.MESSAGES, data=data)
            yield record
        offset = record.end if record else offset + 1


def seal(body: bytes) -> bytes:
    """Prefix a body with the format, its length and its checksum."""
    return _SEAL_HEADER.pack(_SEAL_MAGIC, FORMAT, len(body), _hash(body, FORMAT)) + body


def unseal(sealed: bytes) -> bytes | None:
    """Return the body that `seal` wrapped, or None if it is damaged. Later bytes are ignored."""
    if len(sealed) < _SEAL_HEADER.size:
        return None
    magic, version, size, checksum = _SEAL_HEADER.unpack_from(sealed)
    body = sealed[_SEAL_HEADER.size : _SEAL_HEADER.size + size]
    if magic != _SEAL_MAGIC or len(body) != size or _hash(body, version) != checksum:
        return None
    if version != FORMAT:
        raise UnknownFormat(f"a file has format {version}, and this jetray reads format {FORMAT}")
    return body
