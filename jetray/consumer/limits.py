"""The bounds on a consumer's sizes and timing. Only those in `Limits` can be configured."""

from typing import Final

from msgspec import Struct, field

BATCH_MESSAGES: Final = 1024  # made ready for delivery at one time
TURN_MESSAGES: Final = 4096  # delivered, or found overdue, in one loop turn
RUN_MESSAGES = 8  # for one inbox, from which they are worth an envelope of their own
# While an entry awaits its commit the next one grows, unless it has this many deliveries.
BULK_MESSAGES: Final = 64
ENTRIES_IN_FLIGHT: Final = 2  # at most, even then
UNSENT_BYTES: Final = 4 << 20  # of deliveries in one entry
IDLE_S = 5.0  # with no pull or ack, before a leader may move to another actor
LAZY_COMMANDS: Final = 256  # that may wait for an entry that something else calls for
UNLOGGED_DELIVERIES: Final = 4096  # that an ordered consumer makes directly, between entries
ACK_DELAY_S: Final = 0.005  # that an ack may wait for such an entry, if nothing waits for the ack

FETCH_BYTES: Final = 1 << 20
MIN_READ_AHEAD: Final = 64  # messages
MAX_READ_AHEAD: Final = 4096
REMOVE_MESSAGES: Final = 4096  # that the stream is asked to remove at one time
GONE_ADVISORIES = 1024  # at one time, for unacknowledged messages that the stream has dropped

EXTRA_WAITING_PULLS: Final = 65_536  # pulls past `max_waiting`, for messages that are on their way
BARRIER_WAITERS: Final = 65_536  # requests that wait for the stream's read index
PULL_BYTES: Final = 4096  # of one pull request
REASON_BYTES: Final = 1024  # kept of the reason given for terminating a message
RETRIED_ERRORS: Final = 4096  # errors that are kept for messages with deliveries left
DEAD_LETTERS_IN_FLIGHT: Final = 256
MAX_REPLAYS = 65_536  # unfinished, for one consumer

KEYS_AT_ONCE: Final = 4096  # messages whose keys a group asks for
TURN_LEASES: Final = 256  # that a group ends, as overdue, in one loop turn
REMEMBERED_KEYS = 32_768  # at least; for these a group knows which member had the last message

# A group with state.
MAX_VALUES = 100_000_000
MAX_TARGETS = 256  # streams that it has outputs waiting for
OUTPUT_OVERHEAD_BYTES: Final = 64  # that an output counts for in its queue, beside its own
DRAFT_RECORDS = 8192  # in the next entry, from which commits are told to try again
DRAFT_RECORD_BYTES: Final = 8 << 20  # likewise
TURN_VALUE_READS = 512  # from disk, in one loop turn
TURN_READ_BYTES = 16 << 20  # that those may take
EXPIRED_VALUES: Final = 2048  # removed by one entry
SENT_OUTPUTS = 4096  # in one request to a stream
SENT_OUTPUT_BYTES: Final = 512 << 10
TURN_TARGETS: Final = 4  # that are sent a request in one loop turn
OUTBOX_CLOSED_S = 15.0  # after a deletion has last asked for that
MAX_LISTINGS = 16  # of values, open at one time
LISTING_IDLE_S = 60.0
LISTING_PAGE_BYTES: Final = 512 << 10  # of records, unless one alone is larger

INITIAL_FLOW_BYTES: Final = 2 << 20  # a push consumer's window, which doubles with each answer
MAX_FLOW_BYTES: Final = 32 << 20
RATE_BURST_BYTES: Final = 1 << 20

FIRST_RETRY_S: Final = 0.1
RETRY_S: Final = 0.3
MAX_RETRY_S: Final = 2.0
REPLAY_STALL_S: Final = 1.0  # that other messages wait for a replay's dead letter to be read
WATCH_RETRY_S: Final = 0.5  # for a gateway to say whether anyone listens to a push consumer
# A watcher's heartbeat comes up to this share of its interval early, to go out with others'.
HEARTBEAT_SLACK: Final = 0.05
LINGER_S: Final = 2.0  # after the last demand, before what was read ahead is dropped
FIRST_INFO_WAIT_S = 1.0  # that a new push consumer holds back, for its creator to see it unused
ORPHANED_PULL_WAIT_S: Final = 2.0  # for a new leader, before orphaned pulls get their status anyway
INACTIVE_GRACE_S: Final = 0.1


class Limits(Struct, frozen=True):
    """The `consumer` section of the configuration."""

    read_ahead_bytes: int = 4 << 20
    """How much of its backlog a consumer's leader reads ahead of its clients. It is dropped after 2
    s with no demand.
    """
    value_cache_bytes: int = 32 << 20
    """The memory in which the leader of a group with state keeps the values that it last used.
    Others are read from disk.
    """
    outbox_bytes: int = 256 << 20
    """How much a group with state may have waiting for one stream. Each output counts for 64 bytes
    more than it has. Past that, commits with outputs for that stream are told to try again.
    """
    stream_replica_timeout_s: float = field(name="patience_s", default=3.0)
    """How long a consumer's leader waits for the stream replica on its own node before it transfers
    the leadership.
    """
    read_index_timeout_s: float = field(name="sync_s", default=4.0)
    """How long consumer info and `no_wait` pulls wait for the stream's leader to give its read
    index. After that, info fails with 10008 and the pull with 408.
    """
    quorum_lost_s: float = 5.0
    """How long a consumer may be without a leader before its last leader raises the `QUORUM_LOST`
    advisory.
    """
