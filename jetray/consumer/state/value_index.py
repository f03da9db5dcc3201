"""Finds the record of a key's value, in about ten bytes of memory for each key.

A dict would take over ten times as much. The first two bytes of a key's digest choose a bucket,
which is one array of slots. A slot holds four more bytes of the digest, and a record's sequence.
The record's subject, which the store has in memory, tells apart the keys that share all six.
"""

from typing import Final

from jetray.consumer.state.records import VALUE_ID_BYTES
from jetray.store.messages.live import LiveMessages

_TAG_BYTES: Final = 4
_SEQ_BYTES: Final = 6
_SLOT_BYTES: Final = _TAG_BYTES + _SEQ_BYTES


class ValueIndex:
    """Maps each `records.value_id` to the sequence of a live record."""

    def __init__(self, messages: LiveMessages) -> None:
        self.count = 0
        self._messages = messages
        self._buckets: dict[int, bytearray] = {}

    def get(self, value_id: bytes) -> int:
        """Return the sequence of the value's record, or 0 if there is none."""
        bucket = self._buckets.get(_bucket_number(value_id))
        if bucket is None:
            return 0
        at = self._find(bucket, value_id)
        return 0 if at < 0 else _seq_at(bucket, at)

    def put(self, value_id: bytes, seq: int) -> int:
        """Make a record the value's own. Return the sequence of the one that it replaces, or 0."""
        number = _bucket_number(value_id)
        bucket = self._buckets.get(number)
        if bucket is None:
            bucket = self._buckets[number] = bytearray()
        at, packed = self._find(bucket, value_id), seq.to_bytes(_SEQ_BYTES, "little")
        if at < 0:
            bucket.extend(_tag(value_id) + packed)
            self.count += 1
            return 0
        old_seq = _seq_at(bucket, at)
        bucket[at + _TAG_BYTES : at + _SLOT_BYTES] = packed
        return old_seq

    def pop(self, value_id: bytes) -> int:
        """Forget a value, whose record must still be live. Return its sequence, or 0."""
        number = _bucket_number(value_id)
        bucket = self._buckets.get(number)
        at = -1 if bucket is None else self._find(bucket, value_id)
        if bucket is None or at < 0:
            return 0
        seq = _seq_at(bucket, at)
        del bucket[at : at + _SLOT_BYTES]
        if not bucket:
            del self._buckets[number]
        self.count -= 1
        return seq

    def _find(self, bucket: bytearray, value_id: bytes) -> int:
        """Return where the value's slot begins, or -1."""
        tag = _tag(value_id)
        at = bucket.find(tag)
        while at >= 0:
            if not at % _SLOT_BYTES:
                subject = self._messages.subject_of(_seq_at(bucket, at))
                if subject[:VALUE_ID_BYTES] == value_id:
                    return at
            at = bucket.find(tag, at + 1)
        return -1


def _bucket_number(value_id: bytes) -> int:
    return value_id[1] << 8 | value_id[2]


def _tag(value_id: bytes) -> bytes:
    return value_id[3 : 3 + _TAG_BYTES]


def _seq_at(bucket: bytearray, at: int) -> int:
    return int.from_bytes(bucket[at + _TAG_BYTES : at + _SLOT_BYTES], "little")
