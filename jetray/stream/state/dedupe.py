"""The message ids that a stream has seen within its duplicate window.

Ids are looked up in small dicts, so that none takes long to resize, and are saved and forgotten
by bucket, oldest first. A record's own time says whether it still counts, so the window is exact
however long its bucket stays. The id of an erased message is replaced by its digest, so that a
retry is still known for a duplicate.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping
from hashlib import blake2b
from struct import Struct
from typing import Final

from msgspec import msgpack

_SHARDS: Final = 256
_SEQUENCE: Final = Struct("<Q")
_SINGLE: Final = Struct("<Qq")  # sequence, time
_BATCHED: Final = Struct("<QqIII")  # then: offset in the batch, its messages, its ids
_DIGEST_PREFIX: Final = b"\r\n"  # which no header value has

single_record = _SINGLE.pack
batched_record = _BATCHED.pack


def seq_and_time(record: bytes) -> tuple[int, int]:
    return _SINGLE.unpack_from(record)


def batch_shape(record: bytes) -> tuple[int, ...]:
    """Return the message's offset in its batch, and the batch's counts of messages and ids.

    It is empty for a message that was not in an atomic batch.
    """
    return _BATCHED.unpack(record)[2:] if len(record) == _BATCHED.size else ()


def digest(message_id: bytes) -> bytes:
    """Return the hash that replaces the id of an erased message."""
    return _DIGEST_PREFIX + blake2b(message_id, digest_size=16).digest()


def is_digest(message_id: bytes) -> bool:
    return message_id.startswith(_DIGEST_PREFIX)


class _Bucket:
    def __init__(self, ids: list[bytes], records: list[bytes]) -> None:
        self.ids = ids
        self.records = records
        self.digests = sum(map(is_digest, ids))

    @property
    def name(self) -> str:
        seq, time_ns = seq_and_time(self.records[0])
        name = f"ids-{seq}-{time_ns}-{len(self.ids)}"
        return f"{name}-{self.digests}" if self.digests else name

    def encode(self) -> bytes:
        return msgpack.encode((self.ids, self.records))


class MessageIds:
    """Maps each recent message id to a record of its message's sequence and time."""

    def __init__(self, bucket_ids: int) -> None:
        self._bucket_ids = bucket_ids
        self._shards: list[dict[bytes, bytes]] = [{} for _ in range(_SHARDS)]
        self._buckets: deque[_Bucket] = deque()
        self._digests = 0
        self._next_to_shrink = 0

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def get(self, message_id: bytes) -> bytes | None:
        """Return the id's newest record, whether or not that is still within the window."""
        record = self._shards[hash(message_id) % _SHARDS].get(message_id)
        if not self._digests:
            return record
        key = digest(message_id)
        erased = self._shards[hash(key) % _SHARDS].get(key)
        # An id may be used again after the window, and then only its newest message counts.
        return max(record, erased, key=seq_and_time) if record and erased else record or erased

    def erase(self, seq: int) -> None:
        """Replace a message's id, if it is still kept, by its digest."""
        buckets, prefix = list(self._buckets), _SEQUENCE.pack(seq)
        # Sequences ascend from one bucket to the next, though not always within one.
        after = bisect_left(buckets, seq, key=lambda bucket: seq_and_time(bucket.records[0])[0])
        for bucket in buckets[max(after - 1, 0) : after + 1]:
            for offset, record in enumerate(bucket.records):
                if record.startswith(prefix):
                    return self._replace_by_digest(bucket, offset)

    def _replace_by_digest(self, bucket: _Bucket, offset: int) -> None:
        message_id, record = bucket.ids[offset], bucket.records[offset]
        key = bucket.ids[offset] = digest(message_id)
        bucket.digests += 1
        self._digests += 1
        shard = self._shards[hash(message_id) % _SHARDS]
        if shard.get(message_id) == record:
            self._shards[hash(key) % _SHARDS][key] = shard.pop(message_id)

    def add(self, records: Mapping[bytes, bytes]) -> None:
        if not self._buckets or len(self._buckets[-1].ids) >= self._bucket_ids:
            self._buckets.append(_Bucket([], []))
        bucket, shards = self._buckets[-1], self._shards
        bucket.ids += records
        bucket.records += records.values()
        for message_id, record in records.items():
            shards[hash(message_id) % _SHARDS][message_id] = record

    @property
    def oldest_bucket_end(self) -> tuple[int, int] | None:
        """The sequence and the time of the newest id in the oldest bucket."""
        return seq_and_time(self._buckets[0].records[-1]) if self._buckets else None

    def forget_oldest_bucket(self, upto_ns: int) -> int:
        """Drop the oldest bucket unless it has a newer id. Return about how many bytes it had."""
        end = self.oldest_bucket_end
        if end is None or end[1] > upto_ns:
            return 0
        bucket = self._buckets.popleft()
        self._digests -= bucket.digests
        for message_id, record in zip(bucket.ids, bucket.records, strict=True):
            shard = self._shards[hash(message_id) % _SHARDS]
            if shard.get(message_id) == record:
                del shard[message_id]
        self._shrink(len(bucket.ids))
        return sum(map(len, bucket.ids)) + sum(map(len, bucket.records))

    def _shrink(self, forgotten: int) -> None:
        """Copy the next few dicts, with about as many ids as went. A deletion never shrinks one."""
        for _ in range(min(_SHARDS * forgotten // max(len(self), 1) + 1, _SHARDS)):
            at = self._next_to_shrink = (self._next_to_shrink + 1) % _SHARDS
            self._shards[at] = dict(self._shards[at].items())

    def parts(self) -> dict[str, Callable[[], bytes]]:
        """Return the checkpoint parts, oldest first. One name always stands for the same bytes."""
        return {bucket.name: bucket.encode for bucket in self._buckets}

    def load(self, part: bytes) -> None:
        ids, records = msgpack.decode(part, type=tuple[list[bytes], list[bytes]])
        self._buckets.append(_Bucket(ids, records))
        self._digests += self._buckets[-1].digests
        for message_id, record in zip(ids, records, strict=True):
            self._shards[hash(message_id) % _SHARDS][message_id] = record
