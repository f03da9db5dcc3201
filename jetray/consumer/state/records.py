"""How a group with state keeps values and outputs on disk: as messages of its own store.

Such a message is a *record*. Records are logged in one entry with the commands of their loop turn,
which are that run's metadata. So an ack, its value and its outputs apply together or not at all.

    kind     subject                             header                        payload
    value    a space, the key's digest, and      two times, and the key        the value
             when to remove it, if ever
    output   the name of its stream              its subject, a space, and     its payload
                                                 its header block

The store keeps subjects in memory. So a value takes as little there for a long key as for a short
one, and every replica can index it without reading it. This layout is part of the stored format.
"""

import struct
from hashlib import blake2b
from typing import Final

from msgspec import Struct

from jetray.store.format.run import MessageRun

VALUE_MARK: Final = 0x20  # the space, which begins no stream's name
VALUE_ID_BYTES: Final = 16  # of a value's subject: the mark and the digest

_TIMES: Final = struct.Struct("<qq")
_REMOVAL_BYTES: Final = 5
_REMOVAL_STEPS: Final = 64  # a value is removed at most this fraction of its lifetime late
_SECOND_NS: Final = 10**9


class Value(Struct, gc=False):
    """One key's value. Its times are on the consumer's own clock."""

    data: bytes
    updated_ns: int
    expiry_ns: int  # 0 for never


def value_id(key: bytes) -> bytes:
    """Return what the subject of the key's value begins with."""
    return b" " + blake2b(key, digest_size=VALUE_ID_BYTES - 1).digest()


def removal_s(subject: bytes) -> int:
    """Return the second from which a value's record may be removed, or 0 if it never expires."""
    return int.from_bytes(subject[VALUE_ID_BYTES:], "little")


def value_header_bytes(key: bytes) -> int:
    return _TIMES.size + len(key)


def decode_value(header: bytes, payload: bytes) -> tuple[bytes, Value]:
    """Return the key and the value of a record."""
    updated_ns, expiry_ns = _TIMES.unpack_from(header)
    return header[_TIMES.size :], Value(payload, updated_ns, expiry_ns)


def output_header(subject: bytes, block: bytes) -> bytes:
    return subject + b" " + block


def decode_output(header: bytes) -> tuple[bytes, bytes]:
    """Return an output's subject and header block."""
    subject, _, block = header.partition(b" ")
    return subject, block


class RecordDraft:
    """The records of the leader's next entry. Of one key's values, only the last is written."""

    def __init__(self, first_seq: int) -> None:
        self.first_seq = first_seq
        self.values: dict[bytes, Value | None] = {}  # by key; None deletes
        self.size_bytes = 0
        self._streams: list[bytes] = []
        self._headers: list[bytes] = []
        self._payloads: list[bytes] = []

    @property
    def count(self) -> int:
        return len(self._streams) + len(self.values)

    def set_value(self, key: bytes, value: Value | None) -> None:
        self.values[key] = value
        self.size_bytes += len(key) + (0 if value is None else len(value.data))

    def add_output(self, stream: bytes, header: bytes, payload: bytes) -> int:
        """Add an output, and return its record's sequence. Outputs come before the values."""
        self._streams.append(stream)
        self._headers.append(header)
        self._payloads.append(payload)
        self.size_bytes += len(header) + len(payload)
        return self.first_seq + len(self._streams) - 1

    def deleted_ids(self) -> list[bytes]:
        return [value_id(key) for key, value in self.values.items() if value is None]

    def to_run(self, time_ns: int, metadata: bytes) -> MessageRun:
        subjects, headers, payloads = self._streams[:], self._headers[:], self._payloads[:]
        for key, value in self.values.items():
            if value is not None:
                subjects.append(_subject_of(key, value))
                headers.append(_TIMES.pack(value.updated_ns, value.expiry_ns) + key)
                payloads.append(value.data)
        return MessageRun(self.first_seq, time_ns, subjects, headers, payloads, metadata)


def _subject_of(key: bytes, value: Value) -> bytes:
    """Return a value's subject. Times of removal are rounded up, so that there are few of them."""
    if not value.expiry_ns:
        return value_id(key)
    steps = max((value.expiry_ns - value.updated_ns) // (_SECOND_NS * _REMOVAL_STEPS), 1)
    step_s = 1 << (steps.bit_length() - 1)
    due_s = -(-value.expiry_ns // (step_s * _SECOND_NS)) * step_s
    return value_id(key) + due_s.to_bytes(_REMOVAL_BYTES, "little")
