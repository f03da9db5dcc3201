"""The two checksummed framings on disk: a record within a segment, and a sealed file.

A record's checksum is seeded with its file's id, so bytes that land in the wrong file fail it.
"""

import struct
from collections.abc import Iterator

from cramjam import snappy
from msgspec import Struct
from xxhash import xxh3_64_intdigest as _hash

from jetray.raft.entry import EntryKind
from jetray.store.errors import Damaged, UnknownFormat

FORMAT = 1

_RECORD_MAGIC = b"\xd1\x7e" + bytes([FORMAT])
_RECORD_HEAD = struct.Struct("<3sBIQQ")  # mark, kind, bytes of data, index, term
_RECORD = struct.Struct("<3sBIQQQ")  # the same, and the checksum
RECORD_HEADER_BYTES = _RECORD.size

COMPRESSED = 128  # the kind of a record that holds a run as one Snappy block

_SEAL_MAGIC = b"JRAY"
_SEAL_HEADER = struct.Struct("<4sHQQ")  # mark, format, bytes of body, checksum


class Record(Struct, gc=False):
    """A record that has passed its checksum, with its start and end in the buffer."""

    kind: int
    index: int
    term: int
    data: memoryview
    offset: int
    end: int


def record_header(file: int, kind: int, index: int, term: int, data: bytes) -> bytes:
    """Encode the header, with its checksum, that goes before a record's `data`."""
    head = _RECORD_HEAD.pack(_RECORD_MAGIC, kind, len(data), index, term)
    return head + _hash(data, _hash(head, file)).to_bytes(8, "little")


def peek_record(buffer: bytes | bytearray, offset: int) -> tuple[int, int]:
    """A record's index and whole length, not yet checked against its checksum."""
    if len(buffer) - offset >= RECORD_HEADER_BYTES:
        mark, _, size, index, _ = _RECORD_HEAD.unpack_from(buffer, offset)
        if mark == _RECORD_MAGIC:
            return index, RECORD_HEADER_BYTES + size
    raise Damaged("no record starts where one should")


def parse_record(file: int, buffer: memoryview, offset: int) -> Record | None:
    """The record at `offset`, if it is whole and sound."""
    start = offset + RECORD_HEADER_BYTES
    if start > len(buffer):
        return None
    mark, kind, size, index, term, checksum = _RECORD.unpack_from(buffer, offset)
    if mark != _RECORD_MAGIC or start + size > len(buffer):
        return None
    data = buffer[start : start + size]
    if _hash(data, _hash(buffer[offset : offset + _RECORD_HEAD.size], file)) != checksum:
        return None
    return Record(kind, index, term, data, offset, start + size)


def decompressed(sound: bytes) -> bytes:
    """Decompress the checked record at the start of `sound`, if need be, keeping its header."""
    _, kind, size, _, _ = _RECORD_HEAD.unpack_from(sound)
    if kind != COMPRESSED:
        return sound
    block = memoryview(sound)[RECORD_HEADER_BYTES : RECORD_HEADER_BYTES + size]
    return sound[:RECORD_HEADER_BYTES] + bytes(snappy.decompress_raw(block))


def scan_records(file: int, buffer: bytes) -> Iterator[Record]:
    """Yield every intact record, decompressed, and skip any damage between records."""
    view, offset = memoryview(buffer), 0
    while (offset := buffer.find(_RECORD_MAGIC, offset)) >= 0:
        if record := parse_record(file, view, offset):
            if record.kind == COMPRESSED:
                record.kind = EntryKind.MESSAGES
                record.data = memoryview(bytes(snappy.decompress_raw(record.data)))
            yield record
        offset = record.end if record else offset + 1


def seal(body: bytes) -> bytes:
    """Prefix a body with the format, its length and its checksum."""
    return _SEAL_HEADER.pack(_SEAL_MAGIC, FORMAT, len(body), _hash(body, FORMAT)) + body


def unseal(sealed: bytes) -> bytes | None:
    """Return the body that `seal` wrapped, or None if it is damaged. Later bytes are ignored."""
    if len(sealed) < _SEAL_HEADER.size:
        return None
    mark, version, size, checksum = _SEAL_HEADER.unpack_from(sealed)
    body = sealed[_SEAL_HEADER.size : _SEAL_HEADER.size + size]
    if mark != _SEAL_MAGIC or len(body) != size or _hash(body, version) != checksum:
        return None
    if version != FORMAT:
        raise UnknownFormat(f"a file has format {version}, and this jetray reads format {FORMAT}")
    return body
