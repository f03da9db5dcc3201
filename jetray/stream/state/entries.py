"""What a stream writes in its log beside the messages: commands, and metadata for a write.

These are stored formats. The first byte of a command entry says whether it is for the stream or for
its consumer registry, and in which format.
"""

from collections.abc import Callable

from msgspec import Struct, field, msgpack

from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.roaring import BitMap64
from jetray.wire.consumer_feed import LogPosition, OutputPosition
from jetray.wire.sources import SourceCursor

STREAM_PREFIX = b"\x01"
CONSUMERS_PREFIX = b"\x02"


class Configure(Struct, array_like=True, tag=1):
    """Apply the config of an assignment."""

    revision: int
    spec: bytes
    wall_ns: int


class RemoveMessages(Struct, array_like=True, tag=2):
    """Remove messages: a purge, a delete or an expiry."""

    seqs: bytes  # a serialized bitmap
    erase: bool = False  # only in older logs: like `EraseMessage`, but the ids are kept as they are
    expired: bool = False  # nobody asked for it, so their files can wait longer for a rewrite


class Trimmed(Struct, array_like=True, tag=3):
    """Record that all that a tightened config rules out has been removed."""


class ForgetIds(Struct, array_like=True, tag=4):
    """Drop the oldest bucket of message ids, unless it has one newer than `upto_ns`."""

    upto_ns: int


class SkipSequences(Struct, array_like=True, tag=5):
    """Leave out every sequence up to `last_seq`."""

    last_seq: int


class EraseMessage(Struct, array_like=True, tag=7):
    """Remove a message, and leave nothing of it or of its id in any file."""

    seq: int


class ClockChange(Struct, array_like=True, tag=20):
    """Record that the Raft group's clocks have been corrected, and that it is now `time_ns`.

    It covers the messages above `after_seq` whose times are above `since_ns`, up to `until_ns`.
    Their ids count as stored now. So do the messages themselves, if that makes them expire later.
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
    """What the leader decided about a write, logged with its messages. Most writes need none."""

    more: bool = False  # the write goes on in the next run, whose metadata covers all of it
    first_seq: int = 0  # of the whole write, in the last of its several runs
    ids: dict[bytes, bytes] = {}  # message id: a `dedupe` record
    last_id: bytes = b""  # of the last message
    rollups: list[tuple[int, bytes]] = []  # a sequence, and the subject it replaces, or b"" for all
    # None for a batch that has ended.
    fast_batches: dict[bytes, FastBatchProgress | None] = field(name="flows", default={})
    # A sequence, and when it expires.
    ttls: list[tuple[int, int]] = field(name="lifetimes", default=[])
    no_expiry: list[int] = field(name="immortal", default=[])  # sequences that `max_age` spares
    delays: list[tuple[int, int]] = []  # a schedule that fires once, and when
    repeats: dict[int, int | None] = {}  # a repeating schedule: when it next fires, if ever
    cursors: dict[str, SourceCursor] = field(name="places", default={})
    # Like `rollups`, for subjects that have wildcards.
    wildcard_rollups: list[tuple[int, bytes]] = field(name="sweeps", default=[])
    # By the Raft group of the consumer whose outputs these messages are.
    output_positions: dict[str, OutputPosition] = field(name="outputs", default={})


# The commands of the consumer registry.


class PutConsumer(Struct, array_like=True, tag=1):
    """Create or update a consumer."""

    raft_group: str = field(name="group")
    config: ConsumerConfig
    created_ns: int
    host: str  # the node whose stream actor it lives in, or "" if meta places it
    resume: RestoredConsumerState | None = None  # from a backup


class DropConsumer(Struct, array_like=True, tag=2):
    """Delete a consumer."""

    raft_group: str = field(name="group")


class RemoveAckedMessages(Struct, array_like=True, tag=3):
    """Remove messages from a WorkQueue, or the dead letters of finished replays."""

    seqs: bytes


class AdvanceConsumer(Struct, array_like=True, tag=4):
    """Record an interest consumer's progress, and remove the messages that nobody needs now."""

    raft_group: str = field(name="group")
    version: LogPosition
    cursor: int
    unfinished: bytes
    # Messages to look at; if there are more, a sweep follows.
    max_messages: int = field(name="most")


class Sweep(Struct, array_like=True, tag=5):
    """Remove the messages above `low`, up to `high`, that no consumer needs."""

    low: int
    high: int


class NewEpoch(Struct, array_like=True, tag=6):
    """Record that the Raft group has gone on after losing committed entries."""

    epoch: int


class AdvanceConsumerBy(Struct, array_like=True, tag=7):
    """Like `AdvanceConsumer`, as the changes since a version. At any other it does nothing."""

    raft_group: str = field(name="group")
    since: LogPosition
    version: LogPosition
    cursor: int
    unfinished: bytes  # to be added to the unfinished ones
    finished: bytes  # to be taken from them
    max_messages: int = field(name="most")


_Advance = AdvanceConsumer | AdvanceConsumerBy
RegistryCommand = PutConsumer | DropConsumer | RemoveAckedMessages | _Advance | Sweep | NewEpoch


def removal(seqs: BitMap64, expired: bool = False) -> RemoveMessages:
    seqs.run_optimize()
    return RemoveMessages(seqs.serialize(), expired=expired)


encode: Callable[[WriteMeta | Command | RegistryCommand], bytes] = msgpack.Encoder().encode
decode_command: Callable[[bytes], Command] = msgpack.Decoder(Command).decode
decode_write_meta: Callable[[bytes], WriteMeta] = msgpack.Decoder(WriteMeta).decode
decode_registry: Callable[[bytes], RegistryCommand] = msgpack.Decoder(RegistryCommand).decode
