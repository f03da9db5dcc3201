"""Stages delete markers (ADR-43) for the subjects whose last messages are being expired."""

from bisect import bisect_right
from itertools import accumulate
from operator import mul

from pyroaring import BitMap64

from jetray.store.errors import Damaged
from jetray.stream.limits import MARKER_READ_BYTES
from jetray.stream.state import ttl
from jetray.stream.state.contents import MessageSet
from jetray.stream.state.subject_table import unpacked
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.writer import StreamWriter
from jetray.wire.bitmaps import oldest


class DeleteMarkers:
    """Stages a delete marker for each subject that an expiry leaves empty."""

    def __init__(self, contents: MessageSet, pending: PendingWrites, writer: StreamWriter) -> None:
        self._contents = contents
        self._pending = pending
        self._writer = writer

    def next_slice(self, expired: BitMap64) -> BitMap64:
        """Return the oldest expired messages, as many as `stage` handles in one loop turn."""
        part = oldest(expired, self._contents.slice_size)
        facts = self._contents.messages.meta(part)
        read_bytes = list(accumulate(map(mul, facts.sizes, facts.has_headers)))
        fit = max(bisect_right(read_bytes, MARKER_READ_BYTES), 1)
        return part if fit == len(part) else oldest(part, fit)

    def stage(self, part: BitMap64, going: BitMap64) -> None:
        """Stage a marker for each subject in `part` that is empty once all of `going` is removed."""
        contents, pending, table = self._contents, self._pending, self._contents.table
        facts, lasts, with_headers = contents.messages.meta(part), dict[int, bytes](), []
        for seq, subject, headed in zip(facts.seqs, facts.subjects, facts.has_headers, strict=True):
            seqs = unpacked(table.get(subject))
            if (
                seqs[-1] == seq >= pending.removed_below_seq
                and (len(seqs) == 1 or all(map(going.__contains__, seqs)))
                and not pending.count_of(subject)
            ):
                lasts[seq] = subject
                if headed:
                    with_headers.append(seq)
        for seq in self._markers_among(with_headers):
            del lasts[seq]
        if lasts:
            self._stage(list(lasts.values()))

    def _markers_among(self, seqs: list[int]) -> list[int]:
        """Return the messages that are markers themselves, and so leave none. Damaged ones are not."""
        try:
            batch = self._contents.messages.read(seqs, 2**62)
        except Damaged:
            return [seq for seq in seqs if len(seqs) > 1 and self._markers_among([seq])]
        markers = set(filter(ttl.is_delete_marker, set(batch.headers)))
        return [seq for seq, each in zip(batch.seqs, batch.headers, strict=True) if each in markers]

    def _stage(self, subjects: list[bytes]) -> None:
        config, writer, count = self._contents.config, self._writer, len(subjects)
        first_seq = writer.stage(
            subjects, [ttl.delete_marker_header(config)] * count, [b""] * count
        )
        seqs = range(first_seq, first_seq + count)
        writer.meta.rollups += zip(seqs, subjects, strict=True)
        ttl_ns = config.subject_delete_marker_ttl // ttl.SECOND_NS * ttl.SECOND_NS
        last_ns = min(self._pending.last_time_ns + ttl_ns, ttl.LATEST_NS)
        writer.meta.ttls += zip(seqs, range(last_ns - count + 1, last_ns + 1), strict=True)
