"""Makes checkpoints durable, and then compacts and removes the files that they no longer need.

Three rules make every step safe against power loss. A manifest is published only after all that it
lists is durable. Memory follows only after the manifest is durable. A file is removed only after
whatever made it needless is durable.
"""

import errno
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product

from pyroaring import BitMap64

from jetray.store.checkpoint.compaction import CompactionPlan
from jetray.store.checkpoint.manifest import (
    MANIFEST,
    CheckpointState,
    Manifest,
    SegmentRow,
    TableRow,
    part_file,
)
from jetray.store.disk.files import INDEX, TAIL, StoreFiles, name_of, parse_name
from jetray.store.disk.tasks import FatalDiskError, Task, TaskQueue
from jetray.store.disk.two_copy_file import TwoCopyFile
from jetray.store.errors import Damaged
from jetray.store.format.records import seal
from jetray.store.limits import INDEX_BYTES_PER_JOB, REWRITES_PER_ROUND, RUNS_PER_JOB, Limits
from jetray.store.log.raft_log import RaftLog
from jetray.store.log.segment import Segment
from jetray.store.messages.live import LiveMessages
from jetray.store.messages.packing import append_run, live_runs
from jetray.store.messages.reader import RunReader
from jetray.store.messages.table import MessageTable


class Checkpointer:
    """Owns the durable checkpoint, and the tasks that write manifests, compact and remove files."""

    def __init__(
        self, files: StoreFiles, log: RaftLog, messages: LiveMessages, limits: Limits
    ) -> None:
        self.durable: CheckpointState | None = None  # the durable one
        self.manifest_files: set[int] = set()  # the files of the durable manifest
        self.manifest_bytes = 0
        self.copies = TwoCopyFile(files.disk, MANIFEST)
        self.tasks = TaskQueue(files)
        self.keep_log_from: int | None = None
        self.waits_for_follower = False
        self.void_runs: dict[int, list[int]] = {}  # by file, where runs that never became live are
        self.lost_parts: set[int] = set()
        self.last_swept: CheckpointState | None = (
            None  # the newest for which no file of an older one was left
        )
        self._files = files
        self._disk = files.disk
        self._log = log
        self._messages = messages
        self._limits = limits
        self._compaction_queued = False
        files.on_unpin = self.schedule_compaction

    @property
    def full(self) -> bool:
        return self._disk.free_bytes() < self._limits.reserve_bytes

    def commit(
        self, cut: CheckpointState | None = None, parts: Mapping[int, bytes] = {}
    ) -> Task[None]:
        """Make `cut` durable, or write the durable one again with the files as they now are."""
        log, messages = self._log, self._messages
        cut = cut or self.durable
        if cut is None:
            return
        yield log.sync
        plan = self._plan(cut)
        base_index = plan.base_index(log.base_index)
        passed = [segment for segment in log.segments if segment.file < cut.anchor]
        segments = [
            *(
                _segment_row(segment, segment.end)
                for segment in passed
                if segment.last_index > base_index
            ),
            _segment_row(log.segments[len(passed)], cut.anchor_offset),
        ]
        terms = log.terms_between(base_index, cut.checkpoint.index)
        yield from self._write_manifest(cut, parts, plan.tables, segments, terms, marks=True)
        log.set_checkpoint(cut.checkpoint.index, cut.anchor)
        log.trim(base_index)
        kept = set(plan.tables)
        messages.set_tables(
            [table for table in messages.tables if table in kept or table.last_seq > cut.last_seq]
        )
        holding = self._in_use()
        self.void_runs = {
            file: offsets for file, offsets in self.void_runs.items() if file in holding
        }

    def install(
        self,
        cut: CheckpointState,
        parts: Mapping[int, bytes],
        tables: list[MessageTable],
        segment: Segment,
    ) -> Task[None]:
        """Replace all of the store with a snapshot. Unlike other tasks, this cannot be given up."""
        log, messages, checkpoint = self._log, self._messages, cut.checkpoint
        try:
            yield self.tasks.sync([segment.name], True)
            rows, terms = (
                [_segment_row(segment, segment.end)],
                [(checkpoint.index, checkpoint.term)],
            )
            yield from self._write_manifest(cut, parts, tables, rows, terms, marks=False)
        except OSError as error:
            raise FatalDiskError(*error.args) from error
        messages.set_tables(tables)
        messages.live, messages.last_seq = cut.live.copy(), cut.last_seq
        messages.erased, messages.purged, messages.stray_copies = {}, {}, {}
        messages.freed_bytes, self.last_swept = 0, None
        messages.reader.drop_cache()
        log.restart_at(segment)
        log.set_checkpoint(checkpoint.index, cut.anchor)
        log.record_loss()

    def schedule_compaction(self) -> None:
        if not self._compaction_queued and not self._files.closed:
            self._compaction_queued = True
            self.tasks.submit(self._compact())

    def _compact(self) -> Task[None]:
        self._compaction_queued = False
        yield from self.remove_garbage()
        cut = self.durable
        if cut is None or self._log.loss is not None:
            return
        plan = self._plan(cut)
        groups = plan.rewrites()[: 1 if self.full else REWRITES_PER_ROUND]
        if not groups and plan.base_index(self._log.base_index) == self._log.base_index:
            return
        try:
            for group in groups:
                yield from self._rewrite(group, cut)
                if self.tasks.has_waiting and len(groups) < REWRITES_PER_ROUND:
                    break  # with no backlog here, a checkpoint is more pressing
            yield from self.commit()
        except OSError as error:
            if error.errno != errno.ENOSPC or isinstance(error, FatalDiskError):
                raise
            yield from self.remove_garbage()
        else:
            self.schedule_compaction()

    def _plan(self, cut: CheckpointState) -> CompactionPlan:
        log, messages = self._log, self._messages
        plan = CompactionPlan(
            cut, messages.tables, log.segments, messages.erased, messages.compress, self._limits
        )
        if not self.full:
            within_reach = self.keep_log_from is not None and self.keep_log_from > log.base_index
            plan.keep_log(self.keep_log_from if within_reach else None)
        self.waits_for_follower = plan.waits_for_follower
        return plan

    def _write_manifest(
        self,
        cut: CheckpointState,
        parts: Mapping[int, bytes],
        tables: Sequence[MessageTable],
        segments: list[SegmentRow],
        terms: list[tuple[int, int]],
        marks: bool,
    ) -> Task[None]:
        """Write new parts and index files, and then publish a manifest that lists them."""
        fresh: list[str] = []
        for file, data in parts.items():
            copies = part_file(self._disk, file)
            yield self.tasks.job(partial(copies.write, copies.names, data))
            fresh += copies.names
        yield from self._write_indexes(tables, cut)
        for table in tables:
            if table.index_file not in self.manifest_files:
                fresh.append(name_of(table.index_file, INDEX))
            if table.packed and table.file not in self.manifest_files:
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
            self.void_runs,
            _dead_at(cut, messages.purged) if marks else {},
            messages.stray_copies if marks else {},
        )
        encoded = manifest.encode()
        yield self.tasks.job(partial(self.copies.write, self.copies.staged, encoded))
        yield self.tasks.sync(fresh + self.copies.staged, bool(fresh))
        try:
            self.copies.publish()
        except OSError as error:
            raise FatalDiskError(*error.args) from error
        yield self.tasks.sync([], True)
        self.durable, self.manifest_files, self.manifest_bytes = cut, manifest.files(), len(encoded)

    def _write_indexes(self, tables: Sequence[MessageTable], cut: CheckpointState) -> Task[None]:
        """Write the indexes that are out of date. Small ones share a job."""
        stale = deque(table for table in tables if table.indexed_count != cut.messages_in(table))
        while stale:
            batch: dict[int, MessageTable] = {}
            bodies: dict[int, bytes] = {}
            size_bytes = 0
            while stale and size_bytes < INDEX_BYTES_PER_JOB:
                file, table = self._files.new_id(), stale.popleft()
                batch[file], bodies[file] = table, table.encode_index(cut.messages_in(table))
                size_bytes += len(bodies[file])
            yield self.tasks.job(partial(self._store_indexes, bodies))
            for file, table in batch.items():
                table.index_file, table.indexed_count = file, cut.messages_in(table)

    def _store_indexes(self, bodies: Mapping[int, bytes]) -> None:
        for file, body in bodies.items():
            self._disk.write(name_of(file, INDEX), 0, seal(body))

    def _rewrite(self, group: list[MessageTable], cut: CheckpointState) -> Task[None]:
        """Put one packed table in the place of `group`, in memory. The next commit records it."""
        messages, packed = self._messages, MessageTable(self._files.new_id(), packed=True)
        packed.compressed = messages.compress
        copied = BitMap64().union(*(table.within(cut.live) for table in group))
        reader = RunReader(self._disk, cache_bytes=0)
        source = messages.view(copied, reader)
        del self._files.pins[source]  # nothing is removed while a task runs
        runs = live_runs(source)
        try:
            while (yield self.tasks.job(partial(self._copy, runs, packed))):
                pass
        except Damaged:
            messages.reader.damaged_tables.update(reader.damaged_tables)
            return
        packed.close()
        cut.live_bytes_by_file[packed.file] = packed.total_bytes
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

    def _copy(self, runs: Iterator[bytes], packed: MessageTable) -> bool:
        before = packed.end
        for run in islice(runs, RUNS_PER_JOB):
            append_run(self._disk, packed, run)
        return packed.end > before

    def remove_garbage(self) -> Task[None]:
        """Remove the files that nothing names. After a loss they are kept for `salvage`."""
        if self._log.loss is not None:
            return
        messages, cut = self._messages, self.durable
        current = self._in_use().union(cut.parts.values() if cut else ())
        needed = current.union(self.manifest_files, *self._files.pins.values())
        garbage = [name for name in self._disk.names() if self._is_garbage(name, needed)]
        gone = {*messages.erased, *messages.purged, *messages.stray_copies} - needed
        if garbage:
            yield self._log.sync
            yield self.tasks.job(partial(self._remove, garbage))
        for file in gone:
            messages.erased.pop(file, None)
            messages.purged.pop(file, None)
            messages.stray_copies.pop(file, None)
        if needed == current:
            self.last_swept = cut
        if any(name in garbage for name in self.copies.names):
            yield self.tasks.sync([], True)  # an unreadable manifest that came back would be a loss

    @property
    def lists_unused_files(self) -> bool:
        """Whether the durable manifest holds on to files that the next would let go."""
        parts = self.durable.parts.values() if self.durable else ()
        return not self.manifest_files <= self._in_use().union(parts)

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
        return name in self.copies.staged or (name in self.copies.names and self.durable is None)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._disk.remove(name)


def _dead_at(cut: CheckpointState, marks: Mapping[int, BitMap64]) -> dict[int, bytes]:
    """Encode the marks of the messages that had been added and removed by the checkpoint.

    Replay marks later messages again. If their entries are lost, other messages get their
    sequences.
    """
    dead = {file: seqs - cut.live for file, seqs in marks.items()}
    for seqs in dead.values():
        if seqs and seqs.max() > cut.last_seq:
            seqs.remove_range(cut.last_seq + 1, seqs.max() + 1)
    return {file: seqs.serialize() for file, seqs in dead.items()}


def _table_row(table: MessageTable, cut: CheckpointState) -> TableRow:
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


def _segment_row(segment: Segment, end: int) -> SegmentRow:
    return SegmentRow(segment.file, segment.first_index, end)
