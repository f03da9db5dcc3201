"""Counter streams (ADR-49): each message holds its subject's running total.

A cached total is used only while its message is the subject's last. The total of a message that has
not applied yet is never evicted, since the store cannot give it.
"""

import re

from msgspec import DecodeError, Struct, field, json

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import errors
from jetray.stream.limits import COUNTER_CACHE, INCREMENT_DIGITS
from jetray.stream.state.contents import StreamContents
from jetray.stream.write.expected_seq import LastSeqLookup
from jetray.stream.write.incoming import Write

_INCREMENT = re.compile(rb"[+-]?\d{1,%d}" % INCREMENT_DIGITS)
_CONFLICTS = frozenset((hdr.ROLLUP, hdr.COUNTER_SOURCES, hdr.EXPECTED_STREAM, *hdr.EXPECTED_LAST))


class _Value(Struct):
    val: str = field(name="val")


def check_increment(hdrs: hdr.NatsHeaders, payload: bytes, allowed: bool) -> None:
    if not _INCREMENT.fullmatch(hdrs[hdr.INCREMENT]):
        raise errors.COUNTER_INCREMENT_INVALID()
    if not allowed:
        raise errors.COUNTER_DISABLED()
    if payload:
        raise errors.COUNTER_HAS_PAYLOAD()
    if not _CONFLICTS.isdisjoint(hdrs):
        raise errors.COUNTER_INCREMENT_INVALID()


class CounterTotal(Struct, frozen=True, gc=False):
    """A counter's value, and how much of it came from each source."""

    value: int
    sources: bytes  # as JSON: by stream and subject, the last total copied from there

    @property
    def payload(self) -> bytes:
        return b'{"val":"%d"}' % self.value


_ZERO = CounterTotal(0, b"")


class Counters:
    """Computes the totals of a counter stream's messages, and caches each subject's last."""

    def __init__(self, contents: StreamContents, last_seqs: LastSeqLookup) -> None:
        self._contents = contents
        self._last_seqs = last_seqs
        # Subject: a sequence, and its total.
        self._cache: dict[bytes, tuple[int, CounterTotal]] = {}
        self._cache_limit = COUNTER_CACHE

    def add_increments(self, write: Write) -> list[CounterTotal]:
        """Return each message's new total, and update its headers with the counter's sources."""
        running: dict[bytes, CounterTotal] = {}
        totals = []
        changes: list[tuple[int, bytes, bytes]] = []  # made last: a write put off stays as it was
        for offset, subject in enumerate(write.subjects):
            hdrs = write.parsed.get(offset, {})
            if hdr.INCREMENT not in hdrs:
                raise errors.COUNTER_INCREMENT_MISSING()
            before = running.get(subject) or self._total(subject)
            sources = before.sources
            if hdr.STREAM_SOURCE in hdrs:
                increment, sources = _copied(sources, hdrs, write.payloads[offset])
                changes.append((offset, hdr.INCREMENT, b"%d" % increment))
            else:
                increment = int(hdrs[hdr.INCREMENT])
            if sources:
                changes.append((offset, hdr.COUNTER_SOURCES, sources))
            running[subject] = CounterTotal(before.value + increment, sources)
            totals.append(running[subject])
        for change in changes:
            write.set_header(*change)
        return totals

    def _total(self, subject: bytes) -> CounterTotal:
        seq = self._last_seqs.last_of(subject)
        if not seq:
            return _ZERO
        cached_seq, total = self._cache.get(subject, (0, _ZERO))
        if cached_seq == seq:
            return total
        header, payload = self._last_seqs.read(seq)
        sources = hdr.parse_nats_headers(header).get(hdr.COUNTER_SOURCES, b"")
        return CounterTotal(_value(payload), sources)

    def on_staged(self, subjects: list[bytes], last_seq: int, totals: list[CounterTotal]) -> None:
        """Cache the totals of a write. Until it applies, they cannot be read from the store."""
        if len(self._cache) >= self._cache_limit:
            applied = self._contents.last_seq
            self._cache = {key: known for key, known in self._cache.items() if known[0] > applied}
            self._cache_limit = len(self._cache) + COUNTER_CACHE
        self._cache.update(
            zip(subjects, enumerate(totals, last_seq - len(totals) + 1), strict=True)
        )


def _value(payload: bytes) -> int:
    try:
        return int(json.decode(payload, type=_Value).val)
    except (DecodeError, ValueError):
        raise errors.COUNTER_BROKEN() from None


def _copied(sources: bytes, hdrs: hdr.NatsHeaders, payload: bytes) -> tuple[int, bytes]:
    """Return a sourced total's growth since the last, and the updated sources.

    Counting growth means that a lost message loses nothing.
    """
    value, fields = _value(payload), hdrs[hdr.STREAM_SOURCE].decode(errors="replace").split(" ")
    try:
        seen = json.decode(sources or b"{}", type=dict[str, dict[str, str]])
        stream, subject = seen.setdefault(fields[0], {}), fields[4]
        before, stream[subject] = int(stream.get(subject, "0")), str(value)
    except (DecodeError, ValueError):
        raise errors.COUNTER_BROKEN() from None
    return value - before, json.encode(seen, order="sorted")
