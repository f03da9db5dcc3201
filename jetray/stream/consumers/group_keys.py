"""Refuses a new message group whose key names a token that none of its subjects can have."""

from math import inf

from jetray.protocol.api import errors, group_api
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.api.stream_sources import SubjectTransform
from jetray.protocol.subjects import ANY_TAIL, covers, overlap
from jetray.protocol.transforms import Transform


def check_key(config: ConsumerConfig, stream: StreamConfig) -> None:
    """Refuse a consumer whose group key needs more tokens than any subject that it can read."""
    needed = max(group_api.token_numbers(config.group_key), default=0)
    if not needed:
        return
    filters, stored = config.filters or [ANY_TAIL], _stored_subjects(stream)
    readable = [
        min(one, other, key=_most_tokens)
        for one in stored
        for other in filters
        if overlap(one, other)
    ]
    longest = max(readable or filters, key=_most_tokens)
    if _most_tokens(longest) < needed:
        raise errors.CONSUMER_CREATE(
            f"{group_api.KEY} '{config.group_key}' needs subjects of {needed} tokens,"
            f" and this group's longest is '{longest.decode()}'"
        )


def _stored_subjects(stream: StreamConfig) -> list[bytes]:
    """Filters that between them match every subject that the stream can store."""
    subjects = [each.encode() for each in stream.subjects]
    for source in stream.origins:
        for rule in source.subject_transforms or (SubjectTransform(source.filter_subject),):
            renames = rule.dest not in ("", rule.src)
            subjects.append(
                Transform(rule.src, rule.dest).result_filter
                if renames
                else (rule.src or ">").encode()
            )
    own = stream.subject_transform
    if not own or not own.dest:
        return subjects
    transform = Transform(own.src, own.dest)
    return [
        transform.result_filter,
        *(each for each in subjects if not covers(transform.source, each)),
    ]


def _most_tokens(filter_: bytes) -> float:
    tokens = filter_.split(b".")
    return inf if tokens[-1] == ANY_TAIL else len(tokens)
