"""A run of messages, encoded column by column: the data of a `Kind.MESSAGES` entry.

The head comes first and apart, so that a replica can apply a run without touching its payloads.
"""

import struct
from collections.abc import Sequence
from operator import add

from msgspec import Struct, msgpack

_VERSION = 1
_PREFIX = struct.Struct("<BII")  # version, messages, bytes in the head


class Run(Struct, gc=False):
    """Message `i` has `first_seq + i` and `time_ns + i`, unless `seqs` or `times` say otherwise.

    `headers` has `b""` for a message without any. `note` means nothing to the store, and is kept
    only as long as the entry is part of the log. A run may hold a note and no messages.
    """

    first_seq: int
    time_ns: int
    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    note: bytes = b""
    seqs: list[int] | None = None
    times: list[int] | None = None


class RunHead(Struct, gc=False):
    """All of a run but its headers and payloads. `seqs` and `times` are ranges unless explicit."""

    first_seq: int
    time_ns: int
    subjects: list[bytes]
    sizes: list[int]  # header bytes plus payload bytes
    has_headers: bytes  # 1 or 0 for each message
    note: bytes
    seqs: Sequence[int]
    times: Sequence[int]


class _Head(Struct, array_like=True, gc=False):
    first_seq: int
    time_ns: int
    subjects: list[bytes]  # just one if all are the same
    sizes: list[int]
    has_headers: bytes  # empty if none has
    note: bytes
    seqs: list[int] | None
    times: list[int] | None


_encode = msgpack.Encoder().encode
_decode_head = msgpack.Decoder(_Head).decode
_decode_body = msgpack.Decoder(tuple[list[bytes], list[bytes]]).decode


def encode_run(run: Run) -> bytes:
    subjects, headers, payloads = run.subjects, run.headers, run.payloads
    count = len(subjects)
    for column in (headers, payloads, run.seqs, run.times):
        if column is not None and len(column) != count:
            raise ValueError(f"a run of {count} subjects has a column of {len(column)}")
    if any(headers):
        sizes = list(map(add, map(len, headers), map(len, payloads)))
        has_headers = bytes(map(bool, headers))
    else:
        sizes, has_headers, headers = list(map(len, payloads)), b"", []
    if count > 1 and subjects[0] == subjects[-1] and subjects.count(subjects[0]) == count:
        subjects = subjects[:1]
    head = _encode(
        _Head(
            run.first_seq, run.time_ns, subjects, sizes, has_headers, run.note, run.seqs, run.times
        )
    )
    return b"".join((_PREFIX.pack(_VERSION, count, len(head)), head, _encode((headers, payloads))))


def count_messages(data: bytes | memoryview) -> int:
    return int.from_bytes(data[1:5], "little")


def decode_head(data: bytes | memoryview) -> RunHead:
    head, count, _ = _split(data)
    seqs = head.seqs or range(head.first_seq, head.first_seq + count)
    times = head.times or range(head.time_ns, head.time_ns + count)
    has_headers = head.has_headers or bytes(count)
    return RunHead(
        head.first_seq, head.time_ns, head.subjects, head.sizes, has_headers, head.note, seqs, times
    )


def decode_run(data: bytes | memoryview) -> Run:
    head, count, body = _split(data)
    headers, payloads = _decode_body(body)
    return Run(
        head.first_seq,
        head.time_ns,
        head.subjects,
        headers or [b""] * count,
        payloads,
        head.note,
        head.seqs,
        head.times,
    )


def _split(data: bytes | memoryview) -> tuple[_Head, int, memoryview]:
    version, count, head_bytes = _PREFIX.unpack_from(data)
    if version != _VERSION:
        raise ValueError(f"a run has format {version}, and this jetray reads format {_VERSION}")
    view, end = memoryview(data), _PREFIX.size + head_bytes
    head = _decode_head(view[_PREFIX.size : end])
    if len(head.subjects) != count:
        head.subjects *= count
    return head, count, view[end:]
