"""A group's values as its leader sees them: the committed ones, and those that it has proposed.

A key's value is looked for in a cache, then in the records that have not committed, and then on
disk. Every write goes through the cache, so that never holds an older value than the others.
"""

from typing import Final

from jetray.consumer import limits
from jetray.consumer.context import LeaderContext
from jetray.consumer.state import commands
from jetray.consumer.state.records import Value
from jetray.protocol.api.commit_api import STATE_HEADER, encode_state

_SECOND_NS: Final = 10**9
_CACHE_SLOT_BYTES: Final = 256
_NO_VALUE: Final = Value(b"", 0, 1)  # in the cache, for a key that has none: it has long expired


class Values:
    """Reads and writes keys' values, and has those removed that have expired."""

    def __init__(self, context: LeaderContext) -> None:
        self._context = context
        self._store = context.record_store
        self._newer: dict[bytes, Value] = {}  # the cache, in two generations
        self._older: dict[bytes, Value] = {}
        self._newer_bytes = 0
        self._turn_reads = 0
        self._turn_read_bytes = 0  # each read takes the whole entry that holds the value
        self._turn_bytes = 0
        self._expiring_seq = 0  # a record whose removal is proposed, and may not have applied

    @property
    def over_turn_budget(self) -> bool:
        """Whether this loop turn has read or attached as many values as one turn should."""
        if self._turn_reads >= limits.TURN_VALUE_READS or self._turn_bytes >= limits.UNSENT_BYTES:
            return True
        return self._turn_read_bytes >= limits.TURN_READ_BYTES

    def count_sent(self, size_bytes: int) -> None:
        """Count values that are sent in this loop turn."""
        self._turn_bytes += size_bytes

    def get(self, key: bytes) -> Value | None:
        """Return a key's value, unless it has none or that has expired. Raises `Damaged`."""
        value = self._newer.get(key)
        if value is None:
            value = self._older.get(key)
            if value is None:
                value = self._load(key)
            self._cache(key, value)
        if value is _NO_VALUE or 0 < value.expiry_ns <= self._context.clock_ns:
            return None
        return value

    def header_line(self, key: bytes) -> bytes:
        """Return the header line that carries a key's value, if it has one. Raises `Damaged`."""
        value = self.get(key) if key else None
        if value is None:
            return b""
        line = STATE_HEADER + b": " + encode_state(value.data) + b"\r\n"
        self.count_sent(len(line))
        return line

    def set(self, key: bytes, value: Value | None) -> None:
        """Add a key's new value to the next entry. The caller proposes the commit beside it."""
        self._context.records.set_value(key, value)
        self._cache(key, _NO_VALUE if value is None else value)

    def flush(self) -> None:
        """End the loop turn, and propose the removal of the next values that have expired."""
        context, store = self._context, self._store
        context.outbox.count_payloads(self._turn_bytes)
        self._turn_reads = self._turn_read_bytes = self._turn_bytes = 0
        due_ns = store.next_removal_s * _SECOND_NS
        if not due_ns or self._expiring_seq in context.replica.messages.live:
            return
        if due_ns > context.clock_ns:
            context.replica.schedule_tick(context.to_mono_s(due_ns))
            return
        seqs = store.next_to_remove(limits.EXPIRED_VALUES)
        self._expiring_seq = seqs.max()
        context.propose(commands.ExpireValues(seqs))

    def _load(self, key: bytes) -> Value:
        for draft in self._context.uncommitted_records():
            if key in draft.values:
                value = draft.values[key]
                return _NO_VALUE if value is None else value
        seq = self._store.seq_of(key)
        if not seq:
            return _NO_VALUE
        reader = self._context.replica.messages.reader
        before_bytes, stored = reader.read_bytes, self._store.read_value(seq)
        self._turn_reads += 1
        self._turn_read_bytes += reader.read_bytes - before_bytes
        return stored

    def _cache(self, key: bytes, value: Value) -> None:
        before = self._newer.get(key)
        self._newer[key] = value
        if before is None:
            self._newer_bytes += len(key) + len(value.data) + _CACHE_SLOT_BYTES
        else:
            self._newer_bytes += len(value.data) - len(before.data)
        if self._newer_bytes > self._context.limits.value_cache_bytes // 2:
            self._older, self._newer, self._newer_bytes = self._newer, {}, 0
