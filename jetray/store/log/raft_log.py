"""The Raft log, as a chain of segments.

Only a segment that this process created is appended to, and only at its end. A conflict, a failed
write and a restart each begin a new segment, which names the one it continues. So whichever writes
a power loss keeps, the chain reads as a prefix of a log that this replica once had.
"""

import errno
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from operator import attrgetter, itemgetter
from typing import Final

from msgspec.structs import replace

from jetray.raft.entry import Entry, EntryKind
from jetray.store import limits
from jetray.store.disk.files import TAIL, StoreFiles, name_of, read
from jetray.store.errors import Damaged, DataLoss
from jetray.store.format.records import RECORD_HEADER_BYTES, parse_record, record_header
from jetray.store.format.run import count_messages
from jetray.store.log.segment import HEADER_BYTES, Segment, SegmentHeader, encode_header

_FIRST_INDEX = attrgetter("first_index")
_INDEX = itemgetter(0)
_KINDS = {kind.value: kind for kind in EntryKind}
_MESSAGES: Final = EntryKind.MESSAGES
_MEMBERS: Final = EntryKind.MEMBERS
_PAGE_BYTES: Final = 4096
_SEGMENTS_WITH_OFFSETS = 4


class _PendingSync:
    def __init__(self, index: int) -> None:
        self.index = index  # the last that it will make durable; a truncation lowers it


class SegmentedLog:
    """Appends, truncates, syncs and reads Raft entries, and keeps the newest ones in memory."""

    def __init__(self, files: StoreFiles, limits: limits.Limits) -> None:
        self.segments: list[Segment] = []
        self.terms = [(0, 0)]  # the base, and then the first index of each later term
        self.last_index = 0
        self.synced_index = 0
        self.checkpoint_index = 0
        self.membership_entries: list[Entry] = []
        self.loss: DataLoss | None = None
        self._loss_unrecorded = False  # the newest segment's header does not yet agree with `loss`
        self.leading = False  # whether the entries that are appended are this replica's own
        self.frozen = False  # while a snapshot is replacing it
        self.tail_mark = 0  # the newest segment known to have been synced
        self.replay_bytes = 0  # these two have been appended since a checkpoint was last begun
        self.replay_entries = 0
        self._files = files
        self._disk = files.disk
        self._limits = limits
        self._anchor = 0  # the segment in which the durable checkpoint's tail begins
        self._open: Segment | None = None
        self._open_messages = 0
        self._zeroed_end = 0
        # The segments that may have zeros after their last record, and where that record ends.
        self._padded: dict[Segment, int] = {}
        self._unpadded_end = 0  # the open segment's end when its zeros were last dropped
        self._dirty: dict[str, None] = {}
        self._directory_dirty = False
        self._syncs: list[_PendingSync] = []
        self._recent: list[Entry] = []
        self._recent_bytes = 0
        self._replaced: dict[Segment, int] = {}  # by truncations since the last sync began
        self._cut_short: set[int] = set()  # files loaded with damaged or torn bytes after their end
        self._unapplied: set[int] = set()  # the entries with messages that have not become live
        self._last_scanned: Segment | None = None

    @property
    def base_index(self) -> int:
        return self.terms[0][0]

    @property
    def is_synced(self) -> bool:
        return not self._dirty and not self._directory_dirty

    def term_at(self, index: int) -> int:
        terms = self.terms
        if not terms[0][0] <= index <= self.last_index:
            raise IndexError(f"{index} is outside the log, {terms[0][0]} to {self.last_index}")
        if index >= terms[-1][0]:
            return terms[-1][1]
        return terms[bisect_right(terms, index, key=_INDEX) - 1][1]

    def terms_between(self, base_index: int, last_index: int) -> list[tuple[int, int]]:
        """Return the part of `terms` that describes a log with this base and last index."""
        later = [term for term in self.terms if base_index < term[0] <= last_index]
        return [(base_index, self.term_at(base_index)), *later]

    def mark_applied(self, index: int) -> tuple[int, int, int]:
        """Record that an entry above the checkpoint is applied. Return its file, start and end."""
        if not self.checkpoint_index < index <= self.last_index:
            raise IndexError(f"entry {index} is not in the log above the checkpoint")
        self._unapplied.discard(index)
        segment = self._segment_of(index)
        place = index - segment.offsets_from
        return segment.file, segment.offsets[place], segment.offsets[place + 1]

    def pop_void_entries(self, through_index: int) -> list[tuple[int, int, int]]:
        """Return the file, start and end of each void entry up to an index, and forget them.

        An entry is void if it holds messages that the state machine did not add when it applied the
        entry.
        """
        void = sorted(index for index in self._unapplied if index <= through_index)
        return list(map(self.mark_applied, void))

    def abandoned_files(self) -> list[int]:
        """Return the segments that hold bytes after their last entry: truncated, or unreadable."""
        return [
            each.file
            for each in self.segments
            if each.header.replaced_from is not None or each.file in self._cut_short
        ]

    def entries(self, start: int, stop: int, max_bytes: int) -> list[Entry]:
        stop = min(stop, self.last_index + 1)
        if not self.terms[0][0] < start < stop:
            raise IndexError(f"{start} is outside the log, {self.base_index} to {stop - 1}")
        skip = len(self._recent) - (self.last_index + 1 - start)
        if skip < 0:
            return self.read(start, stop, max_bytes)
        found: list[Entry] = []
        for entry in self._recent[skip : skip + stop - start]:
            max_bytes -= RECORD_HEADER_BYTES + len(entry.data)
            if max_bytes < 0 and found:
                break
            found.append(entry)
        return found

    def read(self, start: int, stop: int, max_bytes: int) -> list[Entry]:
        """Read entries from the disk, out of one segment. Raises `Damaged`."""
        segment = self._segment_of(start)
        if start < segment.offsets_from:
            self._last_scanned = segment
            try:
                segment.find_offsets(self._disk)
            except Damaged:
                self.trim(segment.offsets_from - 1)
                raise
        offsets, first = segment.offsets, start - segment.offsets_from
        fitting = bisect_right(offsets, offsets[first] + max_bytes) - 1
        end = max(first + 1, min(fitting, stop - segment.offsets_from))
        size_bytes = offsets[end] - offsets[first]
        view = memoryview(read(self._disk, segment.name, offsets[first], size_bytes))
        found: list[Entry] = []
        offset = 0
        for index in range(start, start + end - first):
            record = parse_record(segment.file, view, offset)
            if record is None or record.index != index:
                if found:
                    break
                if index <= self.checkpoint_index:
                    self.trim(index)
                raise Damaged(f"entry {index} in {segment.name} is damaged")
            found.append(Entry(index, record.term, _KINDS[record.kind], bytes(record.data)))
            offset = record.end
        return found

    def append(self, entries: list[Entry]) -> None:
        if not entries:
            return
        segment = self._open
        if (
            segment is None
            or self._open_messages >= limits.SEGMENT_MESSAGES
            or segment.offsets[-1] - HEADER_BYTES >= self._limits.segment_bytes
        ):
            segment = self.roll()
        file, index = segment.file, self.last_index
        start = end = segment.offsets[-1]
        pieces: list[bytes] = []
        ends = []
        for entry in entries:
            index += 1
            if entry.index != index:
                raise ValueError(f"entry {entry.index} was appended where {index} belongs")
            data = entry.data
            pieces += (record_header(file, entry.kind, index, entry.term, data), data)
            end += RECORD_HEADER_BYTES + len(data)
            ends.append(end)
        zeroed = max(self._zeroed_end, end)
        if end > self._zeroed_end and end > _PAGE_BYTES:
            free_bytes = self._disk.free_bytes()
            if free_bytes < self._limits.reserve_bytes:
                self._check_reserve(entries, free_bytes)
            elif end - start < limits.SMALL_APPEND_BYTES:
                # A sync that need not record a new file size takes about a third less time.
                room_bytes = max(0, self._limits.segment_bytes - end)
                recent_bytes = end - self._unpadded_end
                pieces.append(bytes(min(recent_bytes, room_bytes, self._limits.zero_ahead_bytes)))
                zeroed += len(pieces[-1])
        try:
            self._disk.write(segment.name, start, b"".join(pieces))
        except OSError:
            self._open = None
            with suppress(OSError):
                self._disk.truncate(segment.name, start)
            raise
        self._zeroed_end, self._padded[segment] = zeroed, end
        self._dirty[segment.name] = None
        segment.add_entries(ends)
        for entry in entries:
            self._track(entry)

    def _check_reserve(self, entries: list[Entry], free_bytes: int) -> None:
        """Refuse a follower's messages once half of the node's reserve is spent.

        Its leader may have room, and go on taking publishes. The other half is for deletes.
        """
        half_spent = 2 * free_bytes < -self._limits.reserve_file_bytes
        if half_spent and not self.leading and any(each.kind == _MESSAGES for each in entries):
            raise OSError(errno.ENOSPC, "the disk is full")

    def _track(self, entry: Entry) -> None:
        """Update the log's state for the entry after `last_index`, which is in a segment by now."""
        self.last_index = entry.index
        if entry.term != self.terms[-1][1]:
            self.terms.append((entry.index, entry.term))
        size_bytes = len(entry.data)
        if entry.kind == _MESSAGES:
            if count := count_messages(entry.data):
                self._unapplied.add(entry.index)
            self._open_messages += max(limits.MIN_MESSAGES_PER_ENTRY, count)
            self.replay_bytes += size_bytes
        else:
            self._open_messages += limits.MIN_MESSAGES_PER_ENTRY
            self.replay_bytes += size_bytes * limits.COMMAND_REPLAY_COST
            if entry.kind == _MEMBERS:
                self.membership_entries.append(entry)
        self.replay_entries += 1
        recent = self._recent
        recent.append(entry)
        self._recent_bytes += size_bytes
        while len(recent) > limits.RECENT_ENTRIES or self._recent_bytes > self._limits.cache_bytes:
            self._recent_bytes -= len(recent.pop(0).data)

    def truncate(self, from_index: int) -> None:
        """Drop the entries from an index on, by beginning a segment that replaces them."""
        if from_index > self.last_index:
            return
        if from_index <= self.checkpoint_index:
            raise ValueError(f"entry {from_index} is in the checkpoint and cannot be truncated")
        previous = self._segment_of(from_index)
        segment = self.create_segment(from_index, previous.file, self.term_at(from_index - 1))
        previous.truncate(from_index)
        self._replaced[previous] = from_index
        del self.segments[self.segments.index(previous) + 1 :]
        self.last_index = from_index - 1
        self.terms = self.terms_between(self.base_index, self.last_index)
        self.membership_entries = [e for e in self.membership_entries if e.index < from_index]
        self._unapplied = {index for index in self._unapplied if index < from_index}
        self._lower_synced(self.last_index)
        self.drop_cache()
        self._open_segment(segment)

    def roll(self) -> Segment:
        """Close the open segment, and begin the next."""
        self._open = None
        previous = self.segments[-1].file if self.segments else 0
        segment = self.create_segment(self.last_index + 1, previous, self.terms[-1][1])
        self._open_segment(segment)
        return segment

    def create_segment(self, first_index: int, previous: int, previous_term: int) -> Segment:
        """Write an empty segment, without making it a part of the log."""
        if self.frozen:
            raise ValueError("the log cannot change while a snapshot is being installed")
        synced_index = min(self.synced_index, first_index - 1) if previous else 0
        header = SegmentHeader(
            self._files.new_id(), first_index, previous, previous_term, synced_index, self.loss
        )
        segment = Segment(header, first_index)
        try:
            self._disk.write(segment.name, 0, encode_header(header) * 2)
        except OSError:
            with suppress(OSError):
                self._disk.remove(segment.name)
            raise
        return segment

    def freeze(self) -> None:
        """Refuse all changes until `restart_at`."""
        self.frozen, self._open = True, None

    def restart_at(self, segment: Segment) -> None:
        """Forget every entry, and go on in a segment that a durable checkpoint names."""
        index = segment.first_index - 1
        self._lower_synced(0)
        self._unapplied.clear()
        self.segments, self.membership_entries, self.frozen = [], [], False
        self.terms = [(index, segment.header.previous_term)]
        self.last_index = self.synced_index = index
        self.on_checkpoint_begun()
        self.drop_cache()
        self._open_segment(segment)
        self._move_tail_mark(segment.file)
        self.set_checkpoint(index, segment.file)

    def set_loss(self, loss: DataLoss | None) -> None:
        """Set or clear the log's loss. The next segment's header records the change."""
        self.loss, self._loss_unrecorded, self._open = loss, True, None

    def record_loss(self) -> None:
        """Make sure that there is a newest segment, and that its header agrees with `loss`."""
        if not self.frozen and (self._loss_unrecorded or not self.segments):
            self.roll()

    def anchor_after(self, index: int) -> tuple[int, int]:
        """The file and offset at which the entry after `index` is, or will be."""
        segment = self._segment_of(index + 1)
        return segment.file, segment.offsets[index + 1 - segment.offsets_from]

    def on_checkpoint_begun(self) -> None:
        self.replay_bytes = self.replay_entries = 0

    def set_checkpoint(self, index: int, anchor: int) -> None:
        """Record that a checkpoint at `index` is durable. Replay begins in file `anchor`."""
        self.checkpoint_index, self._anchor = index, anchor
        self.membership_entries = [e for e in self.membership_entries if e.index > index]
        for segment in self.segments[:-_SEGMENTS_WITH_OFFSETS]:
            if segment.file < anchor and segment is not self._last_scanned:
                segment.forget_offsets()

    def trim(self, base_index: int) -> None:
        """Move the base up to `base_index`, and forget the segments that lie wholly below it."""
        if base_index > self.base_index:
            self.terms = self.terms_between(base_index, self.last_index)
        holding = bisect_right(self.segments, self.base_index + 1, key=_FIRST_INDEX) - 1
        anchor = bisect_left(self.segments, self._anchor, key=attrgetter("file"))
        del self.segments[: max(0, min(holding, anchor))]

    def drop_zeros(self) -> None:
        """Cut off the zeros that were written ahead. They grow again with what is appended next."""
        padded, self._padded = self._padded, {}
        for segment, end in padded.items() if self.loss is None else ():
            with suppress(OSError):  # the file is gone, or its zeros stay, which does no harm
                if self._disk.size(segment.name) > end:
                    self._disk.truncate(segment.name, end)
        if self._open is not None:
            self._zeroed_end = self._unpadded_end = self._open.end

    def drop_cache(self) -> None:
        self._recent.clear()
        self._recent_bytes = 0

    def sync(self, done: Callable[[], None], done_first: bool = False) -> None:
        """Make all entries so far durable, record that in the segment's header, and call `done`.

        With `done_first`, `done` comes before the header's write, which only the next sync makes
        durable anyway. It must then leave the log as it is.
        """
        index, sync = self.last_index, _PendingSync(self.last_index)
        # A header that lacks a fresh loss is the evidence of it, and must stay as it is.
        newest = self.segments[-1] if self.segments and not self._loss_unrecorded else None
        replaced, self._replaced = self._replaced, {}
        writes = {segment: segment.header_writes for segment in replaced}
        if newest is not None:
            writes[newest] = newest.header_writes

        def finished() -> None:
            self._syncs.pop(0)
            self.synced_index = max(self.synced_index, sync.index)
            if done_first:
                done()
            try:
                for segment, from_index in replaced.items():
                    header = replace(segment.header, replaced_from=from_index)
                    self._write_header(segment, header, writes[segment])
                if newest is not None and index > newest.header.synced_index:
                    header = replace(newest.header, synced_index=index)
                    self._write_header(newest, header, writes[newest])
                if newest is not None and newest.file > self.tail_mark:
                    self._move_tail_mark(newest.file)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    return self._files.fail(error)
            if not done_first:
                done()

        names, directory = list(self._dirty), self._directory_dirty
        self._dirty.clear()
        self._directory_dirty = False
        self._syncs.append(sync)
        self._files.sync(names, directory, finished)

    def restore(self, segments: list[Segment], terms: list[tuple[int, int]]) -> None:
        """Start from the log that a manifest lists, which ends at the checkpoint."""
        self.segments, self.terms = segments, terms
        self.last_index = self.synced_index = segments[-1].last_index
        self.set_checkpoint(self.last_index, segments[-1].file)

    def load_segment(self, segment: Segment, stop: int | None) -> Iterator[Entry]:
        """Add a segment's entries, up to the index `stop` or to the first that is unreadable.

        The segment must be the log's last, or continue it. Yields each entry once it is added.
        """
        if segment not in self.segments[-1:]:
            self.segments.append(segment)
        start, offset = segment.end, 0
        view = memoryview(content := read(self._disk, segment.name, start))
        while self.last_index + 1 not in (stop, segment.header.replaced_from):
            record = parse_record(segment.file, view, offset)
            if record is None or record.index != self.last_index + 1:
                break
            offset, data = record.end, bytes(record.data)
            segment.add_entries([start + offset])
            entry = Entry(record.index, record.term, EntryKind(record.kind), data)
            self._track(entry)
            yield entry
        if content.count(0, offset) < len(content) - offset:
            self._cut_short.add(segment.file)
        elif offset < len(content):
            self._padded[segment] = start + offset

    def finish_loading(self, synced_index: int, tail_mark: int, readable: Container[int]) -> None:
        """Write again the entries that no sync is known to cover, for the next sync to cover.

        A failed sync may have marked their pages clean without writing them. `readable` has the
        files from the anchor on whose headers are intact.
        """
        self.tail_mark = tail_mark
        self.synced_index = max(self.synced_index, min(synced_index, self.last_index))
        if self.segments:
            self.loss, self._directory_dirty = self.segments[-1].header.loss, True
        for segment in (each for each in self.segments if each.file in readable):
            self._dirty[segment.name] = None
            if segment.last_index > self.synced_index:
                start = segment.offsets[max(0, self.synced_index + 1 - segment.offsets_from)]
                data = read(self._disk, segment.name, start, segment.end - start)
                with suppress(OSError):
                    self._disk.write(segment.name, start, data)

    def _write_header(self, segment: Segment, header: SegmentHeader, durable_writes: int) -> None:
        """Write down what has been synced. The next sync makes that durable in its turn."""
        if self.segments and (segment is self.segments[-1] or segment in self.segments):
            self._dirty[segment.name] = None
            segment.write_header(self._disk, header, durable_writes)

    def _move_tail_mark(self, file: int) -> None:
        """Rename the empty `N.tail` file, by which the loader can tell that segment N is gone."""
        self._directory_dirty = True
        try:
            self._disk.rename(name_of(self.tail_mark, TAIL), name_of(file, TAIL))
        except FileNotFoundError:
            self._disk.write(name_of(file, TAIL), 0, b"")
        self.tail_mark = file

    def _open_segment(self, segment: Segment) -> None:
        self.segments.append(segment)
        self._loss_unrecorded = segment.header.loss != self.loss
        self._open, self._open_messages = segment, 0
        self.drop_zeros()
        self._zeroed_end = self._unpadded_end = 0
        self._dirty[segment.name] = None
        self._directory_dirty = True

    def _lower_synced(self, index: int) -> None:
        self.synced_index = min(self.synced_index, index)
        for sync in self._syncs:
            sync.index = min(sync.index, index)

    def _segment_of(self, index: int) -> Segment:
        newest = self.segments[-1]
        if index >= newest.first_index:
            return newest
        return self.segments[bisect_right(self.segments, index, key=_FIRST_INDEX) - 1]
