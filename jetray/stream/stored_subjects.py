"""Which subjects a stream can store, given its own subjects, its sources and its transforms.

Each answer may cover more subjects than the stream ever stores, and never covers fewer.
"""

from collections.abc import Iterator
from random import Random

from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.api.stream_sources import SubjectTransform
from jetray.protocol.subjects import covers
from jetray.protocol.transforms import Transform


def stored_subjects(config: StreamConfig) -> list[bytes]:
    """Return filters that between them match every subject that the stream can store."""
    filters = [each.encode() for each in config.subjects] + [text for text, _ in _sourced(config)]
    if not (own := own_transform(config)):
        return filters
    return [own.result_filter, *(each for each in filters if not covers(own.source, each))]


def imported_subjects(config: StreamConfig) -> tuple[tuple[str, ...], tuple[bytes, ...]]:
    """Return the local streams that are copied whole, and filters for all else that is imported.

    Gateways need these to apply deny rules to subjects that the stream does not listen to.
    """
    own, sourced = own_transform(config), list(_sourced(config))
    filters = ([own.result_filter] if own else []) + [text for text, whole in sourced if not whole]
    return tuple(whole for _, whole in sourced if whole), tuple(filters)


def own_transform(config: StreamConfig, random: Random | None = None) -> Transform | None:
    """Return the stream's own subject transform, if it has one. Applying it may need `random`."""
    rule = config.subject_transform
    return Transform(rule.src, rule.dest, random) if rule and rule.dest else None


def _sourced(config: StreamConfig) -> Iterator[tuple[bytes, str]]:
    """Yield the filter that each source rule stores, and its stream if that is copied whole."""
    for source in config.origins:
        for rule in source.subject_transforms or (SubjectTransform(source.filter_subject),):
            if rule.dest not in ("", rule.src):
                yield Transform(rule.src, rule.dest).result_filter, ""
            else:
                whole = rule.src in ("", ">") and not source.remote
                yield (rule.src or ">").encode(), source.name if whole else ""
