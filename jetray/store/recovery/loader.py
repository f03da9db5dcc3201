"""Loads a directory into a log and its messages when a store opens, and finds what is missing.

Loading destroys nothing, so the evidence of a loss is found again until a segment's header has
recorded it.
"""

from bisect import bisect_left
from contextlib import suppress

from pyroaring import BitMap64

from jetray.raft.entry import Entry, EntryKind
from jetray.store.checkpoint.checkpointer import Checkpointer
from jetray.store.checkpoint.manifest import CheckpointState, Manifest, TableRow, part_file
from jetray.store.disk.files import (
    INDEX,
    LOG,
    PATCH,
    TAIL,
    StoreFiles,
    ids_of,
    name_of,
    parse_name,
    read,
    read_sealed,
    size_of,
)
from jetray.store.disk.interface import Disk
from jetray.store.errors import Damaged, DataLoss
from jetray.store.format.records import parse_record, scan_records
from jetray.store.format.run import count_messages, decode_head
from jetray.store.log.raft_log import RaftLog
from jetray.store.log.segment import Segment, SegmentHeader
from jetray.store.messages.live import LiveMessages
from jetray.store.messages.patch import Patch
from jetray.store.messages.reader import read_record
from jetray.store.messages.table import MessageTable


class StoreLoader:
    """Fills a new log, messages and upkeep.

    With `forced`, a checkpoint is used even if some of what it names is gone, which `dropped`
    and `parts_dropped` then say.
    """

    def __init__(
        self,
        files: StoreFiles,
        log: RaftLog,
        messages: LiveMessages,
        checkpointer: Checkpointer,
        forced: bool = False,
    ) -> None:
        self.dropped = BitMap64()
        self.parts_dropped = False
        self.needs_rewrite = False  # the manifest, an index or a part should be written again
        self._files = files
        self._disk = files.disk
        self._log = log
        self._messages = messages
        self._checkpointer = checkpointer
        self._forced = forced
        self._names = files.disk.names()
        self._last_seq = 0  # in the sound log
        self._unusable_manifest: Manifest | None = None

    def run(self) -> None:
        numbered = [parsed[0] for parsed in map(parse_name, self._names) if parsed]
        self._files.last_id = max([self._files.last_id, *numbered])
        self._log.tail_mark = max(ids_of(self._names, TAIL), default=0)
        checkpoint_lost = False
        try:
            if (data := self._checkpointer.copies.load(self._names)) is not None:
                self._load_checkpoint(Manifest.decode(data))
                self._checkpointer.manifest_bytes = len(data)
        except Damaged:
            checkpoint_lost = True
        self._load_log(checkpoint_lost)

    def _load_checkpoint(self, manifest: Manifest) -> None:
        log, messages, checkpointer = self._log, self._messages, self._checkpointer
        self._unusable_manifest = manifest
        self._files.last_id = max(self._files.last_id, manifest.last_id)
        self.needs_rewrite = bool(checkpointer.copies.stale)
        parts = {name: file for name, file in manifest.parts.items() if self._check_part(file)}
        live, checkpointer.void_runs = BitMap64.deserialize(manifest.live), manifest.voided
        tables = [table for row in manifest.tables if (table := self._load_table(row, live))]
        self._unusable_manifest = None
        live -= self.dropped
        self._load_patches(tables)
        for table in tables:
            self._check_length(table)
        messages.set_tables(tables)
        messages.live = live.copy()
        messages.last_seq = self._last_seq = manifest.last_seq
        messages.erased, messages.purged = _marks(manifest.erased), _marks(manifest.purged)
        messages.stray_copies = manifest.strays
        index, rows = manifest.checkpoint.index, manifest.segments
        ends = [row.first_index for row in rows[1:]] + [index + 1]
        log.segments = [
            Segment(SegmentHeader(row.file, row.first_index), next_index, row.end)
            for row, next_index in zip(rows, ends, strict=True)
        ]
        log.terms = manifest.terms
        log.last_index = log.synced_index = index
        log.set_checkpoint(index, rows[-1].file)
        known_bytes = {table.file: table.live_bytes for table in tables}
        checkpointer.durable = CheckpointState(
            manifest.checkpoint,
            live,
            manifest.last_seq,
            parts,
            rows[-1].file,
            rows[-1].end,
            known_bytes,
        )
        checkpointer.manifest_files = manifest.files()

    def _check_part(self, file: int) -> bool:
        copies = part_file(self._disk, file)
        try:
            copies.load(copies.names)
        except Damaged:
            if not self._forced:
                raise
            self.parts_dropped = True
            return False
        self.needs_rewrite |= bool(copies.stale)
        return True

    def _load_table(self, row: TableRow, live: BitMap64) -> MessageTable | None:
        table = MessageTable(row.file, row.packed)
        table.compressed = row.compressed
        body = read_sealed(self._disk, name_of(row.index_file, INDEX))
        if body is not None and table.load_index(body):
            table.index_file, table.indexed_count = row.index_file, len(table)
            table.live_bytes = row.live_bytes
            return table
        self.needs_rewrite = True
        voided = set(self._checkpointer.void_runs.get(row.file, ()))
        if not _rebuild_table(self._disk, table, row, voided) and not self._forced:
            raise Damaged(f"{table.name} and its index are both damaged")
        wanted = live.copy()
        wanted.remove_range(0, row.first_seq)
        wanted.remove_range(row.last_seq + 1, live.max() + 1)
        found = wanted & BitMap64(table.seqs)
        self.dropped |= wanted - found
        table.live_bytes = table.bytes_of(found)
        return table

    def _load_patches(self, tables: list[MessageTable]) -> None:
        by_file = {table.file: table for table in tables}
        for name in self._names:
            parsed = parse_name(name)
            if parsed and parsed[1] == PATCH:
                self._files.last_id = max(self._files.last_id, int(name.rpartition(".")[2]))
                if parsed[0] in by_file and (data := read_sealed(self._disk, name)):
                    by_file[parsed[0]].patches.append(Patch(name, data))

    def _check_length(self, table: MessageTable) -> None:
        """Mark as damaged the messages that lie beyond the end of a file that was cut short."""
        size_bytes = size_of(self._disk, table.name)
        if size_bytes >= table.end:
            return
        records = range(table.record_count)
        first = bisect_left(records, size_bytes + 1, key=lambda at: table.record_bounds(at)[1])
        if read_record(self._disk, table, first) is not None:
            first += 1
        if first < table.record_count:
            start = table.position(table.record_seqs(first)[0])
            self._messages.reader.mark_damaged(table, BitMap64(table.seqs[start:]))

    def _load_log(self, checkpoint_lost: bool) -> None:
        log = self._log
        anchor = log.segments[-1].file if log.segments else 0
        files = [file for file in ids_of(self._names, LOG) if file >= anchor]
        opened = {file: found for file in files if (found := Segment.open(self._disk, file))}
        if anchor in opened:
            log.segments[-1].header = opened[anchor].header
            log.segments[-1].header_copy = opened[anchor].header_copy
        self._follow_chain(opened)
        chain = [segment for segment in log.segments if segment.file >= anchor]
        newest = chain[-1].file if chain else 0
        later = [segment for file, segment in opened.items() if file >= newest]
        claimed = max((segment.header.synced_index for segment in later), default=0)
        log.synced_index = max(log.synced_index, min(claimed, log.last_index))
        if self._names:
            self._rewrite_unsynced([segment for segment in chain if segment.file in opened])
        log.loss = chain[-1].header.loss if chain else None
        headless = bool(chain) and newest not in opened
        if checkpoint_lost or headless or claimed > log.last_index or log.tail_mark > newest:
            checkpoint_lost |= not chain and any(map(_follows_checkpoint, opened.values()))
            aside = [file for file in files if file >= newest]
            log.set_loss(
                _merge_losses(log.loss, self._describe_loss(aside, claimed, checkpoint_lost))
            )

    def _follow_chain(self, opened: dict[int, Segment]) -> None:
        log = self._log
        successors: dict[int, Segment] = {}
        for segment in opened.values():  # in order of id, so that the newest wins
            if segment.header.previous or segment.first_index == 1:
                successors[segment.header.previous] = segment
        if not log.segments and (first := successors.get(0)):
            log.segments.append(first)
        while log.segments:
            successor = successors.get(log.segments[-1].file)
            self._read_entries(log.segments[-1], successor.first_index if successor else None)
            if (
                successor is None
                or successor.first_index != log.last_index + 1
                or successor.header.previous_term != log.terms[-1][1]
            ):
                return
            log.segments.append(successor)

    def _read_entries(self, segment: Segment, stop: int | None) -> None:
        log, start = self._log, segment.end
        view, offset, last_run = memoryview(read(self._disk, segment.name, start)), 0, None
        while log.last_index + 1 not in (stop, segment.header.replaced_from):
            record = parse_record(segment.file, view, offset)
            if record is None or record.index != log.last_index + 1:
                break
            offset = record.end
            segment.offsets.append(start + offset)
            entry = Entry(record.index, record.term, EntryKind(record.kind), bytes(record.data))
            log.track(entry)
            if entry.kind == EntryKind.MESSAGES and count_messages(entry.data):
                last_run = entry.data
        if last_run is not None:
            self._last_seq = decode_head(last_run).seqs[-1]

    def _rewrite_unsynced(self, chain: list[Segment]) -> None:
        """Write again the entries that no sync is known to cover.

        A failed sync may have marked their pages clean without writing them.
        """
        log = self._log
        for segment in chain:
            if segment.last_index > log.synced_index:
                start = segment.offsets[max(0, log.synced_index + 1 - segment.offsets_from)]
                data = read(self._disk, segment.name, start, segment.end - start)
                with suppress(OSError):
                    self._disk.write(segment.name, start, data)
        if chain or self._checkpointer.durable:
            log.mark_unsynced([segment.name for segment in chain])

    def _describe_loss(self, aside: list[int], claimed: int, checkpoint_lost: bool) -> DataLoss:
        """Work out where a loss ends, from the records that survive in the files `aside`."""
        last_index, last_seq = claimed, 0
        if self._unusable_manifest is not None:
            last_index, last_seq = (
                max(claimed, self._unusable_manifest.checkpoint.index),
                self._unusable_manifest.last_seq,
            )
        for file in reversed(aside):
            last_run = None
            for record in scan_records(file, read(self._disk, name_of(file, LOG))):
                if record.index > self._log.last_index:
                    last_index = max(last_index, record.index)
                    if record.kind == EntryKind.MESSAGES and count_messages(record.data):
                        last_run = record.data
            if last_run is not None:
                last_seq = max(last_seq, decode_head(last_run).seqs[-1])
                break
        first_index, first_seq = self._log.last_index + 1, self._last_seq + 1
        return DataLoss(first_index, last_index, first_seq, last_seq, checkpoint_lost)


def _marks(stored: dict[int, bytes]) -> dict[int, BitMap64]:
    return {file: seqs for file, data in stored.items() if (seqs := BitMap64.deserialize(data))}


def _follows_checkpoint(segment: Segment) -> bool:
    return segment.first_index > 1


def _merge_losses(earlier: DataLoss | None, loss: DataLoss) -> DataLoss:
    if earlier is None:
        return loss
    return DataLoss(
        min(earlier.first_index, loss.first_index),
        max(earlier.last_index, loss.last_index),
        min(earlier.first_seq, loss.first_seq),
        max(earlier.last_seq, loss.last_seq),
        earlier.checkpoint or loss.checkpoint,
    )


def _rebuild_table(disk: Disk, table: MessageTable, row: TableRow, voided: set[int]) -> bool:
    """Fill a table from its file. False if any record that it may have had is unreadable."""
    expected, whole = row.first_offset, True
    for record in scan_records(table.file, read(disk, table.name)):
        if row.first_offset <= record.offset <= row.last_offset:
            whole &= record.offset == expected
            expected = record.end
            has_messages = record.kind == EntryKind.MESSAGES and count_messages(record.data)
            if has_messages and record.offset not in voided:
                table.add(decode_head(record.data), record.offset, record.end)
    table.close()
    return whole and expected > row.last_offset
