"""Decides which files are worth dropping or rewriting, from what is live at a checkpoint.

A file is rewritten only when over half of it is dead, so each byte copied pays for one freed.
Compression adds one rewrite to the life of each message.
"""

from collections.abc import Mapping, Sequence

from pyroaring import BitMap64

from jetray.store.checkpoint.manifest import CheckpointState
from jetray.store.limits import MERGE_FILES, SEGMENT_MESSAGES, Limits
from jetray.store.log.segment import Segment
from jetray.store.messages.table import MessageTable


class CompactionPlan:
    """Chooses the log segments to drop and the files to rewrite, for one checkpoint."""

    def __init__(
        self,
        cut: CheckpointState,
        tables: Sequence[MessageTable],
        segments: Sequence[Segment],
        erased: Mapping[int, BitMap64],
        compress: bool,
        limits: Limits,
    ) -> None:
        self._compress = compress
        self._cut = cut
        self._erased = erased
        self._limits = limits
        self._live_bytes = {table.file: cut.disk_bytes(table) for table in tables}
        self.tables = [table for table in tables if self._live_bytes[table.file]]
        self._patched = {table.file for table in self.tables if table.patches}
        self._checkpointed = [segment for segment in segments if segment.file < cut.anchor]
        self._kept: set[int] = set()
        self.waits_for_follower = False

    def keep_log(self, keep_from: int | None) -> None:
        """Keep dead log where that is cheaper than the snapshot that a follower might need."""
        live_bytes = sum(self._live_bytes.values())
        margin_bytes = min(live_bytes // 4, self._limits.keep_log_bytes)
        for segment in reversed(self._checkpointed):
            margin_bytes -= self._reclaimable_bytes(segment.file, segment.end)
            if margin_bytes < 0 or self._must_replace(segment.file):
                break
            self._kept.add(segment.file)
        if keep_from is not None:
            wanted = [segment for segment in self._checkpointed if segment.last_index >= keep_from]
            waste_bytes = sum(
                self._reclaimable_bytes(segment.file, segment.end) for segment in wanted
            )
            if waste_bytes <= max(self._limits.keep_log_bytes, live_bytes):
                files = {segment.file for segment in wanted}
                self.waits_for_follower = not files <= self._kept
                self._kept |= files

    def base_index(self, base_index: int) -> int:
        """Return the log's base index once the segments that hold nothing live are dropped."""
        for segment in reversed(self._checkpointed):
            if segment.file not in self._kept and not self._live_bytes.get(segment.file):
                return max(base_index, segment.last_index)
        return base_index

    def rewrites(self) -> list[list[MessageTable]]:
        """Return the groups of neighbouring tables to rewrite, each group into one packed segment."""
        groups: list[list[MessageTable]] = [[]]
        in_log = {segment.file: segment.end for segment in self._checkpointed}
        due: set[MessageTable] = set()
        size_bytes = messages = 0
        for table in self.tables:
            weight, live = self._live_bytes[table.file], table.count_in(self._cut.live)
            if self._is_due(table, in_log.get(table.file, table.end)):
                due.add(table)
            small = weight < self._limits.segment_bytes // 8 and live < SEGMENT_MESSAGES // 8
            wanted = table in due or (small and table.file not in in_log)
            usable = wanted and self._may_rewrite(table)
            size_bytes, messages = size_bytes + weight, messages + live
            if not usable or size_bytes > self._limits.segment_bytes or messages > SEGMENT_MESSAGES:
                groups.append([])
                size_bytes, messages = (weight, live) if usable else (0, 0)
            if usable:
                groups[-1].append(table)
        return [group for group in groups if len(group) >= MERGE_FILES or due.intersection(group)]

    def _may_rewrite(self, table: MessageTable) -> bool:
        in_log = not table.packed and (table.file >= self._cut.anchor or table.file in self._kept)
        return not in_log and not table.damaged.intersect(self._cut.live)

    def _is_due(self, table: MessageTable, size_bytes: int) -> bool:
        if self._must_replace(table.file) or (self._compress and not table.compressed):
            return True
        if not table.packed:
            return self._reclaimable_bytes(table.file, size_bytes) > 0
        # Judged against its own first weight, so that a fresh rewrite is never due again.
        return 2 * self._live_bytes[table.file] < table.disk_bytes(len(table), table.total_bytes)

    def _must_replace(self, file: int) -> bool:
        """Whether a file must go however much of it is live: it is patched, or holds erased bytes."""
        erased = self._erased.get(file)
        return file in self._patched or (erased is not None and not erased <= self._cut.live)

    def _reclaimable_bytes(self, file: int, size_bytes: int) -> int:
        weight = 0 if self._compress else self._live_bytes.get(file, 0)
        return reclaimable_bytes(size_bytes, weight, self._limits)


def reclaimable_bytes(size_bytes: int, weight: int, limits: Limits) -> int:
    """Return a log segment's dead bytes if they are over half of it, and otherwise 0.

    A small fixed cost for being a file counts as dead, so that tiny segments are merged.
    """
    dead_bytes = size_bytes + limits.segment_bytes // 2048 - weight
    return dead_bytes if dead_bytes > weight else 0
