"""The parts of a stream's config that copy and rename messages, and their rules.

The checks only read configs. Sources and republish rules that would form a cycle within one account
are refused.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any

from msgspec import field
from msgspec.structs import force_setattr, replace

from jetray.protocol.api import errors
from jetray.protocol.api.api_json import Strict, Unsigned, format_time, is_valid_name, parse_time
from jetray.protocol.api.errors import STREAM_INVALID_CONFIG as INVALID
from jetray.protocol.api.errors import ApiError, ErrorType
from jetray.protocol.subjects import covers, is_valid_filter, overlap
from jetray.protocol.transforms import Transform, TransformError

MAX_SOURCES = 4096
MAX_TRANSFORMS = 256  # of one source
LARGEST_START_SEQ = 2**62

_REMOTE_API = re.compile(r"\$JS\.([^.*>\s]+)\.API")


class SubjectTransform(Strict, frozen=True):
    """Rewrites the subjects that match `src` to `dest`."""

    src: str = field(name="src", default="")
    dest: str = field(name="dest", default="")


class Republish(Strict, frozen=True, omit_defaults=True):
    """Publishes each stored message that matches `src` again, on `dest`."""

    src: str = field(name="src", default="")
    dest: str = field(name="dest", default="")
    headers_only: bool = field(name="headers_only", default=False)


class External(Strict, frozen=True):
    """Names the JetStream API of the server that a source is on."""

    api: str = field(name="api", default="")
    deliver: str = field(name="deliver", default="")


class StreamSource(Strict, frozen=True, omit_defaults=True):
    """One stream that another mirrors or sources."""

    name: str = field(name="name", default="")
    opt_start_seq: Unsigned = field(name="opt_start_seq", default=0)
    opt_start_time: str | None = field(name="opt_start_time", default=None)
    filter_subject: str = field(name="filter_subject", default="")
    subject_transforms: tuple[SubjectTransform, ...] = field(name="subject_transforms", default=())
    external: External | None = field(name="external", default=None)
    consumer: dict[str, Any] | None = field(name="consumer", default=None)

    def __post_init__(self) -> None:
        """Spell the start time in one way, so that equal times compare equal, stored ones too."""
        if self.opt_start_time is not None:
            with suppress(ApiError, OverflowError):  # `check_origins` refuses such a time
                force_setattr(self, "opt_start_time", format_time(parse_time(self.opt_start_time)))

    @property
    def filters(self) -> list[str]:
        """The subject filters of the messages that are copied. Empty if all are."""
        texts = [rule.src for rule in self.subject_transforms] or [self.filter_subject]
        return [] if "" in texts or ">" in texts else texts

    @property
    def remote(self) -> str:
        """The origin's server, named as NATS names a domain. Empty for this cluster."""
        found = _REMOTE_API.fullmatch(self.external.api) if self.external else None
        return found[1] if found else ""

    @property
    def origin(self) -> str:
        """The stream's name, with that of its remote if it has one."""
        return f"{self.name}:{self.remote}" if self.remote else self.name

    @property
    def key(self) -> str:
        """Identifies the source among a stream's others, as `Nats-Stream-Source` spells it."""
        rules = self.subject_transforms or (SubjectTransform(self.filter_subject),)
        sources = "\f".join(rule.src or ">" for rule in rules)
        destinations = "\f".join(rule.dest or ">" for rule in rules)
        return f"{self.origin} {sources} {destinations}"


def check_origins(origins: Sequence[StreamSource], mirror: bool) -> None:
    """Refuse a stream's sources, or its mirror, if any is invalid or repeated."""
    if len(origins) > MAX_SOURCES:
        raise INVALID(f"stream has too many sources, maximum allowed is {MAX_SOURCES}")
    for source in origins:
        _check_origin(source, mirror)
    if len({source.key for source in origins}) < len(origins):
        raise errors.SOURCE_DUPLICATE()


def sources_form_cycle(
    name: str, origins: Sequence[StreamSource], origins_of: Callable[[str], Sequence[StreamSource]]
) -> bool:
    """Whether a message could come back to the stream, through sources whose filters let it.

    Each path is followed against the flow, with the filters that its messages must pass next.
    """
    paths = [(source, b">", b">") for source in origins]
    seen: set[tuple[str, bytes, bytes]] = set()
    while paths:
        source, wanted, stored = paths.pop()
        if source.remote:
            continue
        for rule in source.subject_transforms or (SubjectTransform(source.filter_subject),):
            taken = (rule.src or ">").encode()
            given = Transform(rule.src, rule.dest).result_filter if rule.dest else taken
            arrives = given if stored == b">" else stored
            if not overlap(given, wanted) or (step := (source.name, taken, arrives)) in seen:
                continue
            seen.add(step)
            if source.name == name:
                if overlap(taken, arrives):
                    return True
            else:
                paths += [(each, taken, arrives) for each in origins_of(source.name)]
    return False


def republish_with_defaults(
    republish: Republish | None,
    subjects: Sequence[str],
    transform: SubjectTransform | None,
    pedantic: bool,
) -> Republish | None:
    """Fill in the defaults of a republish rule, as nats-server does."""
    if republish is None:
        return None
    if not republish.src and pedantic:
        raise errors.PEDANTIC("republish source can not be empty")
    republish = replace(republish, src=republish.src or ">")
    if transform and republish.src == republish.dest == ">" and list(subjects) == [transform.src]:
        if pedantic:
            raise errors.PEDANTIC("implicit republish based on subject transform")
        return replace(republish, src=transform.dest, dest=transform.dest)
    return republish


def check_transforms(
    subjects: Sequence[str], transform: SubjectTransform | None, republish: Republish | None
) -> None:
    """Refuse an invalid subject transform, and a republish rule that is invalid or would loop."""
    if transform:
        _check_rule(
            transform, errors.TRANSFORM_SOURCE_INVALID, errors.TRANSFORM_DESTINATION_INVALID
        )
    if republish:
        try:
            reach = Transform(republish.src, republish.dest).result_filter
        except TransformError:
            reach = None
        if any(overlap(reach or republish.dest.encode(), each.encode()) for each in subjects):
            raise INVALID("stream configuration for republish destination forms a cycle")
        if reach is None:
            raise INVALID(
                "stream configuration for republish with transform from"
                f" '{republish.src}' to '{republish.dest}' not valid"
            )


def _check_origin(source: StreamSource, mirror: bool) -> None:
    kind, rules = "mirror" if mirror else "source", source.subject_transforms
    if source.consumer is not None or (source.external and source.external.deliver):
        name = "external.deliver" if source.consumer is None else "consumer"
        raise INVALID(f"stream {kind} field '{name}' is not supported by jetray")
    if source.external and not source.remote:
        raise INVALID(f"stream {kind} field 'external.api' must be $JS.<remote>.API")
    if not is_valid_name(source.name):
        raise errors.MIRROR_NAME_INVALID() if mirror else errors.SOURCE_NAME_INVALID()
    if source.filter_subject and rules:
        raise errors.MIRROR_BOTH_FILTERS() if mirror else errors.SOURCE_BOTH_FILTERS()
    if len(rules) > MAX_TRANSFORMS:
        raise INVALID(f"stream {kind} has too many transforms, maximum allowed is {MAX_TRANSFORMS}")
    if source.opt_start_seq > LARGEST_START_SEQ:
        raise INVALID(f"opt_start_seq is too large, maximum allowed is {LARGEST_START_SEQ}")
    if source.opt_start_time is not None and abs(parse_time(source.opt_start_time)) >= 2**63:
        raise INVALID("opt_start_time must be between the years 1678 and 2262")
    for rule in rules or (SubjectTransform(source.filter_subject),):
        if mirror:
            _check_rule(rule, errors.MIRROR_FILTER_INVALID, errors.MIRROR_DESTINATION_INVALID)
        else:
            _check_rule(rule, errors.SOURCE_FILTER_INVALID, errors.SOURCE_DESTINATION_INVALID)
    clash = overlap if mirror else covers
    if any(
        clash(*pair) for pair in permutations([(rule.src or ">").encode() for rule in rules], 2)
    ):
        raise errors.MIRROR_FILTERS_OVERLAP() if mirror else errors.SOURCE_FILTERS_OVERLAP()


def _check_rule(rule: SubjectTransform, bad_source: ErrorType, bad_destination: ErrorType) -> None:
    if rule.src and not is_valid_filter(rule.src.encode()):
        raise bad_source(f"invalid subject {rule.src}")
    if rule.dest:
        try:
            Transform(rule.src, rule.dest)
        except TransformError as error:
            raise bad_destination(error) from None
