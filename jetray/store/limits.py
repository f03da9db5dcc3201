"""The store's limits: fixed ones, and those that the configuration can set."""

from typing import Final

from msgspec import Struct

KIB: Final = 1024
MIB: Final = 1024 * KIB

# A segment is closed at this many messages, which bounds all work that is done per segment. An
# entry counts as at least MIN_MESSAGES_PER_ENTRY messages.
SEGMENT_MESSAGES: Final = 60_000
MIN_MESSAGES_PER_ENTRY: Final = 4

RECENT_ENTRIES: Final = 256  # the newest entries are served from memory
SMALL_APPEND_BYTES: Final = 64 * KIB  # appends under this size have zeros written ahead of them
SCAN_BYTES: Final = 256 * KIB  # read at a time, when looking for record boundaries

# Replaying a command takes longer than replaying as many bytes of messages.
COMMAND_REPLAY_COST: Final = 8

# A run that the store makes itself is short, since reading one message reads its whole run.
PACKED_RUN_BYTES: Final = 64 * KIB
PACKED_RUN_MESSAGES: Final = 512
RUNS_PER_JOB: Final = 8
CHUNK_RUNS = 16  # in one chunk of a snapshot, however small their messages are
INDEX_BYTES_PER_JOB: Final = 256 * KIB
REWRITES_PER_ROUND: Final = 4  # files written before the ones they replace are removed
ERASURE_PIECES: Final = 4  # an erasure cuts a full segment into these, to copy less next time
MERGE_FILES: Final = 4  # this many small neighbours are merged even if all their messages are live

# An idle store saves a checkpoint to free a little space, once it has been idle for as long as its
# manifest would take to write at this rate.
IDLE_CHECKPOINT_BYTES_PER_S: Final = 16 * KIB

READ_MESSAGES: Final = 1024  # sequences that a read takes from its argument at a time
EXPORT_MESSAGES: Final = 8192
EXPORT_TRIES: Final = 64  # each finds one more damaged run, and leaves it out of the next
SCRUB_RECORDS: Final = 1024  # checked in one slice, however small they are
SHARED_SUBJECTS: Final = 256  # a segment with no more subjects keeps them as objects
MAX_FRAME_BYTES: Final = 2048 * MIB  # one piece of a snapshot: a run, a part or a machine's state
MAX_FILLED_ENTRIES: Final = 1_000_000  # salvage closes up a longer gap in the log


class Limits(Struct, frozen=True):
    """The sizes of one replica's segments, checkpoints and caches."""

    segment_bytes: int = 16 * MIB
    """The size at which a log segment is closed and the next one begins. A segment also ends at
    60,000 messages or 15,000 entries.
    """
    checkpoint_bytes: int = 32 * MIB
    """How many bytes of log are written between checkpoints, which bounds what a restart replays. A
    command's bytes count eight times, and the interval grows with the checkpoint's own size.
    """
    checkpoint_entries: int = 10_000
    """How many log entries are written between checkpoints. The interval grows with the
    checkpoint's own size.
    """
    reserve_bytes: int = 256 * MIB
    """With less free disk space than this, streams refuse writes. That leaves room to delete
    messages and compact files. In case another program takes that room, each node also sets aside
    an eighth of this in a file.
    """
    keep_log_bytes: int = 64 * MIB
    """How much dead log is kept so that a slow follower needs no snapshot. If the live messages
    take more than this, their size is the limit.
    """
    cache_bytes: int = 4 * MIB
    """The memory that a replica uses for recent log entries, with as much again for messages that
    were read. Both caches are freed when writes pause.
    """
    zero_ahead_bytes: int = 1 * MIB
    """The most zeros that are written ahead of a small append, so that most syncs need not record a
    new file size.
    """

    @property
    def reserve_file_bytes(self) -> int:
        """The full size of a node's reserve."""
        return self.reserve_bytes // 8


MEMORY_LIMITS: Final = Limits(
    segment_bytes=2 * MIB,
    checkpoint_bytes=8 * MIB,
    reserve_bytes=0,
    keep_log_bytes=16 * MIB,
    cache_bytes=1 * MIB,
    zero_ahead_bytes=0,
)
