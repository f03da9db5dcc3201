"""Makes checkpoints durable, and then frees the files that they no longer need.

Three rules make every step safe against power loss. A manifest is published only after all that it
names is durable. Memory follows only after the manifest is durable. A file is removed only after
whatever made it needless is durable.
"""

import errno
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product

from pyroaring import BitMap64

from jetray.store.damage import Damaged
from jetray.store.files import INDEX, TAIL, Files, name_of, parse_name
from jetray.store.limits import INDEX_BYTES_PER_JOB, REWRITES_PER_ROUND, RUNS_PER_JOB, Limits
from jetray.store.log import Log
from jetray.store.manifest import MANIFEST, Cut, Manifest, SegmentRow, TableRow, part_twin
from jetray.store.messages import Messages
from jetray.store.packer import live_runs, pack
from jetray.store.reader import Reader
from jetray.store.reclaim import Plan
from jetray.store.records import seal
from jetray.store.segment import Segment
from jetray.store.table import Table
from jetray.store.tasks import Fatal, Task, Tasks
from jetray.store.twin import Twin


class Upkeep:
    def __init__(self, files: Files, log: Log, messages: Messages, limits: Limits) -> None:
        self.cut: Cut | None = None  # the durable one
        self.named: set[int] = set()  # the files of the durable manifest
        self.manifest_bytes = 0
        self.twin = Twin(files.disk, MANIFEST)
        self.tasks = Tasks(files)
        self.keep_from: int | None = None
        self.waits_for_follower = False
        self.voided: dict[int, list[int]] = {}  # by file, where runs that never became live are
        self.lost_parts: set[int] = set()
        self.swept: Cut | None = None  # the newest for which no file of an older one was left
        self._files = files
        self._disk = files.disk
        self._log = log
        self._messages = messages
        self._limits = limits
        self._reclaim_queued = False
        files.on_unpin = self.reclaim_soon

    @property
    def full(self) -> bool:
        return self._disk.free_bytes() < self._limits.reserve_bytes

    def commit(self, cut: Cut | None = None, parts: Mapping[int, bytes] = {}) -> Task[None]:
        """Make `cut` durable, or write the durable one again with the files as they now are."""
        log, messages = self._log, self._messages
        cut = cut or self.cut
        if cut is None:
            return
        yield log.sync
        plan = self._plan(cut)
        base_index = plan.base_index(log.base_index)
        passed = [segment for segment in log.segments if segment.file < cut.anchor]
        segments = [
            *(_row(segment, segment.end) for segment in passed if segment.last_index > base_index),
            _row(log.segments[len(passed)], cut.anchor_offset),
        ]
        terms = log.terms_between(base_index, cut.checkpoint.index)
        yield from self._write(cut, parts, plan.tables, segments, terms, marks=True)
        log.checkpointed(cut.checkpoint.index, cut.anchor)
        log.trim(base_index)
        kept = set(plan.tables)
        messages.set_tables(
            [table for table in messages.tables if table in kept or table.last_seq > cut.last_seq]
        )
        holding = self._in_use()
        self.voided = {file: offsets for file, offsets in self.voided.items() if file in holding}

    def install(
        self, cut: Cut, parts: Mapping[int, bytes], tables: list[Table], segment: Segment
    ) -> Task[None]:
        """Replace everything. Unlike other tasks, this cannot be given up."""
        log, messages, checkpoint = self._log, self._messages, cut.checkpoint
        try:
            yield self.tasks.sync([segment.name], True)
            rows, terms = [_row(segment, segment.end)], [(checkpoint.index, checkpoint.term)]
            yield from self._write(cut, parts, tables, rows, terms, marks=False)
        except OSError as error:
            raise Fatal(*error.args) from error
        messages.set_tables(tables)
        messages.live, messages.last_seq = cut.live.copy(), cut.last_seq
        messages.erased, messages.purged, messages.strays = {}, {}, {}
        messages.freed_bytes, self.swept = 0, None
        messages.reader.drop_cache()
        log.restart_at(segment)
        log.checkpointed(checkpoint.index, cut.anchor)
        log.record_loss()

    def reclaim_soon(self) -> None:
        if not self._reclaim_queued and not self._files.closed:
            self._reclaim_queued = True
            self.tasks.submit(self._reclaim())

    def _reclaim(self) -> Task[None]:
        self._reclaim_queued = False
        yield from self.sweep()
        cut = self.cut
        if cut is None or self._log.loss is not None:
            return
        plan = self._plan(cut)
        groups = plan.rewrites()[: 1 if self.full else REWRITES_PER_ROUND]
        if not groups and plan.base_index(self._log.base_index) == self._log.base_index:
            return
        try:
            for group in groups:
                yield from self._rewrite(group, cut)
                if self.tasks.wanted and len(groups) < REWRITES_PER_ROUND:
                    break  # with no backlog here, a checkpoint is more pressing
            yield from self.commit()
        except OSError as error:
            if error.errno != errno.ENOSPC or isinstance(error, Fatal):
                raise
            yield from self.sweep()
        else:
            self.reclaim_soon()

    def _plan(self, cut: Cut) -> Plan:
        log, messages = self._log, self._messages
        plan = Plan(
            cut, messages.tables, log.segments, messages.erased, messages.compress, self._limits
        )
        if not self.full:
            within_reach = self.keep_from is not None and self.keep_from > log.base_index
            plan.hold(self.keep_from if within_reach else None)
        self.waits_for_follower = plan.waits_for_follower
        return plan

    def _write(
        self,
        cut: Cut,
        parts: Mapping[int, bytes],
        tables: Sequence[Table],
        segments: list[SegmentRow],
        terms: list[tuple[int, int]],
        marks: bool,
    ) -> Task[None]:
        """`marks` says whether to record which files hold messages that must leave the disk."""
        fresh: list[str] = []
        for file, data in parts.items():
            twin = part_twin(self._disk, file)
            yield self.tasks.job(partial(twin.write, twin.names, data))
            fresh += twin.names
        yield from self._write_indexes(tables, cut)
        for table in tables:
            if table.index_file not in self.named:
                fresh.append(name_of(table.index_file, INDEX))
            if table.packed and table.file not in self.named:
                fresh.append(table.name)
        messages = self._messages
        manifest = Manifest(
            cut.checkpoint,
            cut.live.serialize(),
            cut.last_seq,
            cut.parts,
            [_table_row(table, cut) for table in tables],
            segments,
            terms,
            _dead_at(cut, messages.erased) if marks else {},
            self._files.last_id,
            self.voided,
            _dead_at(cut, messages.purged) if marks else {},
            messages.strays if marks else {},
        )
        encoded = manifest.encode()
        yield self.tasks.job(partial(self.twin.write, self.twin.staged, encoded))
        yield self.tasks.sync(fresh + self.twin.staged, bool(fresh))
        try:
            self.twin.publish()
        except OSError as error:
            raise Fatal(*error.args) from error
        yield self.tasks.sync([], True)
        self.cut, self.named, self.manifest_bytes = cut, manifest.files(), len(encoded)

    def _write_indexes(self, tables: Sequence[Table], cut: Cut) -> Task[None]:
        """Write the indexes that are out of date. Small ones share a job."""
        stale = deque(table for table in tables if table.indexed != cut.messages_in(table))
        while stale:
            batch: dict[int, Table] = {}
            bodies: dict[int, bytes] = {}
            size_bytes = 0
            while stale and size_bytes < INDEX_BYTES_PER_JOB:
                file, table = self._files.new_id(), stale.popleft()
                batch[file], bodies[file] = table, table.dump(cut.messages_in(table))
                size_bytes += len(bodies[file])
            yield self.tasks.job(partial(self._store_indexes, bodies))
            for file, table in batch.items():
                table.index_file, table.indexed = file, cut.messages_in(table)

    def _store_indexes(self, bodies: Mapping[int, bytes]) -> None:
        for file, body in bodies.items():
            self._disk.write(name_of(file, INDEX), 0, seal(body))

    def _rewrite(self, group: list[Table], cut: Cut) -> Task[None]:
        """Put one packed table in the place of `group`, in memory. The next commit records it."""
        messages, packed = self._messages, Table(self._files.new_id(), packed=True)
        packed.compressed = messages.compress
        copied = BitMap64().union(*(table.within(cut.live) for table in group))
        reader = Reader(self._disk, cache_bytes=0)
        source = messages.view(copied, reader)
        del self._files.pins[source]  # nothing is removed while a task runs
        runs = live_runs(source)
        try:
            while (yield self.tasks.job(partial(self._copy, runs, packed))):
                pass
        except Damaged:
            messages.reader.flawed.update(reader.flawed)
            return
        packed.close()
        cut.known_bytes[packed.file] = packed.total_bytes
        packed.live_bytes = sum(table.live_bytes for table in group)
        for table, marks in product(group, (messages.erased, messages.purged)):
            if seqs := marks.get(table.file, BitMap64()) & copied:
                marks.setdefault(packed.file, BitMap64()).update(seqs)
        # Were these segments kept for a follower, they would hold copies that no erasure finds.
        files = {table.file for table in group}
        ends = [segment.last_index for segment in self._log.segments if segment.file in files]
        self._log.trim(max(ends, default=0))
        first, last = messages.tables.index(group[0]), messages.tables.index(group[-1])
        messages.set_tables([*messages.tables[:first], packed, *messages.tables[last + 1 :]])

    def _copy(self, runs: Iterator[bytes], packed: Table) -> bool:
        before = packed.end
        for run in islice(runs, RUNS_PER_JOB):
            pack(self._disk, packed, run)
        return packed.end > before

    def sweep(self) -> Task[None]:
        """Remove the files that nothing names. After a loss they are kept for `salvage`."""
        if self._log.loss is not None:
            return
        messages, cut = self._messages, self.cut
        current = self._in_use().union(cut.parts.values() if cut else ())
        needed = current.union(self.named, *self._files.pins.values())
        garbage = [name for name in self._disk.names() if self._is_garbage(name, needed)]
        gone = {*messages.erased, *messages.purged, *messages.strays} - needed
        if garbage:
            yield self._log.sync
            yield self.tasks.job(partial(self._remove, garbage))
        for file in gone:
            messages.erased.pop(file, None)
            messages.purged.pop(file, None)
            messages.strays.pop(file, None)
        if needed == current:
            self.swept = cut
        if any(name in garbage for name in self.twin.names):
            yield self.tasks.sync([], True)  # an unreadable manifest that came back would be a loss

    @property
    def names_unused_files(self) -> bool:
        """Whether the durable manifest holds on to files that the next would let go."""
        parts = self.cut.parts.values() if self.cut else ()
        return not self.named <= self._in_use().union(parts)

    def _in_use(self) -> set[int]:
        tables = self._messages.tables
        return {
            *(segment.file for segment in self._log.segments),
            *(table.file for table in tables),
            *(table.index_file for table in tables),
        }

    def _is_garbage(self, name: str, needed: set[int]) -> bool:
        if parsed := parse_name(name):
            file, kind = parsed
            return file < self._log.tail_mark if kind == TAIL else file not in needed
        return name in self.twin.staged or (name in self.twin.names and self.cut is None)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._disk.remove(name)


def _dead_at(cut: Cut, marks: Mapping[int, BitMap64]) -> dict[int, bytes]:
    """Replay marks later messages again. If their entries are lost, others get their sequences."""
    dead = {file: seqs - cut.live for file, seqs in marks.items()}
    for seqs in dead.values():
        if seqs and seqs.max() > cut.last_seq:
            seqs.remove_range(cut.last_seq + 1, seqs.max() + 1)
    return {file: seqs.serialize() for file, seqs in dead.items()}


def _table_row(table: Table, cut: Cut) -> TableRow:
    last = cut.messages_in(table) - 1
    return TableRow(
        table.file,
        table.packed,
        table.index_file,
        cut.live_bytes(table),
        table.first_seq,
        table.seqs[last],
        table.record_bounds(0)[0],
        table.record_bounds(table.record_at(last))[0],
        table.compressed,
    )


def _row(segment: Segment, end: int) -> SegmentRow:
    return SegmentRow(segment.file, segment.first_index, end)
