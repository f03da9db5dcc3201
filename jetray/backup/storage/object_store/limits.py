"""The sizes and timeouts of requests to an object store."""

MAX_PARTS = 10_000  # of one upload, in S3 and Google Cloud Storage
PART_BYTES = 16 << 20  # unless the expected size needs larger parts
LARGEST_PART_BYTES = 500 << 20  # so an object stays below 5 TiB
PARTS_IN_FLIGHT = 2
BATCH_BYTES = 4 << 20  # given to obstore at a time. A smaller file takes one request.
BUFFER_BYTES = 32 << 20  # that wait for a store that has stalled
COPY_BYTES = 5_000_000_000  # the most that S3 copies in one request

RANGE_BYTES = 4 << 20  # read by one request, so that no timeout depends on an object's size
RANGES_IN_FLIGHT = 4

FIRST_TIMEOUT_S = 5.0  # until a store has answered once, so that a wrong address fails quickly
FIRST_RETRIES = 2
SILENCE_TIMEOUT_S = 15.0  # after which a read or a small write is tried again
REQUEST_TIMEOUT_S = 300.0  # for one part, range or copy
RETRY_S = 60.0  # from a request's first attempt to its last
LONGEST_BACKOFF_S = 3.0

LOCK_RENEW_S = 3.0
LOCK_FRESH_S = 10.0  # after a renewal, within which its holder may begin a write
LOCK_TRUSTED_S = 20.0  # after a renewal, at which its holder gives up a write that is under way
LOCK_EXPIRY_S = 30.0  # without a renewal, after which another command takes the lock
