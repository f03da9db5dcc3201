"""The sizes and times that bound a bulk read or write."""

PAGE_MESSAGES = 16_384  # in the answer to one pull or direct get
PAGE_BYTES = 8 << 20  # the same; a larger message comes alone
GETS_IN_FLIGHT = 256  # where each message needs a request of its own
READ_TASK_BYTES = 32 << 20  # that a read task is meant to get
BLOCK_BYTES = 64 << 20  # that it holds at most, before it yields them
READ_RETRIES = 3  # of a read task whose worker dies
REMEMBERED_BLOCKS = 100_000  # of a program's latest reads, to compare their retries with
MIN_TASK_MESSAGES = 10_000  # a smaller read task costs more to start than to run
CONSUMER_IDLE_S = 5.0  # after which the server removes the consumer of a reader that was killed

WRITE_TASK_BYTES = 64 << 20  # that a write task gets at least, if there are that many
ENCODED_BYTES = 8 << 20  # of rows that it checks and encodes at a time
ROUND_MESSAGES = 16_384  # that a writer has in flight
PART_MESSAGES = 2048  # of those, that it frames and sends at a time
BATCH_MESSAGES = 1000  # in flight in an atomic batch: the most that a server takes by default
ROUND_BYTES = 4 << 20  # in flight; a larger message goes alone
SUBJECT_BYTES = 4000  # with its reply subject and sizes, it fits a default protocol line
# How long a publish may be on its way to a leader. A gateway holds one for up to 4 s.
TRANSIT_S = 5.0

SILENCE_S = 5.0  # without a reply, after which a connection is given up
RETRY_PAUSE_S = 0.1
PATIENCE_S = 60.0  # without progress, after which a read or write fails
