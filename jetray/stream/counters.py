"""Counter streams (ADR-49): each message holds its subject's running total."""

import re

from msgspec import DecodeError, Struct, field, json

from jetray.protocol import errors
from jetray.store.damage import Damaged
from jetray.stream import marks as m
from jetray.stream.contents import Contents
from jetray.stream.guards import Guards
from jetray.stream.limits import COUNTER_CACHE, INCREMENT_DIGITS

_INCREMENT = re.compile(rb"[+-]?\d{1,%d}" % INCREMENT_DIGITS)
_CONFLICTS = frozenset(
    (
        m.ROLLUP,
        m.COUNTER_SOURCES,
        m.EXPECTED_STREAM,
        m.EXPECTED_LAST_SEQ,
        m.EXPECTED_LAST_ID,
        m.EXPECTED_SUBJECT_SEQ,
        m.EXPECTED_SUBJECT,
    )
)


class _Value(Struct):
    val: str = field(name="val")


def check_increment(marks: m.Marks, payload: bytes, allowed: bool) -> None:
    if not _INCREMENT.fullmatch(marks[m.INCREMENT]):
        raise errors.COUNTER_INCREMENT_INVALID()
    if not allowed:
        raise errors.COUNTER_DISABLED()
    if payload:
        raise errors.COUNTER_HAS_PAYLOAD()
    if not _CONFLICTS.isdisjoint(marks):
        raise errors.COUNTER_INCREMENT_INVALID()


class Total(Struct, frozen=True, gc=False):
    value: int
    sources: bytes  # as JSON: by stream and subject, the last total copied from there

    @property
    def payload(self) -> bytes:
        return b'{"val":"%d"}' % self.value


_ZERO = Total(0, b"")


class Counters:
    def __init__(self, contents: Contents, guards: Guards) -> None:
        self._contents = contents
        self._guards = guards
        self._known: dict[bytes, tuple[int, Total]] = {}  # subject: a sequence, and its total
        self._room = COUNTER_CACHE

    def count(self, write: m.Write) -> list[Total]:
        """Each message's total. Headers are brought up to date with the counter's sources."""
        running: dict[bytes, Total] = {}
        totals = []
        changes: list[tuple[int, bytes, bytes]] = []  # made last: a write put off stays as it was
        for place, subject in enumerate(write.subjects):
            marks = write.marked.get(place, {})
            if m.INCREMENT not in marks:
                raise errors.COUNTER_INCREMENT_MISSING()
            before = running.get(subject) or self._total(subject)
            sources = before.sources
            if m.STREAM_SOURCE in marks:
                increment, sources = _copied(sources, marks, write.payloads[place])
                changes.append((place, m.INCREMENT, b"%d" % increment))
            else:
                increment = int(marks[m.INCREMENT])
            if sources:
                changes.append((place, m.COUNTER_SOURCES, sources))
            running[subject] = Total(before.value + increment, sources)
            totals.append(running[subject])
        for change in changes:
            write.mark(*change)
        return totals

    def _total(self, subject: bytes) -> Total:
        seq = self._guards.last_of(subject)
        if not seq:
            return _ZERO
        known_seq, total = self._known.get(subject, (0, _ZERO))
        if known_seq == seq:
            return total
        try:
            _, header, payload = self._contents.messages.read_one(seq)
        except Damaged:
            raise errors.CLUSTER_UNAVAILABLE() from None
        return Total(_value(payload), m.read_marks(header).get(m.COUNTER_SOURCES, b""))

    def staged(self, subject: bytes, seq: int, total: Total) -> None:
        if len(self._known) >= self._room:
            # Those in flight cannot be read back yet.
            applied = self._contents.last_seq
            self._known = {key: known for key, known in self._known.items() if known[0] > applied}
            self._room = len(self._known) + COUNTER_CACHE
        self._known[subject] = seq, total


def _value(payload: bytes) -> int:
    try:
        return int(json.decode(payload, type=_Value).val)
    except (DecodeError, ValueError):
        raise errors.COUNTER_BROKEN() from None


def _copied(sources: bytes, marks: m.Marks, payload: bytes) -> tuple[int, bytes]:
    """A copied total counts for its growth since the last, so a lost message loses nothing."""
    value, fields = _value(payload), marks[m.STREAM_SOURCE].decode(errors="replace").split(" ")
    try:
        seen = json.decode(sources or b"{}", type=dict[str, dict[str, str]])
        stream, subject = seen.setdefault(fields[0], {}), fields[4]
        before, stream[subject] = int(stream.get(subject, "0")), str(value)
    except (DecodeError, ValueError):
        raise errors.COUNTER_BROKEN() from None
    return value - before, json.encode(seen, order="sorted")
