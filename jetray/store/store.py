"""`Store`: one replica's log, checkpoint and messages, on one disk.

No callback runs within a call, nor after the store has closed or failed.
"""

import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec.structs import replace
from pyroaring import BitMap64

from jetray.raft.entry import Entry
from jetray.store.checkpoint.checkpointer import Checkpointer
from jetray.store.checkpoint.compaction import reclaimable_bytes
from jetray.store.checkpoint.erasure import fully_erased, mark_stray_copies, needs_checkpoint
from jetray.store.checkpoint.manifest import Checkpoint, CheckpointState, read_part
from jetray.store.checkpoint.snapshot import SnapshotInstaller, SnapshotReader
from jetray.store.disk.files import StoreFiles
from jetray.store.disk.interface import Disk
from jetray.store.disk.tasks import Task
from jetray.store.errors import DataLoss
from jetray.store.limits import MEMORY_LIMITS, Limits
from jetray.store.log.raft_log import RaftLog
from jetray.store.messages.live import LiveMessages
from jetray.store.messages.reader import RunReader
from jetray.store.recovery.loader import StoreLoader
from jetray.store.recovery.repair import Scrubber, apply_copies, export_copies
from jetray.store.recovery.salvage import Salvage, find_unreadable

__all__ = ["MEMORY_LIMITS", "Checkpoint", "Limits", "SnapshotInstaller", "SnapshotReader", "Store"]

Done = Callable[[], None]

_DEFAULT_LIMITS = Limits()
_SEGMENTS_PER_CHECKPOINT = 16  # each restart and each conflict adds one to the tail
_MANIFEST_BYTES_PER_ENTRY = 256  # writing this much takes as long as replaying an entry


class Store:
    """The replica driver's interface to storage. Creating one loads what the disk holds.

    `failed` is called for a failed sync or background job, and the store is then closed.
    """

    def __init__(
        self, disk: Disk, failed: Callable[[OSError], None], limits: Limits = _DEFAULT_LIMITS
    ) -> None:
        self._disk = disk
        self._failed = failed
        self._limits = limits
        self._open(forced=False)

    def _open(self, forced: bool) -> StoreLoader:
        files = self._files = StoreFiles(self._disk, self._failed)
        log = self._log = RaftLog(files, self._limits)
        self.messages = LiveMessages(
            files, RunReader(self._disk, self._limits.cache_bytes), log.mark_applied
        )
        checkpointer = self._checkpointer = Checkpointer(files, log, self.messages, self._limits)
        self._scrubber = Scrubber(files, log, self.messages, checkpointer)
        self._saving = 0
        self._salvaging = False
        self._needs_another_checkpoint = (
            False  # the last checkpoint stopped inside a segment that should go
        )
        recovery = StoreLoader(files, log, self.messages, checkpointer, forced)
        recovery.run()
        if recovery.needs_rewrite and checkpointer.durable is not None and not forced:
            checkpointer.tasks.submit(checkpointer.commit())
            checkpointer.tasks.submit(self._scrubber.check_checkpoint())
        if files.last_id and not forced:
            checkpointer.schedule_compaction()
        return recovery

    def close(self) -> None:
        self._files.closed = True

    def on_idle(self) -> None:
        """Call when writes have paused: frees memory, and finishes what was put off."""
        self._log.drop_cache()
        self.messages.reader.drop_cache()
        if not self._log.is_synced:
            self._log.sync(lambda: None)
        if self._checkpointer.waits_for_follower:
            self._checkpointer.schedule_compaction()
        if (
            self._needs_another_checkpoint
            or self.messages.freed_bytes > self._limits.segment_bytes // 16
        ):
            self._needs_another_checkpoint, self.messages.wants_checkpoint = False, True

    # The log

    @property
    def base_index(self) -> int:
        """The index just before the first readable entry. It is never above the checkpoint."""
        return self._log.base_index

    @property
    def last_index(self) -> int:
        return self._log.last_index

    @property
    def synced_index(self) -> int:
        """The last index known to be durable. It may be below `last_index` on opening, too."""
        return self._log.synced_index

    @property
    def full(self) -> bool:
        """Whether the disk is so full that its space should go only to deletes and compaction."""
        return self._checkpointer.full

    def term_at(self, index: int) -> int:
        return self._log.term_at(index)

    def entries(self, start: int, stop: int, max_bytes: int) -> list[Entry]:
        """Some of the entries from `start` to just before `stop`, and at least one.

        Raises `Damaged`, having moved the base past the entry unless it is above the checkpoint.
        """
        return self._log.entries(start, stop, max_bytes)

    def membership_entries(self) -> list[Entry]:
        """Return the membership entries above the checkpoint."""
        return list(self._log.membership_entries)

    def append(self, entries: Sequence[Entry]) -> None:
        """Append entries. After an `OSError` none is appended, but a crash may bring them back."""
        self._log.append(entries)

    def truncate(self, from_index: int) -> None:
        """Drop the entries from an index on. The next sync makes that durable."""
        self._log.truncate(from_index)

    def sync(self, done: Done) -> None:
        if self._salvaging:
            self._checkpointer.tasks.submit(self._synced(), done)
        else:
            self._log.sync(done)

    def keep_log_from(self, index: int | None) -> None:
        """Keep the log from here, while that costs under `keep_log_bytes` or the live bytes."""
        moved, self._checkpointer.keep_log_from = index != self._checkpointer.keep_log_from, index
        if moved and self.waits_for_follower:
            self._checkpointer.schedule_compaction()

    @property
    def waits_for_follower(self) -> bool:
        """Whether dead log is being kept only because of `keep_log_from`."""
        return self._checkpointer.waits_for_follower

    # Checkpoints

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The newest durable checkpoint."""
        return self._checkpointer.durable.checkpoint if self._checkpointer.durable else None

    def read_parts(self) -> dict[str, bytes]:
        parts = self._checkpointer.durable.parts if self._checkpointer.durable else {}
        return {name: read_part(self._disk, file) for name, file in parts.items()}

    @property
    def checkpoint_due(self) -> bool:
        log, limits, messages, checkpointer = (
            self._log,
            self._limits,
            self.messages,
            self._checkpointer,
        )
        if self._saving or log.frozen:
            return False
        cost_bytes, freed_bytes = checkpointer.manifest_bytes, messages.freed_bytes
        segments, anchor = log.segments, checkpointer.durable.anchor if checkpointer.durable else 0
        return (
            messages.wants_checkpoint
            or log.replay_bytes >= max(limits.checkpoint_bytes, 4 * cost_bytes)
            or log.replay_entries
            >= max(limits.checkpoint_entries, cost_bytes // _MANIFEST_BYTES_PER_ENTRY)
            or freed_bytes >= max(limits.segment_bytes, 4 * cost_bytes)
            or (freed_bytes > limits.segment_bytes // 256 and checkpointer.full)
            or (
                log.replay_entries > 0
                and len(segments) > _SEGMENTS_PER_CHECKPOINT
                and segments[-_SEGMENTS_PER_CHECKPOINT].file > anchor
            )
            or (
                freed_bytes > 0
                and bool(messages.reader.damaged_tables)
                and self._holds_dead_damage()
            )
        )

    def save_checkpoint(
        self, checkpoint: Checkpoint, parts: Mapping[str, Callable[[], bytes]], done: Done
    ) -> None:
        """Make a checkpoint durable, and then call `done`. `messages` must be as at its index.

        A part is encoded only if the last checkpoint has none of that name. If the disk is full,
        `done` runs with the checkpoint unsaved.
        """
        log, messages, checkpointer = self._log, self.messages, self._checkpointer
        if log.frozen or not log.checkpoint_index <= checkpoint.index <= log.last_index:
            raise ValueError(f"a checkpoint cannot be saved at entry {checkpoint.index}")
        log.replay_bytes = log.replay_entries = messages.freed_bytes = 0
        messages.wants_checkpoint = False
        try:
            log.record_loss()
            if self._is_reclaimable(log.segments[-1].file, log.segments[-1].end):
                with _ignoring_full_disk():
                    log.roll()
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            return checkpointer.tasks.submit(self._synced(), done)
        # A save in flight may drop any part of the durable checkpoint.
        known = checkpointer.durable.parts if checkpointer.durable and not self._saving else {}
        files, fresh = {}, {}
        for name, make in parts.items():
            if name in known and known[name] not in checkpointer.lost_parts:
                files[name] = known[name]
            else:
                files[name] = self._files.new_id()
                fresh[files[name]] = make()
        for file, offset, _ in log.pop_void_entries(checkpoint.index):
            checkpointer.void_runs.setdefault(file, []).append(offset)
        mark_stray_copies(log, messages, checkpointer)
        messages.live.run_optimize()
        anchor, offset = log.anchor_after(checkpoint.index)
        known_bytes = {table.file: table.live_bytes for table in messages.tables}
        cut = CheckpointState(
            checkpoint, messages.live.copy(), messages.last_seq, files, anchor, offset, known_bytes
        )
        advanced = checkpoint.index > log.checkpoint_index
        self._needs_another_checkpoint = advanced and self._is_reclaimable(anchor, offset)
        self._saving += 1

        def saved() -> None:
            self._saving -= 1
            checkpointer.schedule_compaction()
            done()

        checkpointer.tasks.submit(checkpointer.commit(cut, fresh), saved)

    def _is_reclaimable(self, file: int, size_bytes: int) -> bool:
        """Whether compaction would drop or rewrite a segment once a checkpoint had passed it."""
        messages, weight = self.messages, 0
        if messages.tables and (table := messages.tables[-1]).file == file:
            if table.patches or table.damaged:
                return True
            weight = table.disk_bytes(table.count_in(messages.live), table.live_bytes)
        worth_bytes = max(self._limits.segment_bytes // 256, 256)
        return file in messages.erased or (
            size_bytes > worth_bytes and reclaimable_bytes(size_bytes, weight, self._limits) > 0
        )

    def _holds_dead_damage(self) -> bool:
        """Whether a damaged message is live in the checkpoint, but has been removed since.

        Nobody repairs a removed message, but a snapshot needs all that the checkpoint has.
        """
        cut = self._checkpointer.durable
        return cut is not None and not self.messages.all_damaged() & cut.live <= self.messages.live

    # Erasure

    def erase_purged(self) -> int:
        """Begin to replace each file that holds a purged message. Returns the bytes to copy."""
        messages = self.messages
        purged, messages.purged = messages.purged, {}
        for file, seqs in purged.items():
            messages.erased.setdefault(file, BitMap64()).update(seqs)
        messages.wants_checkpoint = True
        return sum(table.live_bytes for table in messages.tables if table.file in purged)

    def continue_erasing(self) -> None:
        """Take the next step towards replacing the files that hold erased messages.

        Call it now and then while any are left. A checkpoint may become due.
        """
        if self._checkpointer.tasks.busy or self._log.loss is not None:
            return
        if needs_checkpoint(self._log, self.messages, self._checkpointer):
            self.messages.wants_checkpoint = True
        else:
            self._checkpointer.schedule_compaction()

    def fully_erased(self, seqs: BitMap64) -> BitMap64:
        """Return those of these erased messages of which nothing is left in any file."""
        return fully_erased(seqs, self.messages, self._checkpointer)

    # Damage

    @property
    def loss(self) -> DataLoss | None:
        """What was lost of the checkpoint or above it. It is durable until cleared."""
        return self._log.loss

    def clear_loss(self) -> None:
        """Declare the log intact again. After the next sync, the files kept as evidence are
        removed.
        """
        if self._log.loss is not None:
            self._log.set_loss(None)
            with _ignoring_full_disk():
                self._log.record_loss()
            self._checkpointer.schedule_compaction()

    def salvage(self, done: Done | None = None) -> DataLoss | None:
        """Go on with whatever is readable, and return what is lost for good, if anything.

        Call it before replaying the log. `checkpoint` and `messages` may change, so any machine
        must be made anew. All is durable when `done` runs, or that of a later `sync`.
        """
        loss, dropped, parts_dropped = self.loss, BitMap64(), False
        if loss is not None and loss.checkpoint and self.checkpoint is None:
            self.close()
            recovery = self._open(forced=True)
            loss, dropped, parts_dropped = self.loss, recovery.dropped, recovery.parts_dropped
        log, messages, checkpointer = self._log, self.messages, self._checkpointer
        lost = loss and Salvage(self._disk, log, loss, checkpointer.durable is not None).run()
        damaged = find_unreadable(self._disk, messages)
        messages.remove_many(damaged)
        dropped |= damaged
        if dropped or parts_dropped:
            # A peer that replayed the older entries would get what the checkpoint no longer has.
            log.trim(log.checkpoint_index)
        if parts_dropped:
            lost = lost or DataLoss(log.last_index + 1, 0, messages.last_seq + 1, 0)
            lost = replace(lost, checkpoint=True)
        self._salvaging = True

        def salvaged() -> None:
            self._salvaging = False
            if done is not None:
                done()

        checkpointer.tasks.submit(self._drop_from_checkpoint(dropped), salvaged)
        self.clear_loss()
        if not dropped:
            return lost
        lost = lost or DataLoss(log.last_index + 1, 0, dropped.min(), dropped.max())
        open_ended = lost.last_seq < lost.first_seq
        last_seq = 0 if open_ended else max(lost.last_seq, dropped.max())
        return replace(lost, first_seq=min(lost.first_seq, dropped.min()), last_seq=last_seq)

    def _drop_from_checkpoint(self, seqs: BitMap64) -> Task[None]:
        if (cut := self._checkpointer.durable) is not None:
            known_bytes = dict(cut.live_bytes_by_file)
            for table in self.messages.tables:
                if table.count_in(seqs):
                    known_bytes.pop(table.file, None)
            smaller = replace(cut, live=cut.live - seqs, live_bytes_by_file=known_bytes)
            yield from self._checkpointer.commit(smaller)
        yield from self._synced()
        yield from self._checkpointer.remove_garbage()

    def _synced(self) -> Task[None]:
        yield self._log.sync

    @property
    def may_have_damage(self) -> bool:
        """Whether `damaged` could hold anything. This is far quicker than computing it."""
        return bool(self.messages.reader.damaged_tables)

    @property
    def damaged(self) -> BitMap64:
        """The live sequences that need `repair`, as far as reads and `scrub` have found them."""
        return self.messages.damaged

    def export_copies(self, seqs: BitMap64, max_bytes: int) -> bytes:
        """Good copies of the first of `seqs` that this replica has, for a peer's `repair`."""
        return export_copies(self.messages, seqs, max_bytes)

    def repair(self, data: bytes) -> None:
        """Patch damaged messages with the copies from a peer's `export_copies`."""
        apply_copies(self._files, self.messages, self._checkpointer, data)

    def scrub(self, max_bytes: int) -> None:
        """Check the next slice of what is stored, unless there is other work in hand."""
        if self._log.segments and not self._checkpointer.tasks.busy:
            self._checkpointer.tasks.submit(self._scrubber.step(max_bytes))

    # Snapshots

    def open_snapshot(self) -> SnapshotReader:
        if self._checkpointer.durable is None:
            raise ValueError("there is no checkpoint to send")
        return SnapshotReader(
            self._files, self.messages, self._checkpointer, self._checkpointer.durable
        )

    def begin_install(self) -> SnapshotInstaller:
        return SnapshotInstaller(self._files, self._log, self._checkpointer, self._limits)


@contextmanager
def _ignoring_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
