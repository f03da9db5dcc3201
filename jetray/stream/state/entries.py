"""What a stream writes in its log, beside the messages themselves.

The first byte of a command says whose it is and in which format.
"""

from collections.abc import Callable

from msgspec import Struct, field, msgpack
from pyroaring import BitMap64

from jetray.wire.sources import SourceCursor

STREAM_PREFIX = b"\x01"
CONSUMERS_PREFIX = b"\x02"


class Configure(Struct, array_like=True, tag=1):
    revision: int
    spec: bytes
    wall_ns: int


class RemoveMessages(Struct, array_like=True, tag=2):
    seqs: bytes  # a serialized bitmap
    erase: bool = False  # only in older logs: like `Erase`, but the ids are kept as they are
    expired: bool = False  # nobody asked for it, so their files can wait longer for a rewrite


class Trimmed(Struct, array_like=True, tag=3):
    """All that the config's limits rule out has been removed."""


class ForgetIds(Struct, array_like=True, tag=4):
    """Drop the oldest bucket of message ids, unless it has one newer than this."""

    upto_ns: int


class SkipSequences(Struct, array_like=True, tag=5):
    """Leave out every sequence up to this one."""

    last_seq: int


class EraseMessage(Struct, array_like=True, tag=7):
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


Command = (
    Configure | RemoveMessages | EraseMessage | Trimmed | ForgetIds | SkipSequences | ClockChange
)


class FastBatchProgress(Struct, frozen=True, array_like=True, gc=False):
    """How far a fast-ingest batch has come."""

    received: int  # in the batch's own numbering
    last_seq: int


class WriteMeta(Struct, array_like=True, gc=False):
    """What the leader decided about a write. Most writes need none."""

    more: bool = False  # the write goes on in the next run, whose note speaks for all of it
    first_seq: int = 0  # of the whole write, in the last of its several runs
    ids: dict[bytes, bytes] = {}  # message id: a `dedupe` record
    last_id: bytes = b""  # of the last message
    rollups: list[tuple[int, bytes]] = []  # a sequence, and the subject it replaces, or b"" for all
    fast_batches: dict[bytes, FastBatchProgress | None] = field(
        name="flows", default={}
    )  # None for a batch that has ended
    ttls: list[tuple[int, int]] = field(
        name="lifetimes", default=[]
    )  # a sequence, and when it expires
    no_expiry: list[int] = field(name="immortal", default=[])  # sequences that `max_age` spares
    delays: list[tuple[int, int]] = []  # a schedule that fires once, and when
    repeats: dict[int, int | None] = {}  # a repeating schedule: when it next fires, if ever
    cursors: dict[str, SourceCursor] = field(name="places", default={})
    wildcard_rollups: list[tuple[int, bytes]] = field(
        name="sweeps", default=[]
    )  # like `rollups`, for subjects that have wildcards


def removal(seqs: BitMap64, expired: bool = False) -> RemoveMessages:
    seqs.run_optimize()
    return RemoveMessages(seqs.serialize(), expired=expired)


encode: Callable[[WriteMeta | Command], bytes] = msgpack.Encoder().encode
decode_command: Callable[[bytes], Command] = msgpack.Decoder(Command).decode
decode_write_meta: Callable[[bytes], WriteMeta] = msgpack.Decoder(WriteMeta).decode
