"""A stream's sizes and timing: fixed constants, and the `Limits` that an operator may set."""

from typing import Annotated, Final

from msgspec import Meta, Struct, field

BATCH_ID_BYTES: Final = 64
INCREMENT_DIGITS: Final = 1000
SUBJECT_DETAILS = 100_000  # in one page of stream info
DELETED_DETAILS: Final = 100_000  # sequences listed in stream info
DIRECT_SUBJECTS: Final = 1024  # matched by one `multi_last` request
DIRECT_BYTES: Final = 64 << 20  # sent for one direct get
WILDCARD_ROLLUP_SUBJECTS = 16_384  # that a rollup on a subject with wildcards may have to look at
FLOW_MESSAGES: Final = 500  # between flow acks, shared among a stream's fast-ingest batches

SUBJECT_CHUNK = 83  # subjects in one dict of the subject table; each half of it fills a dict too
PACKED_SEQS = 256  # of one subject, before they move to an array or a bitmap
ARRAY_SEQS = 32_768  # of one subject, before they move to a bitmap however far apart they are
DENSE_GAP = 4096  # a subject whose sequences are on average no further apart gets a bitmap
CACHED_FILTERS: Final = 256  # sets of filters that an actor keeps parsed
STEP_SLICES: Final = 4  # slices in one step of a search, or of loading or saving the subject table
BULK_SLICES: Final = 64  # slices of messages that one entry removes
UNSAVED_SLICES: Final = 128  # a subject table of fewer messages is rebuilt, and not saved
PART_PAGES: Final = 32  # steps' worth of the subject table in one part of a checkpoint
# A draft with this many messages or bytes is proposed even while entries await their commit.
BULK_MESSAGES: Final = 256
BULK_BYTES: Final = 256 << 10
DRAFT_MESSAGES: Final = 4096  # at which a draft becomes an entry, however small they are
FEW_MESSAGES: Final = 8  # up to this many, a loop costs less than setting up work by column
SCANNED_SUBJECTS: Final = 256  # up to this many, looking at each pending subject beats an index
ENTRIES_AHEAD: Final = 3  # of one large write, proposed and not applied: they fit the store's cache
COUNTER_CACHE = 16_384  # totals kept, to save reading them back
REPEATING_SCHEDULES = 1_000_000
DAMAGE_RETRY_NS: Final = 10**9  # before schedules that could not be read or stored are tried again
# In one answer to a source or a mirror, or one envelope of republished messages.
SOURCE_BATCH_BYTES: Final = 1 << 20
SOURCE_SLICES: Final = 2  # of messages looked at for one answer
SOURCE_END_PAUSE_S = 60.0  # the longest between requests to delete a removed source's consumer
SOURCE_END_GIVE_UP_S = 3600.0  # after which an origin that has not answered them is left alone
SOURCE_UNLOGGED: Final = 100_000  # sequences that a filter passes over before that alone is logged
OUTPUT_SENDERS: Final = 100_000  # groups whose outputs a stream keeps its position in
FORMER_SOURCES: Final = 1024  # whose cursors are kept, in case they are added again
EXPIRY_GAP_S = 0.05  # between rounds of expiry and schedules, unless one has left work
EXPIRY_NOTICE_GAP_S: Final = 0.01  # between reports of expired messages to a consumer
CLOCK_CHECK_S: Final = 30.0  # the longest sleep towards a time on the wall clock, which may jump
CLOCK_STEP_NS: Final = 10**9  # message times may be this far ahead of the clock without going back
CLOCK_CHANGES: Final = 16  # corrections of the clock that a stream remembers
TIME_BREAKS: Final = 64  # sequences among its live messages at which times may go back
# The schedules, or the expired messages that leave delete markers, in one round of replication: so
# many slices, and so many more for each message published since a round that left some over.
ROUND_SLICES: Final = 4
ROUND_PER_WRITE: Final = 3
MARKER_READ_BYTES: Final = 4 << 20  # read for one slice, to tell markers from other messages
TURN_REMOVALS: Final = 8  # entries that remove messages, proposed in one loop turn
SUMMED_SLICES: Final = 32  # of messages whose sizes are summed in one loop turn

TURN_SESSIONS: Final = 128  # polls that are answered in one loop turn
WATCHER_MESSAGES: Final = 64  # delivered directly to one watcher; more go as a poll's result
WATCHER_BYTES: Final = 64 << 10  # likewise
TURN_WATCHER_MESSAGES: Final = 1024  # delivered directly in one loop turn, to all watchers together
TURN_WATCHER_BYTES: Final = 1 << 20  # likewise
FEW_CONSUMERS: Final = 8  # up to this many, trying each one's filters beats looking subjects up
POLL_RESULTS: Final = 64  # the most that one poll gets
OPEN_POLL_BYTES: Final = 512 << 10  # a poll for bodies stays open only while it has this much room
POLLED_MESSAGE_BYTES: Final = 256  # what a message takes of that room, beside its own bytes
BODY_MESSAGES: Final = 4096  # sent to a consumer in one envelope
PLACEMENT_RETRY_S: Final = 0.5
SWEEP_WAIT_S: Final = 2.0  # the longest that a reply waits for the messages it frees to be removed
EPHEMERAL_CHECK_S: Final = 1.0  # between looks for ephemeral consumers whose actor has gone


class Limits(Struct, frozen=True):
    """The `stream` section of the configuration."""

    # For a stream that sets none. -1 lifts it.
    default_max_consumers: Annotated[int, Meta(ge=-1)] = 1000
    """The most consumers that a stream may have if neither it nor its account sets a limit. -1
    lifts it.
    """
    batch_messages: int = 1000
    """The most messages in one atomic batch."""
    batches_per_stream: int = 50
    """The most atomic batches that may be open on one stream at a time."""
    batches_per_node: int = 1000
    """The most atomic batches that may be open on all the streams that one node leads."""
    batch_idle_s: float = 10.0
    """How long an atomic or fast-ingest batch may go without a message before it is abandoned."""
    staged_bytes_per_stream: int = 128 << 20
    """The most bytes that the open atomic batches of one stream may hold in memory."""
    staged_bytes_per_node: int = 1 << 30
    """The most bytes that the open atomic batches of one node may hold in memory."""
    fast_batches_per_stream: int = 1000
    """The most fast-ingest batches that may be open on one stream at a time."""
    fast_batches_per_node: int = 50_000
    """The most fast-ingest batches that may be open on all the streams that one node leads."""
    entry_bytes: int = 1 << 20
    """The target size of a Raft entry. A larger write is split into several, one per loop turn."""
    slice_size: int = 1024
    """How many messages or subjects a long job, such as a purge, handles before other work gets a
    turn.
    """
    bucket_ids: int = 8192
    """How many message ids, TTLs or schedules are checkpointed and dropped as one unit."""
    max_queued_bytes: int = field(name="held_bytes", default=64 << 20)
    """The most bytes of publishes and requests that may wait behind a long job. Further ones are
    refused with a 429 error.
    """
    max_background_reads: int = field(name="long_reads", default=256)
    """The most reads of one stream that may be spread over several loop turns at a time. Further
    ones are refused with a 429 error.
    """
    quorum_lost_s: float = 5.0
    """How long a former leader waits for a new one before it publishes the quorum-lost advisory."""
