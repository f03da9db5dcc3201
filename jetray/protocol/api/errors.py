"""JetStream's errors. Clients match on the codes, and some on the words.

Each is declared once and called to make the exception: `raise WRONG_LAST_SEQUENCE(7)`.
"""

from msgspec import Struct


class ErrorBody(Struct, frozen=True, gc=False):
    """The `error` member of a response."""

    code: int
    err_code: int
    description: str


class ErrorReply(Struct):
    """Any API response, as a client reads it to see whether it is an error."""

    error: ErrorBody | None = None


class ApiError(Exception):
    """A refusal of a request or a publish, which reaches the client as a JSON `error`."""

    def __init__(self, body: ErrorBody) -> None:
        super().__init__(body.description)
        self.body = body


class ErrorType(Struct, frozen=True):
    """One kind of error: its HTTP-like code, JetStream's code, and a template for its text."""

    code: int
    err_code: int
    text: str

    def __call__(self, *details: object) -> ApiError:
        return ApiError(ErrorBody(self.code, self.err_code, self.text.format(*details)))


# Requests and accounts
CATALOG_FULL = ErrorType(400, 10002, "resource limits exceeded: the cluster's catalog is full")
BAD_REQUEST = ErrorType(400, 10003, "bad request")
INSUFFICIENT_RESOURCES = ErrorType(503, 10023, "insufficient resources: {}")
INVALID_JSON = ErrorType(400, 10025, "invalid JSON: {}")
MEMORY_EXCEEDED = ErrorType(500, 10028, "insufficient memory resources available")
REQUEST_NOT_EMPTY = ErrorType(400, 10038, "expected an empty request payload")
STORAGE_EXCEEDED = ErrorType(500, 10047, "insufficient storage resources available")
PEDANTIC = ErrorType(400, 10157, "pedantic mode: {}")
TOO_MANY_REQUESTS = ErrorType(429, 10167, "too many requests")
REQUIRED_API_LEVEL = ErrorType(412, 10185, "JetStream minimum api level required")

# The cluster
OUTCOME_UNKNOWN = ErrorType(503, 10004, "incomplete results: the request may yet take effect")
CLUSTER_NO_PEERS = ErrorType(400, 10005, "{}")
CLUSTER_UNAVAILABLE = ErrorType(503, 10008, "JetStream system temporarily unavailable")
CLUSTER_TAGS = ErrorType(400, 10011, "tags placement not supported for operation")
PEER_NOT_MEMBER = ErrorType(400, 10040, "peer not a member")
SERVER_NOT_MEMBER = ErrorType(400, 10044, "server is not a member of the cluster")
REPLICAS_NEED_CLUSTER = ErrorType(
    500, 10074, "replicas > 1 not supported in non-clustered mode: {}"
)
PEER_REMAP = ErrorType(503, 10075, "peer remap failed")
MOVE_AND_SCALE = ErrorType(400, 10123, "can not move and scale a stream in a single update")
MOVE_IN_PROGRESS = ErrorType(400, 10124, "stream move already in progress")
RECONFIGURE_NOT_IN_PROGRESS = ErrorType(400, 10129, "stream reconfiguration not in progress")
REPLICAS_NEGATIVE = ErrorType(400, 10133, "replicas count cannot be negative")
RESCUE_NOT_APPLIED = ErrorType(400, 10224, "JetStream system rescue not applied: {}")

# Streams
MAXIMUM_STREAMS = ErrorType(400, 10027, "maximum number of streams reached")
NO_MESSAGE_FOUND = ErrorType(404, 10037, "no message found")
SEQUENCE_NOT_FOUND = ErrorType(400, 10043, "sequence {} not found")
STREAM_GENERAL = ErrorType(500, 10051, "{}")
STREAM_INVALID_CONFIG = ErrorType(500, 10052, "{}")
STREAM_NAME_MISMATCH = ErrorType(400, 10056, "stream name in subject does not match request")
MESSAGE_DELETE_FAILED = ErrorType(500, 10057, "{}")
STREAM_NAME_IN_USE = ErrorType(
    400, 10058, "stream name already in use with a different configuration"
)
STREAM_NOT_FOUND = ErrorType(404, 10059, "stream not found")
STREAM_SUBJECT_OVERLAP = ErrorType(400, 10065, "subjects overlap with an existing stream")
STREAM_SEALED = ErrorType(400, 10109, "invalid operation on sealed stream")
PURGE_FAILED = ErrorType(500, 10110, "{}")
MAX_STREAM_BYTES_EXCEEDED = ErrorType(
    400, 10122, "stream max bytes exceeds account limit max stream bytes"
)
MAX_BYTES_REQUIRED = ErrorType(400, 10113, "account requires a stream config to have max bytes set")
STREAM_NAME_HAS_PATH = ErrorType(400, 10128, "Stream name can not contain path separators")

# Publishing
MESSAGE_TOO_LARGE = ErrorType(400, 10054, "message size exceeds maximum allowed")
WRONG_STREAM = ErrorType(400, 10060, "expected stream does not match")
WRONG_LAST_MESSAGE_ID = ErrorType(400, 10070, "wrong last msg ID: {}")
WRONG_LAST_SEQUENCE = ErrorType(400, 10071, "wrong last sequence: {}")
STORE_FAILED = ErrorType(503, 10077, "{}")
HEADERS_TOO_LARGE = ErrorType(400, 10097, "header size exceeds maximum allowed of 64k")
ROLLUP_FAILED = ErrorType(500, 10111, "{}")
WRONG_LAST_SEQUENCE_IN_BATCH = ErrorType(400, 10164, "wrong last sequence")
MESSAGE_TTL_INVALID = ErrorType(400, 10165, "invalid per-message TTL")
MESSAGE_TTL_DISABLED = ErrorType(400, 10166, "per-message TTL is disabled")
GUARD_WITHOUT_SEQUENCE = ErrorType(
    400, 10193, "missing sequence for expected last sequence per subject"
)
SOURCE_HEADER_NOT_ALLOWED = ErrorType(400, 10227, "message stream source header is not allowed")

# Sources, mirrors and transforms
MIRROR_FAILED = ErrorType(500, 10029, "{}")
MIRROR_MESSAGE_SIZE = ErrorType(400, 10030, "stream mirror must have max message size >= source")
MIRROR_WITH_SOURCES = ErrorType(400, 10031, "stream mirrors can not also contain other sources")
MIRROR_WITH_SUBJECTS = ErrorType(400, 10034, "stream mirrors can not contain subjects")
SOURCE_FAILED = ErrorType(500, 10045, "{}")
SOURCE_MESSAGE_SIZE = ErrorType(400, 10046, "stream source must have max message size >= target")
MIRROR_NOT_UPDATABLE = ErrorType(400, 10055, "stream mirror configuration can not be updated")
SOURCE_DUPLICATE = ErrorType(400, 10140, "duplicate source configuration detected")
SOURCE_NAME_INVALID = ErrorType(400, 10141, "sourced stream name is invalid")
MIRROR_NAME_INVALID = ErrorType(400, 10142, "mirrored stream name is invalid")
MIRROR_WITH_FIRST_SEQ = ErrorType(
    400, 10143, "stream mirrors can not have first sequence configured"
)
SOURCE_BOTH_FILTERS = ErrorType(
    400, 10144, "source with multiple subject transforms cannot also have a single subject filter"
)
SOURCE_FILTER_INVALID = ErrorType(400, 10145, "source transform source: {}")
SOURCE_DESTINATION_INVALID = ErrorType(400, 10146, "source transform: {}")
SOURCE_FILTERS_OVERLAP = ErrorType(400, 10147, "source filters can not overlap")
MIRROR_BOTH_FILTERS = ErrorType(
    400, 10150, "mirror with multiple subject transforms cannot also have a single subject filter"
)
MIRROR_FILTER_INVALID = ErrorType(400, 10151, "mirror transform source: {}")
MIRROR_FILTERS_OVERLAP = ErrorType(400, 10152, "mirror subject filters can not overlap")
MIRROR_DESTINATION_INVALID = ErrorType(400, 10154, "mirror transform: {}")
TRANSFORM_SOURCE_INVALID = ErrorType(400, 10155, "stream transform source: {}")
TRANSFORM_DESTINATION_INVALID = ErrorType(400, 10156, "stream transform: {}")
MIRROR_WITH_COUNTERS = ErrorType(400, 10173, "stream mirrors can not also calculate counters")
MIRROR_WITH_SCHEDULES = ErrorType(400, 10186, "stream mirrors can not also schedule messages")
SOURCE_WITH_SCHEDULES = ErrorType(400, 10187, "stream source can not also schedule messages")
MIRROR_WITH_ATOMIC = ErrorType(400, 10198, "stream mirrors can not also use atomic publishing")
MIRROR_WITH_FAST = ErrorType(400, 10209, "stream mirrors can not also use batch publishing")

# Schedules
SCHEDULES_DISABLED = ErrorType(400, 10188, "message schedules is disabled")
SCHEDULE_PATTERN_INVALID = ErrorType(400, 10189, "message schedules pattern is invalid")
SCHEDULE_TARGET_INVALID = ErrorType(400, 10190, "message schedules target is invalid")
SCHEDULE_TTL_INVALID = ErrorType(400, 10191, "message schedules invalid per-message TTL")
SCHEDULE_ROLLUP_INVALID = ErrorType(400, 10192, "message schedules invalid rollup")
SCHEDULE_SOURCE_INVALID = ErrorType(400, 10203, "message schedules source is invalid")
SCHEDULER_INVALID = ErrorType(400, 10212, "message schedules invalid scheduler")
SCHEDULE_ZONE_INVALID = ErrorType(400, 10223, "message schedules time zone is invalid")

# Counters
COUNTER_DISABLED = ErrorType(400, 10168, "message counters is disabled")
COUNTER_INCREMENT_MISSING = ErrorType(400, 10169, "message counter increment is missing")
COUNTER_HAS_PAYLOAD = ErrorType(400, 10170, "message counter has payload")
COUNTER_INCREMENT_INVALID = ErrorType(400, 10171, "message counter increment is invalid")
COUNTER_BROKEN = ErrorType(400, 10172, "message counter is broken")

# Atomic and fast-ingest batches
ATOMIC_DISABLED = ErrorType(400, 10174, "atomic publish is disabled")
ATOMIC_SEQUENCE_MISSING = ErrorType(400, 10175, "atomic publish sequence is missing")
ATOMIC_INCOMPLETE = ErrorType(400, 10176, "atomic publish batch is incomplete")
ATOMIC_UNSUPPORTED_HEADER = ErrorType(400, 10177, "atomic publish unsupported header used: {}")
ATOMIC_ID_INVALID = ErrorType(400, 10179, "atomic publish batch ID is invalid")
ATOMIC_TOO_LARGE = ErrorType(400, 10199, "atomic publish batch is too large: {}")
ATOMIC_COMMIT_INVALID = ErrorType(400, 10200, "atomic publish batch commit is invalid")
ATOMIC_DUPLICATE = ErrorType(400, 10201, "atomic publish batch contains duplicate message id")
FAST_DISABLED = ErrorType(400, 10205, "batch publish is disabled")
FAST_PATTERN_INVALID = ErrorType(400, 10206, "batch publish pattern is invalid")
FAST_ID_INVALID = ErrorType(400, 10207, "batch publish ID is invalid")
FAST_ID_UNKNOWN = ErrorType(400, 10208, "batch publish ID unknown")
ATOMIC_TOO_MANY = ErrorType(429, 10210, "atomic publish too many inflight")
FAST_TOO_MANY = ErrorType(429, 10211, "batch publish too many inflight")

# Consumers
CONSUMER_CREATE = ErrorType(500, 10012, "{}")
CONSUMER_NOT_FOUND = ErrorType(404, 10014, "consumer not found")
CONSUMER_DURABLE_NOT_IN_SUBJECT = ErrorType(
    400, 10016, "consumer expected to be durable but no durable name set in subject"
)
CONSUMER_NAME_MISMATCH = ErrorType(
    400, 10017, "consumer name in subject does not match durable name in request"
)
CONSUMER_DURABLE_NOT_SET = ErrorType(
    400, 10018, "consumer expected to be durable but a durable name was not set"
)
CONSUMER_EPHEMERAL_WITH_DURABLE = ErrorType(
    400, 10020, "consumer expected to be ephemeral but a durable name was set in request"
)
MAXIMUM_CONSUMERS = ErrorType(400, 10026, "maximum consumers limit reached")
CONSUMER_DELIVER_WILDCARDS = ErrorType(400, 10079, "consumer deliver subject has wildcards")
CONSUMER_PUSH_MAX_WAITING = ErrorType(400, 10080, "consumer in push mode can not set max waiting")
CONSUMER_DELIVER_CYCLE = ErrorType(400, 10081, "consumer deliver subject forms a cycle")
CONSUMER_MAX_PENDING_NEEDS_ACKS = ErrorType(
    400, 10082, "consumer requires ack policy for max ack pending"
)
CONSUMER_SMALL_HEARTBEAT = ErrorType(400, 10083, "consumer idle heartbeat needs to be >= 100ms")
CONSUMER_PULL_NEEDS_ACKS = ErrorType(
    400, 10084, "consumer in pull mode requires explicit ack policy on workqueue stream"
)
CONSUMER_PULL_RATE_LIMIT = ErrorType(
    400, 10086, "consumer in pull mode can not have rate limit set"
)
CONSUMER_HEARTBEAT_NEEDS_PUSH = ErrorType(
    400, 10088, "consumer idle heartbeat requires a push based consumer"
)
CONSUMER_FLOW_CONTROL_NEEDS_PUSH = ErrorType(
    400, 10089, "consumer flow control requires a push based consumer"
)
CONSUMER_INVALID_POLICY = ErrorType(400, 10094, "{}")
CONSUMER_INVALID_SAMPLING = ErrorType(
    400, 10095, "failed to parse consumer sampling configuration: {}"
)
WORKQUEUE_NEEDS_EXPLICIT_ACK = ErrorType(400, 10098, "workqueue stream requires explicit ack")
WORKQUEUE_MULTIPLE_UNFILTERED = ErrorType(
    400, 10099, "multiple non-filtered consumers not allowed on workqueue stream"
)
WORKQUEUE_FILTER_NOT_UNIQUE = ErrorType(
    400, 10100, "filtered consumer not unique on workqueue stream"
)
WORKQUEUE_NEEDS_DELIVER_ALL = ErrorType(
    400, 10101, "consumer must be deliver all on workqueue stream"
)
CONSUMER_NAME_TOO_LONG = ErrorType(400, 10102, "consumer name is too long, maximum allowed is {}")
CONSUMER_DESCRIPTION_TOO_LONG = ErrorType(
    400, 10107, "consumer description is too long, maximum allowed is {}"
)
CONSUMER_FLOW_CONTROL_NEEDS_HEARTBEAT = ErrorType(
    400, 10108, "consumer with flow control also needs heartbeats"
)
CONSUMER_INVALID_DELIVER_SUBJECT = ErrorType(400, 10112, "invalid push consumer deliver subject")
CONSUMER_MAX_EXPIRES_TOO_SMALL = ErrorType(
    400, 10115, "consumer max request expires needs to be >= 1ms"
)
CONSUMER_MAX_DELIVER_BACKOFF = ErrorType(
    400, 10116, "max deliver is required to be > length of backoff values"
)
CONSUMER_MAX_PENDING_EXCESS = ErrorType(
    400, 10121, "consumer max ack pending exceeds system limit of {}"
)
CONSUMER_REPLICAS_EXCEED_STREAM = ErrorType(
    400, 10126, "consumer config replica count exceeds parent stream"
)
CONSUMER_NAME_HAS_PATH = ErrorType(400, 10127, "Consumer name can not contain path separators")
CONSUMER_FILTER_MISMATCH = ErrorType(
    400, 10131, "Consumer create request did not match filtered subject from create subject"
)
CONSUMER_REPLICAS_MUST_MATCH = ErrorType(
    400, 10134, "consumer config replicas must match interest retention stream's replicas"
)
CONSUMER_METADATA_TOO_LARGE = ErrorType(400, 10135, "consumer metadata exceeds maximum size of {}")
CONSUMER_BOTH_FILTER_FIELDS = ErrorType(
    400, 10136, "consumer cannot have both FilterSubject and FilterSubjects specified"
)
CONSUMER_FILTERS_IN_SUBJECT_API = ErrorType(
    400, 10137, "consumer with multiple subject filters cannot use subject based API"
)
CONSUMER_FILTERS_OVERLAP = ErrorType(400, 10138, "consumer subject filters cannot overlap")
CONSUMER_EMPTY_FILTER = ErrorType(400, 10139, "consumer filter in FilterSubjects cannot be empty")
CONSUMER_EXISTS = ErrorType(400, 10148, "consumer already exists")
CONSUMER_DOES_NOT_EXIST = ErrorType(400, 10149, "consumer does not exist")
CONSUMER_INACTIVE_THRESHOLD_EXCESS = ErrorType(
    400, 10153, "consumer inactive threshold exceeds system limit of {}"
)
CONSUMER_PRIORITY_WITHOUT_GROUP = ErrorType(
    400, 10159, "Setting PriorityPolicy requires at least one PriorityGroup to be set"
)
CONSUMER_UNKNOWN_PRIORITY_GROUP = ErrorType(
    400, 10160, "Provided priority group does not exist for this consumer"
)
CONSUMER_EMPTY_GROUP_NAME = ErrorType(400, 10161, "Group name cannot be an empty string")
CONSUMER_INVALID_GROUP_NAME = ErrorType(
    400,
    10162,
    "Valid priority group name must match A-Z, a-z, 0-9, -_/=)+ and may not exceed 16 characters",
)
CONSUMER_PUSH_WITH_PRIORITY = ErrorType(
    400, 10178, "priority groups can not be used with push consumers"
)
CONSUMER_ACK_WAIT_NEGATIVE = ErrorType(400, 10183, "consumer ack wait needs to be positive")
CONSUMER_BACKOFF_NEGATIVE = ErrorType(400, 10184, "consumer backoff needs to be positive")
CONSUMER_GROUPS_WITHOUT_POLICY = ErrorType(
    400, 10196, "consumer can not have priority groups when policy is none"
)
CONSUMER_PINNED_TTL_WITHOUT_POLICY = ErrorType(
    400, 10197, "PinnedTTL cannot be set when PriorityPolicy is none"
)
CONSUMER_INVALID_RESET = ErrorType(400, 10204, "invalid reset: {}")
