"""The bounds of a backup, and of making and restoring one."""

BLOCK_BYTES = 4 << 20  # of one compressed block, unpacked: the most that S2 allows
NAME_BYTES = 64 << 10  # of a subject
ENTRY_BYTES = 64 << 20  # of a message, or of one consumer's state
HEAD_BYTES = 256 << 20  # of all that comes before the messages
LARGEST_SEQ = 2**62  # and count of deliveries
LATEST_NS = 2**62  # in 2116; later messages must have room for later times
MAX_PREDECESSORS = 16  # how many restores back a stream's copies are still recognized
RUN_MESSAGES = 4096
RUN_BYTES = 512 << 10
RUN_RECORDS = 2048  # of a group with state: values or outputs that are handled at one time
RECORDS_BYTES = 2 * ENTRY_BYTES  # of those, which are about `RUN_BYTES` unless one is larger
# By which a group may pass its share of `max_bytes`, beside two commits: the times and keys of
# values that had yet to commit when the share was checked.
UNCOUNTED_RECORD_BYTES = 1 << 20
LONG_RUN_MESSAGES = 32  # from which a snapshot takes a stored run whole
FILE_CHUNK_BYTES = 256 << 10  # read from a file, or sent to a server, at a time
RESTORE_FINISH_TIMEOUT_S = 3600.0  # nats-server does most of a restore's work at its end
# For which a client lets slow storage keep a server waiting. nats-server gives up after 5 s.
KEEPALIVE_S = 1.0
KEEPALIVE_BYTES = 1024  # that a restore holds back, to send one each `KEEPALIVE_S` of a stall
CLEANUP_TIMEOUT_S = 5.0  # for each step that tidies an object store as a command ends

CHUNK_BYTES = 128 << 10  # of a snapshot, unless the request says otherwise
LARGEST_CHUNK_BYTES = 1 << 20
WINDOW_BYTES = 8 << 20  # sent and not yet answered
LARGEST_WINDOW_BYTES = 32 << 20
SMALLEST_BYTES = 1024  # of a chunk and of a window
SUBSCRIBER_TIMEOUT_S = 2.0  # for a subscriber to a snapshot's subject
PREPARED_S = 5.0  # that a group with state waits for a snapshot's messages to be pinned
CLIENT_TIMEOUT_S = 15.0  # before a client is taken to have abandoned a snapshot or a restore
GATEWAY_TIMEOUT_S = 60.0  # before a stream or meta takes a gateway to have done so
RENEW_S = GATEWAY_TIMEOUT_S / 6  # between a gateway's signs that it has not
MAX_TRANSFERS = 64  # snapshots and restores under way in one gateway, and snapshots of one stream
RUNS_IN_FLIGHT = 16  # of a restore
READS_IN_FLIGHT = 3  # of a snapshot, while its stream is not being written
CHUNKS_WAITING = 64  # of a restore, received and not yet answered
BUSY_PAUSE_FACTOR = 3.0  # while its stream is written, a snapshot pauses this many times its work
