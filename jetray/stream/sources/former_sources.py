"""Finds what a stream's removed sources have copied, so that a changed source copies nothing twice.

A source is known by its filters and destinations, so changing them makes a new source, which reads
the origin from its start. It skips each message that a former source of that origin has stored
under the same subject.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from random import Random

from msgspec.structs import replace

from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_sources import StreamSource, SubjectTransform, check_origins
from jetray.protocol.subjects import matches
from jetray.protocol.transforms import Transform
from jetray.wire.batch import StoredBatch
from jetray.wire.sources import SourceCursor

FormerSource = tuple[StreamSource, SourceCursor]


def former_sources(
    current: Sequence[StreamSource], cursors: Mapping[str, SourceCursor]
) -> dict[str, list[FormerSource]]:
    """The removed sources of the origins that are still sourced, by `StreamSource.origin`."""
    by_origin, keys = {each.origin: each for each in current}, {each.key for each in current}
    found: dict[str, list[FormerSource]] = {}
    for key, cursor in cursors.items():
        origin, _, text = key.partition(" ")
        if key not in keys and origin in by_origin:
            rules = _rules(text, cursor)
            source = replace(by_origin[origin], filter_subject="", subject_transforms=rules)
            with suppress(ApiError):  # a restored backup may have a cursor under any key
                check_origins([source], mirror=False)
                if source.key == key:
                    found.setdefault(origin, []).append((source, cursor))
    return found


def _rules(text: str, cursor: SourceCursor) -> tuple[SubjectTransform, ...]:
    """A source's transforms, from the part of its key that follows the origin."""
    filters, _, destinations = text.partition(" ")
    pairs = zip(filters.split("\f"), destinations.split("\f"), strict=False)
    return tuple(
        SubjectTransform(src, dest if dest != ">" or at in cursor.stripping else "")
        for at, (src, dest) in enumerate(pairs)
    )


def renamer(source: StreamSource, random: Random) -> Callable[[bytes], bytes] | None:
    """A function that applies the source's transforms, or None if it has none."""
    rules = [rule for rule in source.subject_transforms if rule.dest]
    transforms = [Transform(rule.src, rule.dest, random) for rule in rules]

    def renamed(subject: bytes) -> bytes:
        return next(filter(None, (each.apply(subject) for each in transforms)), subject)

    if not transforms:
        return None
    return renamed if any("random" in rule.dest.lower() for rule in rules) else cache(renamed)


def already_copied(
    formers: Sequence[FormerSource],
    start: SourceCursor,
    batch: StoredBatch,
    subjects: list[bytes],
    random: Random,
) -> set[int]:
    """Return the offsets in the batch that a former source has stored, under these `subjects`."""
    copied = set()
    for source, cursor in formers:
        after_seq = cursor.began_after_seq
        if after_seq is None or cursor.seq <= start.seq or not cursor.same_stream(start):
            continue
        filters, renamed = [text.encode() for text in source.filters], renamer(source, random)
        for at, (seq, subject) in enumerate(zip(batch.seqs, batch.subjects, strict=True)):
            if (
                after_seq < seq <= cursor.seq
                and (not filters or any(matches(text, subject) for text in filters))
                and subjects[at] == (renamed(subject) if renamed else subject)
            ):
                copied.add(at)
    return copied
