"""One entry of a Raft log, and its kinds.

The numbers of the kinds are stored and sent, so they never change.
"""

from enum import IntEnum

from msgspec import Struct


class EntryKind(IntEnum):
    """Says what an entry's data holds."""

    NOOP = 1  # a leader's first entry, with no data
    MEMBERS = 2  # a new membership
    COMMAND = 3  # opaque to all but the state machine
    MESSAGES = 4  # an encoded `MessageRun`, which the store keeps while any of it is live


class Entry(Struct, array_like=True, gc=False):
    """One position of a Raft log."""

    index: int
    term: int
    kind: EntryKind
    data: bytes
