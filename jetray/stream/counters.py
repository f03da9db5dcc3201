"""Counter streams (ADR-49): each message holds its subject's running total."""

import re

from msgspec import DecodeError, Struct, json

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
        m.EXPECTED_STREAM,
        m.EXPECTED_LAST_SEQ,
        m.EXPECTED_LAST_ID,
        m.EXPECTED_SUBJECT_SEQ,
        m.EXPECTED_SUBJECT,
    )
)


class _Value(Struct):
    val: str


def check_increment(marks: m.Marks, payload: bytes, allowed: bool) -> None:
    if not _INCREMENT.fullmatch(marks[m.INCREMENT]):
        raise errors.COUNTER_INCREMENT_INVALID()
    if not allowed:
        raise errors.COUNTER_DISABLED()
    if payload:
        raise errors.COUNTER_HAS_PAYLOAD()
    if not _CONFLICTS.isdisjoint(marks):
        raise errors.COUNTER_INCREMENT_INVALID()


class Counters:
    def __init__(self, contents: Contents, guards: Guards) -> None:
        self._contents = contents
        self._guards = guards
        self._known: dict[bytes, tuple[int, int]] = {}  # subject: a sequence, and its total
        self._room = COUNTER_CACHE

    def total(self, subject: bytes) -> int:
        seq = self._guards.last_of(subject)
        if not seq:
            return 0
        known_seq, total = self._known.get(subject, (0, 0))
        if known_seq == seq:
            return total
        try:
            payload = self._contents.messages.read([seq], 0).payloads[0]
            return int(json.decode(payload, type=_Value).val)
        except Damaged:
            raise errors.CLUSTER_UNAVAILABLE() from None
        except (DecodeError, ValueError):
            raise errors.COUNTER_BROKEN() from None

    def staged(self, subject: bytes, seq: int, total: int) -> None:
        if len(self._known) >= self._room:
            # Those in flight cannot be read back yet.
            applied = self._contents.last_seq
            self._known = {key: known for key, known in self._known.items() if known[0] > applied}
            self._room = len(self._known) + COUNTER_CACHE
        self._known[subject] = seq, total
