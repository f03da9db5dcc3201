"""The committed records of one replica: adds and removes them as entries apply, and finds values.

The index and the times of removal follow from the records' subjects, so no checkpoint has them.
"""

from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Final

from jetray.consumer.state import commands, records
from jetray.consumer.state.records import VALUE_ID_BYTES, VALUE_MARK, Value
from jetray.consumer.state.value_index import ValueIndex
from jetray.roaring import BitMap64
from jetray.store.format.run import RunHead
from jetray.store.messages.live import LiveMessages
from jetray.wire.bitmaps import oldest, slices_of

_LOAD_STEP_RECORDS: Final = 2048


class RecordStore:
    """Keeps a store's records as the log says: one for each value, and one for each output."""

    def __init__(self, messages: LiveMessages) -> None:
        self._messages = messages
        self._index = ValueIndex(messages)
        self._expiring: dict[int, BitMap64] = {}  # values' records, by their second of removal
        self._removals_s: list[int] = []  # the keys of `_expiring`, as a heap

    @property
    def value_count(self) -> int:
        """How many values there are, including those that have expired and are not removed yet."""
        return self._index.count

    @property
    def size_bytes(self) -> int:
        return sum([table.live_bytes for table in self._messages.tables])

    @property
    def next_removal_s(self) -> int:
        """The second from which some values may be removed, or 0 if none has a lifetime."""
        while self._removals_s and not self._expiring[self._removals_s[0]]:
            del self._expiring[heappop(self._removals_s)]
        return self._removals_s[0] if self._removals_s else 0

    def next_to_remove(self, most: int) -> BitMap64:
        """Return some of the records that may be removed from `next_removal_s` on."""
        return oldest(self._expiring[self.next_removal_s], most)

    def seq_of(self, key: bytes) -> int:
        """Return the sequence of the record of a key's value, or 0 if it has none."""
        return self._index.get(records.value_id(key))

    def size_of(self, key: bytes) -> int:
        """Return the size of a key's value, or -1 if it has none."""
        seq = self.seq_of(key)
        return self._messages.size_of(seq) - records.value_header_bytes(key) if seq else -1

    def is_damaged(self, key: bytes) -> bool:
        """Whether a key's value has been found unreadable, and is not repaired yet."""
        damaged = self._messages.damaged
        return bool(damaged) and self.seq_of(key) in damaged

    def read_value(self, seq: int) -> Value:
        """Read a value, which may have expired. Raises `Damaged`."""
        _, header, payload = self._messages.read_one(seq)
        return records.decode_value(header, payload)[1]

    def load(self) -> Iterator[None]:
        """Index the records of a checkpoint, a few at each step."""
        for seqs in slices_of(self._messages.live, _LOAD_STEP_RECORDS):
            self._index_values(list(seqs), self._messages.subjects(seqs))
            yield

    def add(self, index: int, head: RunHead) -> None:
        """Add the records of the entry at `index`, and remove the values that they replace."""
        self._messages.add(index, head)
        self._index_values(list(head.seqs), head.subjects)

    def apply(self, entry: commands.CommandBatch) -> None:
        """Remove the records that an entry's commands have done with."""
        messages = self._messages
        for command in entry.commands:
            if isinstance(command, commands.RemoveOutputs):
                messages.remove_many(command.seqs)
            elif isinstance(command, commands.DeleteValues):
                self._delete(command.value_ids)
            elif isinstance(command, commands.ExpireValues):
                self._delete([each[:VALUE_ID_BYTES] for each in messages.subjects(command.seqs)])

    def _index_values(self, seqs: list[int], subjects: list[bytes]) -> None:
        self._messages.work.add(len(seqs))
        for at, subject in enumerate(subjects):
            if subject[0] != VALUE_MARK:
                continue
            if old_seq := self._index.put(subject[:VALUE_ID_BYTES], seqs[at]):
                self._remove(old_seq)
            if len(subject) > VALUE_ID_BYTES:
                self._add_expiring(records.removal_s(subject), seqs[at])

    def _add_expiring(self, removal_s: int, seq: int) -> None:
        seqs = self._expiring.get(removal_s)
        if seqs is None:
            seqs = self._expiring[removal_s] = BitMap64()
            heappush(self._removals_s, removal_s)
        seqs.add(seq)

    def _delete(self, value_ids: list[bytes]) -> None:
        self._messages.work.add(len(value_ids))
        for value_id in value_ids:
            if seq := self._index.pop(value_id):
                self._remove(seq)

    def _remove(self, seq: int) -> None:
        if self._expiring and (removal_s := records.removal_s(self._messages.subject_of(seq))):
            self._expiring[removal_s].discard(seq)
        self._messages.remove(seq)
