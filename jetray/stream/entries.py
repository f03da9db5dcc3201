"""What a stream writes in its log, beside the messages themselves.

The first byte of a command says whose it is and in which format.
"""

from collections.abc import Callable

from msgspec import Struct, msgpack
from pyroaring import BitMap64

OWN = b"\x01"
FEED = b"\x02"


class Configure(Struct, array_like=True, tag=1):
    revision: int
    spec: bytes
    wall_ns: int


class Remove(Struct, array_like=True, tag=2):
    seqs: bytes  # a serialized bitmap
    erase: bool = False  # only in older logs: like `Erase`, but the ids are kept as they are
    expired: bool = False  # nobody asked for it, so their files can wait longer for a rewrite


class Trimmed(Struct, array_like=True, tag=3):
    """All that the config's limits rule out has been removed."""


class Forget(Struct, array_like=True, tag=4):
    """Drop the oldest bucket of message ids, unless it has one newer than this."""

    upto_ns: int


class Skip(Struct, array_like=True, tag=5):
    """Leave out every sequence up to this one."""

    last_seq: int


class Erase(Struct, array_like=True, tag=7):
    """Remove a message, and leave nothing of it or of its id in any file."""

    seq: int


class ClockChange(Struct, array_like=True, tag=20):
    """The group's clocks have been corrected, and it is now `time_ns`.

    It concerns the messages above `after_seq` whose times are above `since_ns`, up to `until_ns`.
    Their ids count as stored now. So do they themselves, if that makes them expire later.
    """

    time_ns: int
    since_ns: int
    until_ns: int
    after_seq: int

    def covers(self, time_ns: int) -> bool:
        return self.since_ns < time_ns <= self.until_ns


Command = Configure | Remove | Erase | Trimmed | Forget | Skip | ClockChange


class Progress(Struct, frozen=True, array_like=True, gc=False):
    """How far a fast-ingest batch has come."""

    received: int  # in the batch's own numbering
    last_seq: int


class Place(Struct, frozen=True, array_like=True, gc=False):
    """How far a source or a mirror has come in its origin."""

    seq: int
    identity: str  # of the origin; empty if it is not known
    epoch: int
    born: int = 0  # the origin's first revision, which orders the streams that have had its name
    since: int | None = None  # the origin's sequence after which copying began, if it is known
    time_ns: int = 0  # of the last message read from a remote origin; 0 if it is not known
    # Which of the source's transforms have the destination `>`, and so remove a prefix. In a
    # source's key, `>` also stands for no destination.
    stripping: tuple[int, ...] = ()

    def same_stream(self, other: "Place") -> bool:
        """Whether a sequence means the same message in both."""
        return (self.identity, self.epoch) == (other.identity, other.epoch)


class Note(Struct, array_like=True, gc=False):
    """What the leader decided about a write. Most writes need none."""

    more: bool = False  # the write goes on in the next run, whose note speaks for all of it
    first_seq: int = 0  # of the whole write, in the last of its several runs
    ids: dict[bytes, bytes] = {}  # message id: a `dedupe` record
    last_id: bytes = b""  # of the last message
    rollups: list[tuple[int, bytes]] = []  # a sequence, and the subject it replaces, or b"" for all
    flows: dict[bytes, Progress | None] = {}  # None for a batch that has ended
    lifetimes: list[tuple[int, int]] = []  # a sequence, and when it expires
    immortal: list[int] = []  # sequences that `max_age` spares
    delays: list[tuple[int, int]] = []  # a schedule that fires once, and when
    repeats: dict[int, int | None] = {}  # a repeating schedule: when it next fires, if ever
    places: dict[str, Place] = {}
    sweeps: list[tuple[int, bytes]] = []  # like `rollups`, for subjects that have wildcards


def removal(seqs: BitMap64, expired: bool = False) -> Remove:
    seqs.run_optimize()
    return Remove(seqs.serialize(), expired=expired)


encode: Callable[[Note | Command], bytes] = msgpack.Encoder().encode
decode_command: Callable[[bytes], Command] = msgpack.Decoder(Command).decode
decode_note: Callable[[bytes], Note] = msgpack.Decoder(Note).decode
