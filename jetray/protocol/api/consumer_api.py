"""JetStream's consumer API: configs and their rules, and the other requests about a consumer.

Durations are in nanoseconds, and a limit of -1 is no limit.
"""

import re
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Annotated, Any, Literal

from msgspec import Struct, field, to_builtins
from msgspec.structs import asdict, replace

from jetray.protocol.api import api_json, errors, go_json, group_api
from jetray.protocol.api.api_json import Int64, Strict, Unsigned
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.subjects import (
    covers,
    has_wildcards,
    is_valid_filter,
    is_valid_literal,
    matches,
    overlap,
)
from jetray.protocol.transforms import Transform

DEAD_LETTER = "jetray.dead_letter"

MAX_FILTERS = 1024  # in one config
MAX_WILDCARD_FILTERS = 128  # among them; each is compared with every other
LARGEST_SEQ = 2**63 - 1
NAMES_PAGE = 1024
LIST_PAGE = 256

_DEFAULT_ACK_WAIT_NS = 30 * 10**9
_DEFAULT_INACTIVE_NS = 5 * 10**9
_ORDERED_INACTIVE_NS = 300 * 10**9  # the longest that a client library gives an ordered consumer
_DEFAULT_PIN_NS = 120 * 10**9
_DEFAULT_MAX_WAITING = 512
_DEFAULT_MAX_ACK_PENDING = 1000
_SHORTEST_HEARTBEAT_NS = 100_000_000
_SHORTEST_EXPIRY_NS = 1_000_000

_PRIORITY_GROUP = re.compile(r"[a-zA-Z0-9/_=-]{1,16}")
_PERCENTAGE = re.compile(r"(\+?[0-9]{1,18}%?)?")

_DeliverPolicy = Annotated[
    Literal["all", "last", "new", "by_start_sequence", "by_start_time", "last_per_subject"],
    go_json.respelled(lambda policy: "all" if policy == "undefined" else policy),
]


class ConsumerConfig(Strict, frozen=True):
    """A consumer's config, with JetStream's field names."""

    durable_name: str = field(name="durable_name", default="")
    name: str = field(name="name", default="")
    description: str = field(name="description", default="")
    deliver_policy: _DeliverPolicy = field(name="deliver_policy", default="all")
    opt_start_seq: Unsigned = field(name="opt_start_seq", default=0)
    opt_start_time: str | None = field(name="opt_start_time", default=None)
    ack_policy: Literal["none", "all", "explicit", "flow_control"] = field(
        name="ack_policy", default="none"
    )
    ack_wait: Int64 = field(name="ack_wait", default=0)
    max_deliver: Int64 = field(name="max_deliver", default=0)
    backoff: tuple[Int64, ...] = field(name="backoff", default=())
    filter_subject: str = field(name="filter_subject", default="")
    filter_subjects: tuple[str, ...] = field(name="filter_subjects", default=())
    replay_policy: Literal["instant", "original"] = field(name="replay_policy", default="instant")
    rate_limit_bps: Unsigned = field(name="rate_limit_bps", default=0)
    sample_freq: str = field(name="sample_freq", default="")
    max_waiting: Int64 = field(name="max_waiting", default=0)
    max_ack_pending: Int64 = field(name="max_ack_pending", default=0)
    flow_control: bool = field(name="flow_control", default=False)
    headers_only: bool = field(name="headers_only", default=False)
    max_batch: Int64 = field(name="max_batch", default=0)
    max_expires: Int64 = field(name="max_expires", default=0)
    max_bytes: Int64 = field(name="max_bytes", default=0)
    deliver_subject: str = field(name="deliver_subject", default="")
    deliver_group: str = field(name="deliver_group", default="")
    idle_heartbeat: Int64 = field(name="idle_heartbeat", default=0)
    inactive_threshold: Int64 = field(name="inactive_threshold", default=0)
    num_replicas: Int64 = field(name="num_replicas", default=0)
    mem_storage: bool = field(name="mem_storage", default=False)
    direct: bool = field(name="direct", default=False)
    sourcing: bool = field(name="sourcing", default=False)
    metadata: dict[str, str] = field(name="metadata", default_factory=dict)
    pause_until: str | None = field(name="pause_until", default=None)
    priority_groups: tuple[str, ...] = field(name="priority_groups", default=())
    priority_policy: Literal["", "none", "overflow", "pinned_client", "prioritized"] = field(
        name="priority_policy", default=""
    )
    priority_timeout: Int64 = field(name="priority_timeout", default=0)

    @property
    def filters(self) -> list[bytes]:
        texts = (self.filter_subject,) if self.filter_subject else self.filter_subjects
        return [text.encode() for text in texts]

    @property
    def starts_with_last(self) -> bool:
        """Whether the consumer starts with the last messages from before its creation."""
        return self.deliver_policy in ("last", "last_per_subject")

    @property
    def dead_letter(self) -> bytes:
        """The subject that failed messages are published to. Empty if there is none."""
        return self.metadata.get(DEAD_LETTER, "").encode()

    @property
    def group_key(self) -> str:
        """How a message's key is found. Empty unless the consumer is a message group."""
        return self.metadata.get(group_api.KEY, "")

    @property
    def has_state(self) -> bool:
        """Whether it is a group that keeps a value for each key, and takes commits."""
        return self.metadata.get(group_api.STATE) == "true"

    @property
    def sample_percent(self) -> int:
        return int(self.sample_freq.removesuffix("%") or 0)

    @property
    def pause_until_ns(self) -> int:
        return api_json.parse_time(self.pause_until) if self.pause_until else 0


class CreateRequest(Strict, frozen=True):
    """The body of `CONSUMER.CREATE`, which also updates a consumer."""

    stream_name: str = ""
    config: ConsumerConfig = ConsumerConfig()
    action: Literal["", "create", "update"] = ""
    pedantic: bool = False


class ConsumerPageRequest(Strict, frozen=True):
    """The body of `CONSUMER.NAMES` and `CONSUMER.LIST`."""

    offset: Int64 = 0


class PauseRequest(Strict, frozen=True):
    """The body of `CONSUMER.PAUSE`."""

    pause_until: str | None = None


class ResetRequest(Struct, frozen=True):
    """The body of `CONSUMER.RESET`."""

    seq: Unsigned = 0


class UnpinRequest(Struct, frozen=True):
    """The body of `CONSUMER.UNPIN`, which names a priority group."""

    group: str = ""


_SHOWN_WHEN_EMPTY = ("num_replicas",)
_UNSUPPORTED = ("direct", "sourcing")
_NOT_NEGATIVE = (
    "max_waiting",
    "max_batch",
    "max_expires",
    "max_bytes",
    "idle_heartbeat",
    "inactive_threshold",
    "priority_timeout",
)
_FIXED = {
    "deliver_policy": "deliver policy",
    "mem_storage": "storage type",
    "opt_start_seq": "start sequence",
    "opt_start_time": "start time",
    "ack_policy": "ack policy",
    "replay_policy": "replay policy",
    "idle_heartbeat": "heart beats",
    "flow_control": "flow control",
}
_NAME_RULE = "can not contain '.', '*', '>', '\\', '/'"

# Each rule is a test that is true for an invalid config, and the error. The first match counts.
_Rule = tuple[Callable[[ConsumerConfig, StreamConfig], object], Callable[[], ApiError]]

_COMMON_RULES: tuple[_Rule, ...] = (
    (
        lambda c, s: c.name and not api_json.is_valid_name(c.name),
        lambda: errors.STREAM_INVALID_CONFIG(f"consumer name {_NAME_RULE}"),
    ),
    (
        lambda c, s: len(c.name.encode()) > api_json.NAME_BYTES,
        lambda: errors.CONSUMER_NAME_TOO_LONG(api_json.NAME_BYTES),
    ),
    (lambda c, s: c.num_replicas > s.num_replicas, errors.CONSUMER_REPLICAS_EXCEED_STREAM),
    (lambda c, s: c.num_replicas < 0, errors.REPLICAS_NEGATIVE),
    (
        lambda c, s: s.retention != "limits" and c.num_replicas not in (0, s.num_replicas),
        errors.CONSUMER_REPLICAS_MUST_MATCH,
    ),
    (lambda c, s: min(c.backoff, default=0) < 0, errors.CONSUMER_BACKOFF_NEGATIVE),
    (lambda c, s: c.ack_wait < 0, errors.CONSUMER_ACK_WAIT_NEGATIVE),
    (lambda c, s: 0 < c.max_deliver < len(c.backoff), errors.CONSUMER_MAX_DELIVER_BACKOFF),
    (
        lambda c, s: len(c.description.encode()) > api_json.DESCRIPTION_BYTES,
        lambda: errors.CONSUMER_DESCRIPTION_TOO_LONG(api_json.DESCRIPTION_BYTES),
    ),
)
_PUSH_RULES: tuple[_Rule, ...] = (
    (lambda c, s: has_wildcards(c.deliver_subject.encode()), errors.CONSUMER_DELIVER_WILDCARDS),
    (
        lambda c, s: not is_valid_filter(c.deliver_subject.encode()),
        errors.CONSUMER_INVALID_DELIVER_SUBJECT,
    ),
    (lambda c, s: _captures(s, c.deliver_subject.encode()), errors.CONSUMER_DELIVER_CYCLE),
    (lambda c, s: c.max_waiting, errors.CONSUMER_PUSH_MAX_WAITING),
    (
        lambda c, s: c.max_ack_pending > 0 and c.ack_policy == "none",
        errors.CONSUMER_MAX_PENDING_NEEDS_ACKS,
    ),
    (lambda c, s: 0 < c.idle_heartbeat < _SHORTEST_HEARTBEAT_NS, errors.CONSUMER_SMALL_HEARTBEAT),
)
_PULL_RULES: tuple[_Rule, ...] = (
    (
        lambda c, s: c.ack_policy == "none" and s.retention == "workqueue",
        errors.CONSUMER_PULL_NEEDS_ACKS,
    ),
    (lambda c, s: c.rate_limit_bps, errors.CONSUMER_PULL_RATE_LIMIT),
    (lambda c, s: c.idle_heartbeat, errors.CONSUMER_HEARTBEAT_NEEDS_PUSH),
    (lambda c, s: c.flow_control, errors.CONSUMER_FLOW_CONTROL_NEEDS_PUSH),
    (lambda c, s: 0 < c.max_expires < _SHORTEST_EXPIRY_NS, errors.CONSUMER_MAX_EXPIRES_TOO_SMALL),
)
_LATER_RULES: tuple[_Rule, ...] = (
    (
        lambda c, s: not _PERCENTAGE.fullmatch(c.sample_freq),
        lambda: errors.CONSUMER_INVALID_SAMPLING('expected a percentage, such as "50%"'),
    ),
    (
        lambda c, s: c.flow_control and not c.idle_heartbeat,
        errors.CONSUMER_FLOW_CONTROL_NEEDS_HEARTBEAT,
    ),
    (
        lambda c, s: api_json.metadata_bytes(c.metadata) > api_json.METADATA_BYTES,
        lambda: errors.CONSUMER_METADATA_TOO_LARGE(f"{api_json.METADATA_BYTES // 1024}KB"),
    ),
    (lambda c, s: c.priority_policy and c.deliver_subject, errors.CONSUMER_PUSH_WITH_PRIORITY),
    (
        lambda c, s: c.priority_policy and not c.priority_groups,
        errors.CONSUMER_PRIORITY_WITHOUT_GROUP,
    ),
    (
        lambda c, s: c.priority_groups and not c.priority_policy,
        errors.CONSUMER_GROUPS_WITHOUT_POLICY,
    ),
    (lambda c, s: "" in c.priority_groups, errors.CONSUMER_EMPTY_GROUP_NAME),
    (
        lambda c, s: not all(map(is_valid_priority_group, c.priority_groups)),
        errors.CONSUMER_INVALID_GROUP_NAME,
    ),
    (
        lambda c, s: c.priority_timeout and not c.priority_policy,
        errors.CONSUMER_PINNED_TTL_WITHOUT_POLICY,
    ),
)
_GROUP_RULES: tuple[tuple[Callable[[ConsumerConfig], object], str], ...] = (
    (lambda c: c.deliver_subject, "must be a pull consumer, so that each lease has a holder"),
    (lambda c: c.ack_policy != "explicit", "needs explicit acks, to know when a key may move on"),
    (lambda c: c.priority_policy, "chooses its own members, and can not have a priority policy"),
    (lambda c: c.replay_policy != "instant", "serves keys in turn, and can not replay at a pace"),
)
_STATE_RULES: tuple[tuple[Callable[[ConsumerConfig, StreamConfig], object], str], ...] = (
    (lambda c, s: not c.durable_name, "needs a durable name, or its values would go with it"),
    (
        lambda c, s: c.mem_storage or s.storage != "file",
        "keeps its values on disk, so it and its stream need file storage",
    ),
    (
        lambda c, s: c.inactive_threshold,
        "never expires, so neither it nor its stream's consumer limits may set inactive_threshold",
    ),
)
_EXTENSIONS = DEAD_LETTER, group_api.KEY, group_api.ON_DEAD, group_api.STATE


def decode_create(names: Sequence[str], body: bytes, durable_form: bool) -> CreateRequest:
    """Decode a create request, and give its config the name from the subject, which may be empty.

    `names` are the subject's stream, consumer and filter, as far as given.
    """
    request = api_json.decode_request(body, CreateRequest)
    config = request.config
    name = names[1] if len(names) > 1 else config.name
    filter_subject = ".".join(names[2:])
    if durable_form and len(names) != 2:
        raise errors.CONSUMER_DURABLE_NOT_IN_SUBJECT()
    if request.stream_name != names[0]:
        raise errors.STREAM_NAME_MISMATCH()
    if "/" in name or "\\" in name:
        raise errors.CONSUMER_NAME_HAS_PATH()
    if durable_form and not config.durable_name:
        raise errors.CONSUMER_DURABLE_NOT_SET()
    if config.durable_name and len(names) == 1:
        raise errors.CONSUMER_EPHEMERAL_WITH_DURABLE()
    if config.durable_name and config.durable_name != name:
        raise errors.CONSUMER_NAME_MISMATCH()
    if filter_subject and config.filter_subjects:
        raise errors.CONSUMER_FILTERS_IN_SUBJECT_API()
    if filter_subject and filter_subject != config.filter_subject:
        raise errors.CONSUMER_FILTER_MISMATCH()
    return replace(request, config=replace(config, name=name))


def validated_config(request: CreateRequest, stream: StreamConfig) -> ConsumerConfig:
    """Fill in a request's defaults and validate it. Equal requests give equal configs."""
    config = _with_defaults(request.config, stream, request.pedantic)
    for name in _UNSUPPORTED:
        if getattr(config, name):
            raise _unsupported(f"field '{name}'")
    if config.ack_policy == "flow_control":
        raise _unsupported("field 'ack_policy' with the value 'flow_control'")
    _apply(_COMMON_RULES, config, stream)
    _apply(_PUSH_RULES if config.deliver_subject else _PULL_RULES, config, stream)
    limits = stream.consumer_limits
    if 0 < limits.max_ack_pending < config.max_ack_pending:
        raise errors.CONSUMER_MAX_PENDING_EXCESS(limits.max_ack_pending)
    if 0 < limits.inactive_threshold < config.inactive_threshold:
        raise errors.CONSUMER_INACTIVE_THRESHOLD_EXCESS(limits.inactive_threshold)
    _check_filters(config)
    _check_start(config)
    _apply(_LATER_RULES, config, stream)
    _check_extensions(config, stream)
    return config


def runs_in_stream_actor(config: ConsumerConfig, stream: StreamConfig) -> bool:
    """Whether a new consumer runs inside its stream's actor, and is lost with it.

    That is for ordered consumers, which include KV watches: their clients keep the position, and
    create them again. No field marks them, so they are known by what client libraries send. Meta
    places all other consumers.
    """
    threshold_ns = config.inactive_threshold or stream.consumer_limits.inactive_threshold
    return (
        stream.retention == "limits"
        and not config.durable_name
        and config.ack_policy == "none"
        and config.num_replicas == 1
        and (config.mem_storage or config.max_deliver == 1)  # nats.js sets only the second
        and threshold_ns <= _ORDERED_INACTIVE_NS
    )


def check_update(old: ConsumerConfig, new: ConsumerConfig) -> None:
    """Refuse an update that changes a field which is fixed at creation."""
    for name, words in _FIXED.items():
        if getattr(old, name) != getattr(new, name):
            raise errors.CONSUMER_CREATE(f"{words} can not be updated")
    if new.deliver_subject and not old.deliver_subject:
        raise errors.CONSUMER_CREATE("can not update pull consumer to push based")
    if old.deliver_subject and not new.deliver_subject:
        raise errors.CONSUMER_CREATE("can not update push consumer to pull based")
    if old.group_key != new.group_key:
        raise errors.CONSUMER_CREATE(
            f"{group_api.KEY} can not be updated, as messages in flight would lose their order"
        )
    if old.has_state != new.has_state:
        raise errors.CONSUMER_CREATE(f"{group_api.STATE} can not be updated")
    if old.max_waiting != new.max_waiting:
        raise errors.CONSUMER_CREATE("max waiting can not be updated")


def with_pause(config: ConsumerConfig, until: str | None) -> ConsumerConfig:
    """Return the config with this end of its pause, and the API level that it then needs."""
    until = _in_utc(until)
    until = None if until == api_json.NO_TIME else until
    level = 1 if until or config.priority_policy else 0
    return replace(
        config, pause_until=until, metadata=api_json.stored_metadata(config.metadata, level)
    )


def config_json(config: ConsumerConfig) -> dict[str, Any]:
    """Return a config as responses show it."""
    shown = to_builtins(replace(config, metadata=api_json.shown_metadata(config.metadata)))
    return {key: value for key, value in shown.items() if value or key in _SHOWN_WHEN_EMPTY}


def is_valid_priority_group(name: str) -> bool:
    return _PRIORITY_GROUP.fullmatch(name) is not None


def _with_defaults(config: ConsumerConfig, stream: StreamConfig, pedantic: bool) -> ConsumerConfig:
    fields = asdict(config)

    def change(name: str, value: int, objection: str) -> None:
        if pedantic and fields[name] != value:
            raise errors.PEDANTIC(objection)
        fields[name] = value

    for name in ("max_deliver", "max_ack_pending"):
        change(name, max(fields[name], -1), f"{name} must be set to -1")
    for name in _NOT_NEGATIVE:
        change(name, max(fields[name], 0), f"{name} must not be negative")
    acked = config.ack_policy != "none"
    fields["ack_wait"] = config.ack_wait or _DEFAULT_ACK_WAIT_NS * acked
    if config.backoff:
        change("ack_wait", config.backoff[0], "first backoff value has to equal batch AckWait")
    for name, limit in asdict(stream.consumer_limits).items():
        objection = f"{name} must be set if it's configured in stream limits"
        change(name, fields[name] or max(limit, 0), objection)
    gives_up = config.group_key and config.dead_letter
    defaults = {
        "max_deliver": group_api.DEFAULT_MAX_DELIVER if gives_up else -1,
        "max_waiting": _DEFAULT_MAX_WAITING * (not config.deliver_subject),
        "max_ack_pending": _DEFAULT_MAX_ACK_PENDING * acked,
        "inactive_threshold": _DEFAULT_INACTIVE_NS * (not config.durable_name),
        "priority_timeout": _DEFAULT_PIN_NS * (config.priority_policy == "pinned_client"),
    }
    fields |= {name: fields[name] or value for name, value in defaults.items()}
    fields["opt_start_time"] = _in_utc(config.opt_start_time)
    if config.priority_policy == "none":
        fields["priority_policy"] = ""
    return with_pause(ConsumerConfig(**fields), config.pause_until)


def _in_utc(time: str | None) -> str | None:
    try:
        return None if time is None else api_json.format_time(api_json.parse_time(time))
    except OverflowError:
        raise errors.INVALID_JSON(f'time "{time}" is out of range') from None


def _apply(rules: Sequence[_Rule], config: ConsumerConfig, stream: StreamConfig) -> None:
    for broken, error in rules:
        if broken(config, stream):
            raise error()


def check_metadata_case(config: ConsumerConfig, old: ConsumerConfig | None) -> None:
    """Refuse a key such as `Jetray.Group.Key`, which does nothing. A restore is exempt."""
    for key in api_json.added_jetray_keys(config.metadata, old.metadata if old else {}):
        if key != key.lower():
            raise _unsupported(f"metadata key '{key}'")


def _unsupported(what: str) -> ApiError:
    return errors.CONSUMER_CREATE(f"consumer configuration {what} is not supported by jetray")


def _captures(stream: StreamConfig, subject: bytes) -> bool:
    return any(matches(each.encode(), subject) for each in stream.subjects)


def dead_letters_would_loop(config: ConsumerConfig, stream: StreamConfig) -> bool:
    """Whether the stream would store the consumer's dead letters where the consumer reads."""
    subject, rule = config.dead_letter, stream.subject_transform
    if not subject or not _captures(stream, subject):
        return False
    if (
        rule
        and rule.dest
        and matches((transform := Transform(rule.src, rule.dest)).source, subject)
    ):
        drawn = "random" in rule.dest.lower()
        subject = transform.result_filter if drawn else transform.rename(subject)
    return any(overlap(each, subject) for each in config.filters or [b">"])


def _check_filters(config: ConsumerConfig) -> None:
    filters = config.filters
    if config.filter_subject and config.filter_subjects:
        raise errors.CONSUMER_BOTH_FILTER_FIELDS()
    if b"" in filters:
        raise errors.CONSUMER_EMPTY_FILTER()
    if not all(map(is_valid_filter, filters)):
        raise errors.STREAM_INVALID_CONFIG("invalid subject")
    wild = [each for each in filters if has_wildcards(each)]
    if len(filters) > MAX_FILTERS or len(wild) > MAX_WILDCARD_FILTERS:
        raise errors.CONSUMER_CREATE(
            f"consumer has too many filters, maximum allowed is {MAX_FILTERS},"
            f" and {MAX_WILDCARD_FILTERS} with wildcards"
        )
    literal = [each for each in filters if not has_wildcards(each)]
    if (
        len(set(literal)) < len(literal)
        or any(covers(one, other) or covers(other, one) for one, other in combinations(wild, 2))
        or any(covers(one, other) for one in wild for other in literal)
    ):
        raise errors.CONSUMER_FILTERS_OVERLAP()


def _check_start(config: ConsumerConfig) -> None:
    policy = config.deliver_policy
    given = {"sequence": config.opt_start_seq > 0, "time": config.opt_start_time is not None}
    needed = policy.removeprefix("by_start_")
    problems = [f"start {needed} is not set"] if not given.get(needed, True) else []
    problems += [f"start {name} is also set" for name in given if given[name] and name != needed]
    if policy == "last_per_subject" and not config.filters:
        problems.append("filter subject is not set")
    if problems:
        words = policy.replace("_", " ")
        raise errors.CONSUMER_INVALID_POLICY(
            f"consumer delivery policy is deliver {words}, but optional {problems[0]}"
        )
    if config.opt_start_seq > LARGEST_SEQ:
        raise errors.CONSUMER_INVALID_POLICY(f"start sequence is above {LARGEST_SEQ}")
    if config.rate_limit_bps > LARGEST_SEQ:
        raise errors.CONSUMER_CREATE(f"rate limit is above {LARGEST_SEQ}")


def _check_extensions(config: ConsumerConfig, stream: StreamConfig) -> None:
    for key in config.metadata:
        if key.startswith("jetray.") and key not in _EXTENSIONS:
            raise _unsupported(f"metadata key '{key}'")
    group_api.check_settings(config.metadata)
    for broken, need in _GROUP_RULES if config.group_key else ():
        if broken(config):
            raise errors.CONSUMER_CREATE(f"a message group {need}")
    for fails, need in _STATE_RULES if config.has_state else ():
        if fails(config, stream):
            raise errors.CONSUMER_CREATE(f"a group with state {need}")
    if DEAD_LETTER not in config.metadata:
        return
    subject = config.dead_letter
    problem = None
    if not is_valid_literal(subject) or subject.startswith(b"$"):
        problem = "must be a subject without wildcards that does not begin with '$'"
    elif config.ack_policy == "none":
        problem = "needs an ack policy"
    elif dead_letters_would_loop(config, stream):
        problem = "would loop back to this consumer"
    if problem:
        raise errors.CONSUMER_CREATE(f"{DEAD_LETTER} {problem}")
