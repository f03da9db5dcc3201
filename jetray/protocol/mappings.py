"""An account's subject mappings, which rename what its clients publish before it is routed.

Only the first `src` that matches applies, and its result is never mapped again.
"""

import re
from collections.abc import Sequence
from random import Random
from typing import Annotated

from msgspec import Meta, Struct, field

from jetray.protocol.subjects import ANY_TAIL, ANY_TOKEN
from jetray.protocol.transforms import Transform

MAX_MAPPINGS = 1024  # of one account
_TOTAL_WEIGHT = 100


class SubjectMapping(Struct, frozen=True):
    """One subject mapping. Mappings with the same `src` share its messages by their weights.

    What the weights leave over keeps its subject. If `src` itself is among the destinations, the
    rest is dropped instead, which is how NATS users test the loss of messages.
    """

    src: str = field(name="src", default="")
    """The subject filter whose messages are renamed."""
    dest: str = field(name="dest", default="")
    """The new subject, which may use the wildcards of `src` and subject transform functions."""
    weight: Annotated[int, Meta(ge=0, le=_TOTAL_WEIGHT)] = field(
        name="weight", default=_TOTAL_WEIGHT
    )
    """The percentage of the messages on `src` that go to this destination."""

    def __post_init__(self) -> None:
        if not (self.src and self.dest):
            raise ValueError("a mapping needs both src and dest")
        Transform(self.src, self.dest)


class _WeightedSource:
    """The weighted destinations of one `src`."""

    def __init__(self, mappings: Sequence[SubjectMapping], random: Random) -> None:
        src = mappings[0].src
        if len({mapping.dest for mapping in mappings}) < len(mappings):
            raise ValueError(f"the mappings of {src} name one destination twice")
        self.draws: list[Transform | None] = []  # by a number below 100
        for mapping in mappings:
            self.draws += [Transform(src, mapping.dest, random)] * mapping.weight
        if len(self.draws) > _TOTAL_WEIGHT:
            raise ValueError(
                f"the weights of the mappings of {src} add up to more than {_TOTAL_WEIGHT}"
            )
        self.lossy = any(mapping.dest == src for mapping in mappings)
        self.draws += [None] * (_TOTAL_WEIGHT - len(self.draws))


class Mappings:
    """An account's compiled mappings. The first `src` that matches applies, and only once."""

    def __init__(self, mappings: Sequence[SubjectMapping], random: Random) -> None:
        """Raises `ValueError` for mappings that do not fit together."""
        if len(mappings) > MAX_MAPPINGS:
            raise ValueError(f"an account may have at most {MAX_MAPPINGS} mappings")
        by_source: dict[str, list[SubjectMapping]] = {}
        for mapping in mappings:
            by_source.setdefault(mapping.src, []).append(mapping)
        self._random = random
        self._sources = [_WeightedSource(each, random) for each in by_source.values()]
        patterns = (b"(%b)" % _pattern(src.encode()) for src in by_source)
        self._match = re.compile(b"|".join(patterns) or b"(?!)", re.DOTALL).fullmatch

    def apply(self, subject: bytes) -> bytes | None:
        """Return the subject to route by, or None to drop the message.

        A subject that no mapping matches costs one regex match, however many mappings there are.
        """
        match = self._match(subject)
        if match is None or match.lastindex is None:
            return subject
        source = self._sources[match.lastindex - 1]
        transform = source.draws[int(self._random.random() * _TOTAL_WEIGHT)]
        if transform is None:
            return None if source.lossy else subject
        return transform.rename(subject)


def _pattern(source: bytes) -> bytes:
    wildcards = {ANY_TOKEN: rb"[^.]+", ANY_TAIL: rb".+"}
    return rb"\.".join(wildcards.get(token) or re.escape(token) for token in source.split(b"."))
