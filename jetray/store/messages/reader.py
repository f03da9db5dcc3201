"""Reads the headers and payloads of messages from their files.

No byte is returned before its whole record has passed its checksum.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import Final

from jetray.roaring import BitMap64
from jetray.store.disk.files import read, read_sealed
from jetray.store.disk.interface import Disk
from jetray.store.errors import Damaged
from jetray.store.format.records import RECORD_HEADER_BYTES, decompressed, parse_record, peek_record
from jetray.store.format.run import Bodies, Column, slice_bodies
from jetray.store.limits import SCAN_BYTES
from jetray.store.messages.patch import Patch
from jetray.store.messages.table import MessageTable

_CACHE_SLOT_BYTES: Final = 256


def read_record(disk: Disk, table: MessageTable, record: int) -> bytes | None:
    """Return bytes that begin with one of a table's records, or None if the record is damaged."""
    offset, end = table.record_bounds(record)
    if end - offset > SCAN_BYTES:  # most of that may be other entries
        header = read(disk, table.name, offset, RECORD_HEADER_BYTES)
        try:
            end = min(end, offset + peek_record(header, 0)[1])
        except Damaged:
            return None
    data = read(disk, table.name, offset, end - offset)
    return data if parse_record(table.file, memoryview(data), 0) else None


class RunReader:
    """Reads and checks whole runs, caches the latest, and marks the damaged ones."""

    def __init__(self, disk: Disk, cache_bytes: int) -> None:
        self.damaged_tables: dict[MessageTable, None] = {}  # tables in which damage has been found
        self.read_bytes = 0  # from the disk, in all
        self._disk = disk
        self._cache: OrderedDict[tuple[MessageTable, int] | str, bytes] = OrderedDict()
        self._cached_bytes = 0
        self._cache_bytes = cache_bytes

    def fetch(
        self, table: MessageTable, positions: Sequence[int], headers: Column, payloads: Column
    ) -> None:
        """Add to `headers` and `payloads` those of the messages at these ascending positions."""
        start = 0
        while start < len(positions):
            found = self._read_patched(table, positions[start:]) if table.patches else None
            if found is None:
                record = table.record_at(positions[start])
                first, stop = table.record_positions(record)
                inside = positions[start : bisect_left(positions, stop, start)]
                places: Sequence[int] = range(inside[0] - first, inside[-1] - first + 1)
                if len(places) != len(inside):
                    places = [position - first for position in inside]
                data = self.read_cached(table, record)
                found = slice_bodies(data, RECORD_HEADER_BYTES, table.sizes[first:stop], places)
            headers += found[0]
            payloads += found[1]
            start += len(found[1])

    def cache_run(self, table: MessageTable, record: int, data: bytes) -> None:
        """Cache a record's encoded run, which the caller has from the log."""
        self._add_to_cache((table, record), bytes(RECORD_HEADER_BYTES) + data)

    def drop_patch(self, table: MessageTable, patch: Patch) -> None:
        """Discard a patch that is itself unreadable, so that its messages are damaged again."""
        table.drop_patch(patch)
        self.mark_damaged(table, patch.seqs)

    def mark_damaged(self, table: MessageTable, seqs: BitMap64) -> None:
        table.mark_damaged(seqs)
        self.damaged_tables[table] = None

    def all_damaged(self) -> BitMap64:
        """Return every sequence found unreadable, live or not, and forget replaced tables."""
        self.damaged_tables = {table: None for table in self.damaged_tables if not table.replaced}
        return BitMap64().union(BitMap64(), *(table.damaged for table in self.damaged_tables))

    def drop_cache(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def read_cached(self, table: MessageTable, record: int) -> bytes:
        """Return a record's header and its encoded run. Raises `Damaged`."""
        if (data := self._cached((table, record))) is not None:
            return data
        data = read_record(self._disk, table, record)
        if data is None:
            seqs = table.record_seqs(record)
            self.mark_damaged(table, BitMap64(seqs))
            raise Damaged(f"sequences {seqs[0]} to {seqs[-1]} in {table.name} are damaged")
        self.read_bytes += len(data)
        if table.damaged:
            table.mark_readable(BitMap64(table.record_seqs(record)))
        return self._add_to_cache((table, record), decompressed(data))

    def _read_patched(self, table: MessageTable, positions: Sequence[int]) -> Bodies | None:
        for patch in table.patches:
            if table.seqs[positions[0]] in patch.seqs:
                data = self._cached(patch.name)
                if data is None and (data := read_sealed(self._disk, patch.name)) is not None:
                    self._add_to_cache(patch.name, data)
                if data is not None:
                    return patch.read_bodies(data, map(table.seqs.__getitem__, positions))
                self.drop_patch(table, patch)
        return None

    def _cached(self, key: tuple[MessageTable, int] | str) -> bytes | None:
        data = self._cache.get(key)
        if data is not None:
            self._cache.move_to_end(key)
        return data

    def _add_to_cache(self, key: tuple[MessageTable, int] | str, data: bytes) -> bytes:
        self._cache[key] = data
        self._cached_bytes += len(data) + _CACHE_SLOT_BYTES
        while self._cached_bytes > self._cache_bytes and len(self._cache) > 1:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1]) + _CACHE_SLOT_BYTES
        return data
