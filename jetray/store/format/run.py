"""A run of messages, encoded column by column: the data of an `EntryKind.MESSAGES` entry.

The head comes first and apart, so that a replica can apply a run without touching its payloads.
Then come the sizes of the headers, if there are any, and each message's header and payload.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from operator import add
from typing import Final

from msgspec import Struct, field, msgpack

from jetray.store.errors import UnknownFormat
from jetray.wire.batch import StoredBatch

Column = list[bytes]
Bodies = tuple[Column, Column]  # the headers and the payloads of some messages

_VERSION: Final = 1
# The version, the messages, the bytes in the head, and whether any message has headers.
_PREFIX: Final = struct.Struct("<BII?")


class MessageRun(Struct, gc=False):
    """Messages in order of sequence, as columns: the data of one log entry.

    Message `i` has sequence `first_seq + i` and time `time_ns + i`, unless `seqs` or `times` say
    otherwise. `headers` has `b""` for a message without any. `metadata` is opaque to the store, and
    is kept only as long as the entry is part of the log. A run may hold metadata and no messages.
    """

    first_seq: int
    time_ns: int
    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    metadata: bytes = b""
    seqs: list[int] | None = None
    times: list[int] | None = None


class RunHead(Struct, gc=False):
    """All of a run but its headers and payloads. `seqs` and `times` are ranges unless explicit."""

    first_seq: int
    time_ns: int
    subjects: list[bytes]
    sizes: list[int]  # header bytes plus payload bytes
    has_headers: bytes  # 1 or 0 for each message
    metadata: bytes
    seqs: Sequence[int]
    times: Sequence[int]


class _Head(Struct, array_like=True, gc=False):
    first_seq: int
    time_ns: int
    subjects: list[bytes]  # just one if all are the same
    sizes: list[int]
    has_headers: bytes  # empty if none has
    metadata: bytes = field(name="note")
    seqs: list[int] | None
    times: list[int] | None


_encode: Final = msgpack.Encoder().encode
_decode_head: Final = msgpack.Decoder(_Head).decode


def encode_run(run: MessageRun) -> bytes:
    subjects, headers, payloads = run.subjects, run.headers, run.payloads
    count = len(subjects)
    for column in (headers, payloads, run.seqs, run.times):
        if column is not None and len(column) != count:
            raise ValueError(f"a run of {count} subjects has a column of {len(column)}")
    if any(headers):
        header_sizes = list(map(len, headers))
        sizes = list(map(add, header_sizes, map(len, payloads)))
        has_headers = bytes(map(bool, header_sizes))
        body = [array("I", header_sizes).tobytes(), *headers, *payloads]
        body[1::2], body[2::2] = headers, payloads
    else:
        sizes, has_headers, body = list(map(len, payloads)), b"", payloads
    if count > 1 and subjects[0] == subjects[-1] and subjects.count(subjects[0]) == count:
        subjects = subjects[:1]
    seq, time_ns, metadata = run.first_seq, run.time_ns, run.metadata
    head = _encode(_Head(seq, time_ns, subjects, sizes, has_headers, metadata, run.seqs, run.times))
    return b"".join([_PREFIX.pack(_VERSION, count, len(head), bool(has_headers)), head, *body])


def encode_as_run(batch: StoredBatch) -> bytes:
    """Encode a batch, which must be ascending and not empty, as a run with no metadata."""
    seqs, times, subjects, headers, payloads = batch.columns
    gapped = None if seqs[-1] - seqs[0] == len(seqs) - 1 else seqs
    uneven = None if times == list(range(times[0], times[0] + len(times))) else times
    run = MessageRun(seqs[0], times[0], subjects, headers, payloads, b"", gapped, uneven)
    return encode_run(run)


def count_messages(data: bytes | memoryview) -> int:
    return int.from_bytes(data[1:5], "little")


def decode_head(data: bytes | memoryview) -> RunHead:
    head = _head_of(data)
    seq, time_ns, count = head.first_seq, head.time_ns, len(head.sizes)
    seqs = head.seqs or range(seq, seq + count)
    times = head.times or range(time_ns, time_ns + count)
    has_headers = head.has_headers or bytes(count)
    return RunHead(seq, time_ns, head.subjects, head.sizes, has_headers, head.metadata, seqs, times)


def decode_run(data: bytes) -> MessageRun:
    head = _head_of(data)
    columns = head.subjects, *slice_bodies(data, 0, head.sizes, range(len(head.sizes)))
    return MessageRun(head.first_seq, head.time_ns, *columns, head.metadata, head.seqs, head.times)


def locate_bodies(data: bytes, offset: int) -> tuple[list[int], int]:
    """Return the header sizes of the encoded run at `offset`, and where its first body begins."""
    _, count, head_bytes, has_headers = _PREFIX.unpack_from(data, offset)
    column = offset + _PREFIX.size + head_bytes
    body = column + 4 * count * has_headers
    return array("I", data[column:body]).tolist() or [0] * count, body


def slice_bodies(data: bytes, offset: int, sizes: Sequence[int], places: Sequence[int]) -> Bodies:
    """Slice some headers and payloads out of the encoded run at `offset`, whose sizes are known.

    This avoids decoding the head, and makes no object for a message that is not asked for.
    """
    _, count, head_bytes, has_headers = _PREFIX.unpack_from(data, offset)
    column = offset + _PREFIX.size + head_bytes
    body = column + 4 * count * has_headers
    if isinstance(places, range):
        first = body + sum(sizes[: places.start])
        starts = list(accumulate(sizes[places.start : places.stop], initial=first))
        ends = starts[1:]
    else:
        bounds = list(accumulate(sizes[: places[-1] + 1], initial=body))
        starts, ends = [bounds[at] for at in places], [bounds[at + 1] for at in places]
    if not has_headers:
        return [b""] * len(ends), _slices(data, starts, ends)
    header_sizes = array("I", data[column:body])
    middles = list(map(add, starts, map(header_sizes.__getitem__, places)))
    return _slices(data, starts, middles), _slices(data, middles, ends)


def _slices(data: bytes, starts: list[int], ends: list[int]) -> list[bytes]:
    return [data[start:end] for start, end in zip(starts, ends, strict=False)]


def _head_of(data: bytes | memoryview) -> _Head:
    version, count, head_bytes, _ = _PREFIX.unpack_from(data)
    if version != _VERSION:
        raise UnknownFormat(f"a run has format {version}, and this jetray reads format {_VERSION}")
    head = _decode_head(memoryview(data)[_PREFIX.size : _PREFIX.size + head_bytes])
    if len(head.subjects) != count:
        head.subjects *= count
    return head
