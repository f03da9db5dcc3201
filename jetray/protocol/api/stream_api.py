"""JetStream's stream API: configs and their rules, and the other requests about a stream.

Durations are in nanoseconds, and a limit of -1 is no limit.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Struct, field, to_builtins
from msgspec.structs import asdict, replace

from jetray.protocol.api import api_json, errors, go_json, stream_sources
from jetray.protocol.api.api_json import Int32, Int64, Strict, Unsigned
from jetray.protocol.api.errors import STREAM_INVALID_CONFIG as INVALID
from jetray.protocol.api.stream_sources import Republish, StreamSource, SubjectTransform
from jetray.protocol.subjects import covers, is_valid_filter, overlap

READS_KEY = "jetray.reads"
MAX_REPLICAS = 5
MAX_SUBJECTS = 1024  # in one config; each is compared with every other
SHORTEST_WINDOW_NS = 100_000_000
DEFAULT_DUPLICATE_WINDOW_NS = 120 * 10**9
LARGEST_FIRST_SEQ = 2**62

# The one policy that nats-server takes in any letter case.
_Discard = Annotated[
    Literal["old", "new"], go_json.respelled(lambda v: v.lower() if isinstance(v, str) else v)
]


class Placement(Strict, frozen=True, omit_defaults=True):
    """Which nodes a stream may be on. `preferred` is only for a step-down."""

    cluster: str = field(name="cluster", default="")
    tags: tuple[str, ...] = field(name="tags", default=())
    preferred: str = field(name="preferred", default="")


class ConsumerLimits(Strict, frozen=True, omit_defaults=True):
    """A stream's defaults and maximums for its consumers."""

    inactive_threshold: Int64 = field(name="inactive_threshold", default=0)
    max_ack_pending: Int64 = field(name="max_ack_pending", default=0)


class StreamConfig(Strict, frozen=True):
    """A stream's config, with JetStream's field names."""

    name: str = field(name="name", default="")
    description: str = field(name="description", default="")
    subjects: tuple[str, ...] = field(name="subjects", default=())
    retention: Literal["limits", "interest", "workqueue"] = field(
        name="retention", default="limits"
    )
    max_consumers: Int64 = field(name="max_consumers", default=-1)
    max_msgs: Int64 = field(name="max_msgs", default=-1)
    max_bytes: Int64 = field(name="max_bytes", default=-1)
    max_age: Int64 = field(name="max_age", default=0)
    max_msgs_per_subject: Int64 = field(name="max_msgs_per_subject", default=-1)
    max_msg_size: Int32 = field(name="max_msg_size", default=-1)
    discard: _Discard = field(name="discard", default="old")
    storage: Literal["file", "memory"] = field(name="storage", default="file")
    num_replicas: Int64 = field(name="num_replicas", default=1)
    no_ack: bool = field(name="no_ack", default=False)
    duplicate_window: Int64 = field(name="duplicate_window", default=0)
    placement: Placement | None = field(name="placement", default=None)
    mirror: StreamSource | None = field(name="mirror", default=None)
    sources: tuple[StreamSource, ...] = field(name="sources", default=())
    compression: Literal["none", "s2"] = field(name="compression", default="none")
    first_seq: Unsigned = field(name="first_seq", default=0)
    subject_transform: SubjectTransform | None = field(name="subject_transform", default=None)
    republish: Republish | None = field(name="republish", default=None)
    allow_direct: bool = field(name="allow_direct", default=False)
    mirror_direct: bool = field(name="mirror_direct", default=False)
    discard_new_per_subject: bool = field(name="discard_new_per_subject", default=False)
    sealed: bool = field(name="sealed", default=False)
    deny_delete: bool = field(name="deny_delete", default=False)
    deny_purge: bool = field(name="deny_purge", default=False)
    allow_rollup_hdrs: bool = field(name="allow_rollup_hdrs", default=False)
    consumer_limits: ConsumerLimits = field(name="consumer_limits", default=ConsumerLimits())
    allow_msg_ttl: bool = field(name="allow_msg_ttl", default=False)
    subject_delete_marker_ttl: Int64 = field(name="subject_delete_marker_ttl", default=0)
    allow_msg_counter: bool = field(name="allow_msg_counter", default=False)
    allow_atomic: bool = field(name="allow_atomic", default=False)
    allow_msg_schedules: bool = field(name="allow_msg_schedules", default=False)
    persist_mode: Literal["", "default", "async"] = field(name="persist_mode", default="")
    allow_batched: bool = field(name="allow_batched", default=False)
    metadata: dict[str, str] = field(name="metadata", default_factory=dict)

    @property
    def origins(self) -> tuple[StreamSource, ...]:
        """The streams that this one mirrors or sources."""
        return (self.mirror,) if self.mirror else self.sources

    @property
    def local_reads(self) -> bool:
        """Whether any replica may answer a direct get, even if it is behind."""
        return self.metadata.get(READS_KEY) == "local"


class _ConfigRequest(StreamConfig, frozen=True):
    pedantic: bool = False


class Predecessor(Struct, frozen=True):
    """A stream whose backup another was restored from. The two agree up to `last_seq`."""

    created_ns: Int64 = field(name="created_ns")
    last_seq: Int64 = field(name="last_seq")
    epoch: Int64 = field(name="epoch")


class InfoRequest(Strict, frozen=True):
    """The body of `STREAM.INFO`."""

    offset: Int64 = 0
    deleted_details: bool = False
    subjects_filter: str = ""


class PurgeRequest(Strict, frozen=True):
    """The body of `STREAM.PURGE`."""

    seq: Unsigned = 0
    filter: str = ""
    keep: Unsigned = 0


class DeleteMessageRequest(Strict, frozen=True):
    """The body of `STREAM.MSG.DELETE`."""

    seq: Unsigned = 0
    no_erase: bool = False


class StoredMessage(Struct):
    """A message as `STREAM.MSG.GET` gives it, less its subject."""

    seq: int
    time: str
    hdrs: bytes = b""
    data: bytes = b""


class GetMessageResponse(Struct):
    """The response to `STREAM.MSG.GET`."""

    message: StoredMessage


class GetMessageRequest(Strict, frozen=True):
    """The body of `STREAM.MSG.GET` and of a direct get."""

    seq: Unsigned = 0
    last_by_subj: str = ""
    next_by_subj: str = ""
    start_time: str | None = None
    no_hdr: bool = False
    # The other fields are for direct gets only.
    batch: Int64 = 0
    max_bytes: Int64 = 0
    multi_last: tuple[str, ...] = ()
    up_to_seq: Unsigned = 0
    up_to_time: str | None = None


class StepDownRequest(Strict, frozen=True):
    """The body of a `LEADER.STEPDOWN` request."""

    placement: Placement | None = None


_UNSET = StreamConfig()
_LIMITS = ("max_msgs", "max_msgs_per_subject", "max_bytes", "max_msg_size", "max_consumers")
_SHOWN_WHEN_EMPTY = frozenset(
    (
        "max_age",
        "allow_direct",
        "mirror_direct",
        "sealed",
        "deny_delete",
        "deny_purge",
        "allow_rollup_hdrs",
        "consumer_limits",
        "allow_msg_ttl",
    )
)
_API_LEVELS = {
    "allow_msg_ttl": 1,
    "allow_msg_schedules": 2,
    "persist_mode": 2,
    "allow_msg_counter": 2,
    "allow_atomic": 2,
    "allow_batched": 4,
}

# Each rule is a test that is true for an invalid config, and the text. The first match counts.
_RULES: tuple[tuple[Callable[[StreamConfig], object], str], ...] = (
    (
        lambda c: not api_json.is_valid_name(c.name),
        "stream name is required and can not contain '.', '*', '>', '\\', '/'",
    ),
    (
        lambda c: len(c.name.encode()) > api_json.NAME_BYTES,
        f"stream name is too long, maximum allowed is {api_json.NAME_BYTES}",
    ),
    (
        lambda c: len(c.description.encode()) > api_json.DESCRIPTION_BYTES,
        f"stream description is too long, maximum allowed is {api_json.DESCRIPTION_BYTES}",
    ),
    (
        lambda c: api_json.metadata_bytes(c.metadata) > api_json.METADATA_BYTES,
        f"stream metadata exceeds maximum size of {api_json.METADATA_BYTES} bytes",
    ),
    (lambda c: c.num_replicas > MAX_REPLICAS, f"maximum replicas is {MAX_REPLICAS}"),
    (lambda c: c.max_age < 0, "max age can not be negative"),
    (lambda c: 0 < c.max_age < SHORTEST_WINDOW_NS, "max age needs to be >= 100ms"),
    (lambda c: c.duplicate_window < 0, "duplicates window can not be negative"),
    (
        lambda c: 0 < c.max_age < c.duplicate_window,
        "duplicates window can not be larger then max age",
    ),
    (
        lambda c: 0 < c.duplicate_window < SHORTEST_WINDOW_NS,
        "duplicates window needs to be >= 100ms",
    ),
    (lambda c: c.deny_purge and c.allow_rollup_hdrs, "roll-ups require the purge permission"),
    (lambda c: c.allow_msg_counter and c.discard == "new", "counter stream cannot use discard new"),
    (lambda c: c.allow_msg_counter and c.allow_msg_ttl, "counter stream cannot use message TTLs"),
    (
        lambda c: c.allow_msg_counter and c.allow_msg_schedules,
        "counter stream cannot use message schedules",
    ),
    (
        lambda c: c.allow_msg_counter and c.retention != "limits",
        "counter stream can only use limits retention",
    ),
    (
        lambda c: c.discard_new_per_subject and c.discard != "new",
        "discard new per subject requires discard new policy to be set",
    ),
    (
        lambda c: c.discard_new_per_subject and c.max_msgs_per_subject < 0,
        "discard new per subject requires max msgs per subject > 0",
    ),
    (lambda c: c.subject_delete_marker_ttl < 0, "subject delete marker TTL must not be negative"),
    (
        lambda c: 0 < c.subject_delete_marker_ttl < 10**9,
        "subject delete marker TTL must be at least 1 second",
    ),
    (
        lambda c: c.allow_msg_schedules and c.discard == "new",
        "message scheduling cannot use discard new",
    ),
    (
        lambda c: c.persist_mode and c.storage != "file",
        "async persist mode is only supported on file storage",
    ),
    (
        lambda c: c.persist_mode and c.num_replicas > 1,
        "async persist mode is not supported on replicated streams",
    ),
    (
        lambda c: c.persist_mode and c.allow_atomic,
        "async persist mode is not supported with atomic batch publish",
    ),
    (
        lambda c: c.mirror and c.subject_delete_marker_ttl,
        "subject delete markers forbidden on mirrors",
    ),
    (
        lambda c: c.first_seq > LARGEST_FIRST_SEQ,
        f"first_seq is too large, maximum allowed is {LARGEST_FIRST_SEQ}",
    ),
    (
        lambda c: len(c.subjects) > MAX_SUBJECTS,
        f"stream has too many subjects, maximum allowed is {MAX_SUBJECTS}",
    ),
    (
        lambda c: c.placement and c.placement.preferred,
        "preferred server not permitted in placement",
    ),
)
_UPDATE_RULES: tuple[tuple[Callable[[StreamConfig, StreamConfig], bool], str], ...] = (
    (lambda old, new: old.storage != new.storage, "change storage type"),
    (
        lambda old, new: (old.retention == "workqueue") != (new.retention == "workqueue"),
        "change retention policy to/from workqueue",
    ),
    (lambda old, new: old.sealed and not new.sealed, "unseal a sealed stream"),
    (lambda old, new: old.deny_delete and not new.deny_delete, "cancel deny message deletes"),
    (lambda old, new: old.deny_purge and not new.deny_purge, "cancel deny purge"),
    (
        lambda old, new: old.allow_msg_counter != new.allow_msg_counter,
        "change message counter setting",
    ),
    (lambda old, new: old.persist_mode != new.persist_mode, "change persist mode"),
)
_NOT_FOR_MIRRORS = {
    "first_seq": errors.MIRROR_WITH_FIRST_SEQ,
    "subjects": errors.MIRROR_WITH_SUBJECTS,
    "sources": errors.MIRROR_WITH_SOURCES,
    "allow_msg_counter": errors.MIRROR_WITH_COUNTERS,
    "allow_atomic": errors.MIRROR_WITH_ATOMIC,
    "allow_batched": errors.MIRROR_WITH_FAST,
    "allow_msg_schedules": errors.MIRROR_WITH_SCHEDULES,
}
# A setting, another that it turns on, and what a pedantic request is told instead.
_IMPLIED = (
    (
        "subject_delete_marker_ttl",
        "allow_msg_ttl",
        "subject delete marker cannot be set if message TTLs are disabled",
    ),
    (
        "subject_delete_marker_ttl",
        "allow_rollup_hdrs",
        "subject delete marker cannot be set if roll-ups are disabled",
    ),
    (
        "allow_msg_schedules",
        "allow_rollup_hdrs",
        "message scheduling cannot be set if roll-ups are disabled",
    ),
)
# Subjects that the server answers itself, the part of them that it only publishes, and their name.
_RESERVED = (
    (b"$JS.>", b"$JS.EVENT.>", "jetstream"),
    (b"$JSC.>", b"$JS.EVENT.>", "jetstream"),
    (b"$NRG.>", b"$JS.EVENT.>", "jetstream"),
    (b"$JETRAY.>", b"$JETRAY.EVENT.>", "jetray"),
    (b"$SYS.>", b"$SYS.ACCOUNT.>", "system"),
)


def decode_create(name: str, body: bytes) -> StreamConfig:
    """Decode and validate `STREAM.CREATE.<name>`. Equal requests give equal configs."""
    request = api_json.decode_request(body, _ConfigRequest)
    if request.name != name:
        raise errors.STREAM_NAME_MISMATCH()
    if "/" in name or "\\" in name:
        raise errors.STREAM_NAME_HAS_PATH()
    if request.sealed:
        raise INVALID("stream configuration for create can not be sealed")
    if request.mirror_direct and not request.mirror:
        raise INVALID("stream has no mirror but does have mirror direct")
    return _validated(request)


def decode_update(name: str, body: bytes) -> StreamConfig:
    """Decode and validate `STREAM.UPDATE.<name>`. `validated_update` checks the change."""
    config = _validated(api_json.decode_request(body, _ConfigRequest))
    if config.name != name:
        raise errors.STREAM_NAME_MISMATCH()
    return config


def check_metadata(config: StreamConfig, old: StreamConfig | None) -> None:
    """Refuse a new `jetray.*` key or value that jetray does not know. A restore is exempt."""
    before = old.metadata if old else {}
    for key in api_json.added_jetray_keys(config.metadata, before):
        if key != READS_KEY:
            raise INVALID(f"stream configuration metadata key '{key}' is not supported by jetray")
    if config.metadata.get(READS_KEY) not in (None, before.get(READS_KEY), "linearizable", "local"):
        raise INVALID(f"stream configuration metadata '{READS_KEY}' must be linearizable or local")


def validated_update(old: StreamConfig, new: StreamConfig) -> StreamConfig:
    """Return the config to store in place of `old`, or refuse a change that is not allowed."""
    check_metadata(new, old)
    for broken, change in _UPDATE_RULES:
        if broken(old, new):
            raise INVALID(f"stream configuration update can not {change}")
    if new.mirror and new.mirror != old.mirror:
        raise errors.MIRROR_NOT_UPDATABLE()
    if old.allow_msg_ttl and not new.allow_msg_ttl:
        raise INVALID("message TTL status can not be disabled")
    if old.allow_msg_schedules and not new.allow_msg_schedules:
        raise INVALID("message schedules can not be disabled")
    if not new.sealed:
        return new
    return replace(
        new, max_age=0, discard="new", deny_delete=True, deny_purge=True, allow_rollup_hdrs=False
    )


def checked_against_origins(
    config: StreamConfig, find: Callable[[str], StreamConfig | None]
) -> StreamConfig:
    """Check a config against the streams that it copies. A mirror inherits `mirror_direct`."""
    for source in config.origins:
        origin = None if source.remote else find(source.name)
        if origin and 0 < config.max_msg_size < origin.max_msg_size:
            raise errors.MIRROR_MESSAGE_SIZE() if config.mirror else errors.SOURCE_MESSAGE_SIZE()
        if origin and config.mirror:
            config = replace(config, mirror_direct=origin.allow_direct)
    if stream_sources.sources_form_cycle(
        config.name, config.origins, lambda name: (find(name) or _UNSET).origins
    ):
        raise INVALID("detected cycle")
    return config


def config_json(config: StreamConfig) -> dict[str, Any]:
    """Return a config as responses show it."""
    shown = to_builtins(replace(config, metadata=api_json.shown_metadata(config.metadata)))
    return {key: value for key, value in shown.items() if value or key in _SHOWN_WHEN_EMPTY}


def _validated(request: _ConfigRequest) -> StreamConfig:
    config = _with_defaults(request)
    if config.num_replicas < 0:
        raise errors.REPLICAS_NEGATIVE()
    for broken, problem in _RULES:
        if broken(config):
            raise INVALID(problem)
    for name, error in _NOT_FOR_MIRRORS.items() if config.mirror else ():
        if getattr(config, name):
            raise error()
    if config.sources and config.allow_msg_schedules:
        raise errors.SOURCE_WITH_SCHEDULES()
    stream_sources.check_origins(config.origins, config.mirror is not None)
    _check_subjects(config)
    stream_sources.check_transforms(config.subjects, config.subject_transform, config.republish)
    return config


def _with_defaults(request: _ConfigRequest) -> StreamConfig:
    fields = asdict(request)
    pedantic = fields.pop("pedantic")
    for name in _LIMITS:
        if pedantic and fields[name] < -1:
            raise errors.PEDANTIC(f"{name} must be set to -1")
        if fields[name] <= 0:
            fields[name] = -1
    for setting, implied, problem in _IMPLIED:
        if fields[setting] > 0 and not fields[implied]:
            if pedantic:
                raise INVALID(problem)
            fields[implied] = True
            fields["deny_purge"] &= implied != "allow_rollup_hdrs"
    if request.persist_mode == "default":
        fields["persist_mode"] = ""
    copies = request.mirror is not None or bool(request.sources)
    window_ns = 0 if copies else DEFAULT_DUPLICATE_WINDOW_NS
    if not request.duplicate_window and SHORTEST_WINDOW_NS <= request.max_age < window_ns:
        if pedantic:
            raise errors.PEDANTIC("duplicate window cannot be bigger than max age")
        window_ns = request.max_age
    level = max((level for name, level in _API_LEVELS.items() if fields[name]), default=0)
    return replace(
        StreamConfig(**fields),
        subjects=request.subjects or (() if copies else (request.name,)),
        num_replicas=request.num_replicas or 1,
        duplicate_window=request.duplicate_window or window_ns,
        placement=None if request.placement == Placement() else request.placement,
        republish=stream_sources.republish_with_defaults(
            request.republish, request.subjects, request.subject_transform, pedantic
        ),
        metadata=api_json.stored_metadata(request.metadata, level),
    )


def _check_subjects(config: StreamConfig) -> None:
    subjects = [subject.encode() for subject in config.subjects]
    wild = [subject for subject in subjects if b"*" in subject or b">" in subject]
    if not all(map(is_valid_filter, subjects)):
        raise INVALID("invalid subject")
    for position, subject in enumerate(subjects):
        if subject == b">" and not config.no_ack:
            raise INVALID("capturing all subjects requires no-ack to be true")
        if subject == b">" and config.num_replicas != 1:
            raise INVALID("capturing all subjects requires replicas of 1")
        for reserved, events, api in () if config.no_ack else _RESERVED:
            if overlap(subject, reserved) and not covers(events, subject):
                raise INVALID(f"subjects that overlap with {api} api require no-ack to be true")
        later = subjects[position + 1 :]
        if subject not in wild:
            # A literal can overlap only itself or a wildcard.
            later = [subject] if subject in later else [other for other in wild if other in later]
        for other in later:
            if overlap(subject, other):
                raise INVALID(f'subject "{subject.decode()}" overlaps with "{other.decode()}"')
