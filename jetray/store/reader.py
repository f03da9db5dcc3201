"""Reads whole runs from the disk, checks them, keeps the latest, and notes which are damaged."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct
from pyroaring import BitMap64

from jetray.store.damage import Damaged
from jetray.store.disk import Disk
from jetray.store.files import read, read_sealed
from jetray.store.limits import WALK_BYTES
from jetray.store.records import RECORD_BYTES, parse, peek
from jetray.store.run import decode_run
from jetray.store.table import Patch, Table

_DECODED_MESSAGE_BYTES = 128
_DECODED_RUN_BYTES = 512


class Columns(Struct, gc=False):
    seqs: Sequence[int]
    times: Sequence[int]
    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    memory_bytes: int

    @classmethod
    def decode(cls, data: bytes | memoryview) -> "Columns":
        run = decode_run(data)
        count = len(run.subjects)
        return cls(
            run.seqs or range(run.first_seq, run.first_seq + count),
            run.times or range(run.time_ns, run.time_ns + count),
            run.subjects,
            run.headers,
            run.payloads,
            len(data) + _DECODED_RUN_BYTES + count * _DECODED_MESSAGE_BYTES,
        )


def read_record(disk: Disk, table: Table, record: int) -> memoryview | None:
    offset, end = table.record_bounds(record)
    if end - offset > WALK_BYTES:  # most of that may be other entries
        try:
            end = min(end, offset + peek(read(disk, table.name, offset, RECORD_BYTES), 0)[1])
        except Damaged:
            return None
    found = parse(table.file, memoryview(read(disk, table.name, offset, end - offset)), 0)
    return None if found is None else found.data


class Reader:
    def __init__(self, disk: Disk, cache_bytes: int) -> None:
        self.flawed: dict[Table, None] = {}  # tables in which damage has been found
        self._disk = disk
        self._cache: OrderedDict[tuple[Table, int] | str, Columns] = OrderedDict()
        self._cached_bytes = 0
        self._cache_bytes = cache_bytes

    def record(self, table: Table, record: int) -> Columns:
        if (columns := self._recall((table, record))) is not None:
            return columns
        data = read_record(self._disk, table, record)
        if data is None:
            seqs = table.record_seqs(record)
            self.note_damage(table, BitMap64(seqs))
            raise Damaged(f"sequences {seqs[0]} to {seqs[-1]} in {table.name} are damaged")
        columns = Columns.decode(data)
        if table.broken:
            table.broken = table.broken - BitMap64(columns.seqs)
        return self._keep((table, record), columns)

    def patch(self, table: Table, seq: int) -> Columns | None:
        """The patch that has this message, if one does."""
        for patch in table.patches:
            if seq in patch.seqs:
                if (columns := self._recall(patch.name)) is not None:
                    return columns
                if (data := read_sealed(self._disk, patch.name)) is not None:
                    return self._keep(patch.name, Columns.decode(data))
                self.drop_patch(table, patch)
        return None

    def drop_patch(self, table: Table, patch: Patch) -> None:
        table.patches = [other for other in table.patches if other is not patch]
        self.note_damage(table, patch.seqs)

    def note_damage(self, table: Table, seqs: BitMap64) -> None:
        # A rewrite may be reading the table on another thread, so nothing is changed in place.
        for patch in table.patches:
            seqs = seqs - patch.seqs
        table.broken = table.broken | seqs
        self.flawed[table] = None

    def drop_cache(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def _recall(self, key: tuple[Table, int] | str) -> Columns | None:
        columns = self._cache.get(key)
        if columns is not None:
            self._cache.move_to_end(key)
        return columns

    def _keep(self, key: tuple[Table, int] | str, columns: Columns) -> Columns:
        self._cache[key] = columns
        self._cached_bytes += columns.memory_bytes
        while self._cached_bytes > self._cache_bytes and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].memory_bytes
        return columns
