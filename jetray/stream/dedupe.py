"""The message ids that a stream has seen within its duplicate window.

Ids are looked up in small dicts, so that none takes long to resize, and are saved and forgotten
by bucket, oldest first. A record's own time says whether it still counts, so the window is exact
however long its bucket stays.
"""

from collections import deque
from collections.abc import Callable, Mapping
from struct import Struct

from msgspec import msgpack

_SHARDS = 256
_SINGLE = Struct("<Qq")  # sequence, time
_BATCHED = Struct("<QqIII")  # then: place in the batch, its messages, its ids

single_record = _SINGLE.pack
batched_record = _BATCHED.pack


def seq_and_time(record: bytes) -> tuple[int, int]:
    return _SINGLE.unpack_from(record)


def batch_shape(record: bytes) -> tuple[int, ...]:
    """The message's place, and how many messages and ids its batch had. Empty if it had none."""
    return _BATCHED.unpack(record)[2:] if len(record) == _BATCHED.size else ()


class _Bucket:
    def __init__(self, ids: list[bytes], records: list[bytes]) -> None:
        self.ids = ids
        self.records = records

    @property
    def name(self) -> str:
        seq, time_ns = seq_and_time(self.records[0])
        return f"ids-{seq}-{time_ns}-{len(self.ids)}"

    def encode(self) -> bytes:
        return msgpack.encode((self.ids, self.records))


class MessageIds:
    def __init__(self, bucket_ids: int) -> None:
        self._bucket_ids = bucket_ids
        self._shards: list[dict[bytes, bytes]] = [{} for _ in range(_SHARDS)]
        self._buckets: deque[_Bucket] = deque()

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def get(self, message_id: bytes) -> bytes | None:
        return self._shards[hash(message_id) % _SHARDS].get(message_id)

    def add(self, records: Mapping[bytes, bytes]) -> None:
        if not self._buckets or len(self._buckets[-1].ids) >= self._bucket_ids:
            self._buckets.append(_Bucket([], []))
        bucket, shards = self._buckets[-1], self._shards
        bucket.ids += records
        bucket.records += records.values()
        for message_id, record in records.items():
            shards[hash(message_id) % _SHARDS][message_id] = record

    @property
    def oldest_bucket_ns(self) -> int | None:
        """The time of the newest id in the oldest bucket."""
        return seq_and_time(self._buckets[0].records[-1])[1] if self._buckets else None

    def forget_oldest_bucket(self, upto_ns: int) -> None:
        newest_ns = self.oldest_bucket_ns
        if newest_ns is None or newest_ns > upto_ns:
            return
        bucket = self._buckets.popleft()
        for message_id, record in zip(bucket.ids, bucket.records, strict=True):
            shard = self._shards[hash(message_id) % _SHARDS]
            if shard.get(message_id) == record:
                del shard[message_id]

    def parts(self) -> dict[str, Callable[[], bytes]]:
        """Oldest first. A name stands for the same bytes for good."""
        return {bucket.name: bucket.encode for bucket in self._buckets}

    def load(self, part: bytes) -> None:
        ids, records = msgpack.decode(part, type=tuple[list[bytes], list[bytes]])
        self._buckets.append(_Bucket(ids, records))
        for message_id, record in zip(ids, records, strict=True):
            self._shards[hash(message_id) % _SHARDS][message_id] = record
