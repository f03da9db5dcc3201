"""Subject transforms (ADR-30): a source filter, and a destination built from its wildcards.

Functions count bytes, as nats-server's do, and `partition` gives exactly its numbers.
"""

import re
from collections.abc import Callable
from operator import itemgetter
from random import Random

from jetray.protocol.subjects import ANY_TAIL, ANY_TOKEN, is_valid_filter, matches

LARGEST_NUMBER = 2**31 - 1

_Part = Callable[[list[bytes]], bytes]  # from a subject's tokens

_CALL = re.compile(r"\{\{\s*(\w+)\s*\((.*)\)\s*\}\}", re.DOTALL)
_LEGACY = re.compile(r"\$([+-]?\d+)", re.ASCII)
_NUMBER = re.compile(r"[+-]?\d{1,18}", re.ASCII)


class TransformError(ValueError):
    """An invalid transform. Its text is nats-server's."""


class Transform:
    """A compiled subject transform. Every result matches `result_filter`."""

    def __init__(self, source: str, destination: str, random: Random | None = None) -> None:
        """An empty source is `>`. Only a transform that is given `random` can apply `random()`."""
        self.source = (source or ">").encode()
        sources, tokens = self.source.split(b"."), destination.split(".")
        self._random = random
        self._wildcards = [place for place, token in enumerate(sources) if token == ANY_TOKEN]
        self._parts = [self._part(token, len(sources) - 1) for token in tokens]
        shape = [b"_" if _is_function(token) else token.encode() for token in tokens]
        if (
            not is_valid_filter(self.source)
            or not is_valid_filter(b".".join(shape))
            or ANY_TOKEN in shape
            or (sources[-1] == ANY_TAIL) != (shape[-1] == ANY_TAIL)
        ):
            raise TransformError("invalid subject")
        self.result_filter = _result_filter(tokens)

    def apply(self, subject: bytes) -> bytes | None:
        """Return the new subject, or None if the subject does not match the source filter."""
        return self.rename(subject) if matches(self.source, subject) else None

    def rename(self, subject: bytes) -> bytes:
        """Return the new subject, for a subject that is known to match the source filter."""
        tokens = subject.split(b".")
        return b".".join([part(tokens) for part in self._parts])

    def _part(self, token: str, tail: int) -> _Part:
        if token == ">":
            return lambda tokens: b".".join(tokens[tail:])
        if legacy := _LEGACY.fullmatch(token):
            return itemgetter(self._wildcard_position(legacy[1], token))
        if not _is_function(token):
            literal = token.encode()
            return lambda _: literal
        call = _CALL.fullmatch(token)
        name = call[1].lower() if call else ""
        if call is None or name not in (*_CUTS, "wildcard", "split", "partition", "random"):
            raise _invalid("unknown function", token)
        arguments = [each.strip() for each in call[2].split(",")] if call[2].strip() else []
        wanted = {"wildcard": 1, "random": 1, "partition": max(len(arguments), 1)}.get(name, 2)
        if len(arguments) != wanted:
            amount = "not enough" if len(arguments) < wanted else "too many"
            raise _invalid(f"{amount} arguments passed to the function", token)
        return self._call(name, arguments, token)

    def _call(self, name: str, arguments: list[str], token: str) -> _Part:
        if name == "random":
            count = _number(arguments[0], token)
            return lambda _: b"%d" % self._draw(count)
        if name == "partition":
            count = _number(arguments[0], token)
            places = [self._wildcard_position(argument, token) for argument in arguments[1:]]
            if not places:
                return lambda tokens: partition(b".".join(tokens), count)
            return lambda tokens: partition(b"".join([tokens[each] for each in places]), count)
        place = self._wildcard_position(arguments[0], token)
        if name == "wildcard":
            return itemgetter(place)
        if name == "split":
            mark = arguments[1].encode()
            if not mark or len(mark.split()) > 1:
                raise _invalid("function argument is invalid or in the wrong format", token)
            return lambda tokens: (
                b".".join(filter(None, tokens[place].split(mark))) or tokens[place]
            )
        cut, size = _CUTS[name], _number(arguments[1], token)
        return lambda tokens: (
            b".".join(cut(tokens[place], size)) if 0 < size < len(tokens[place]) else tokens[place]
        )

    def _wildcard_position(self, argument: str, token: str) -> int:
        number = _number(argument, token)
        if not 1 <= number <= len(self._wildcards):
            raise _invalid("wildcard index out of range", f"{token}: [{number}]")
        return self._wildcards[number - 1]

    def _draw(self, count: int) -> int:
        assert self._random is not None, "this transform was made only to be checked"
        return self._random.randrange(count) if count > 0 else 0


def partition(key: bytes, count: int) -> bytes:
    """32-bit FNV-1a, modulo `count`."""
    digest = 0x811C9DC5
    for byte in key:
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return b"%d" % (digest % count if count > 0 else 0)


def _slices(token: bytes, size: int, first: int) -> list[bytes]:
    return [token[:first], *(token[at : at + size] for at in range(first, len(token), size))]


# Each gives the pieces of a token that is longer than the size.
_CUTS: dict[str, Callable[[bytes, int], list[bytes]]] = {
    "left": lambda token, size: [token[:size]],
    "right": lambda token, size: [token[-size:]],
    "splitfromleft": lambda token, size: [token[:size], token[size:]],
    "splitfromright": lambda token, size: [token[:-size], token[-size:]],
    "slicefromleft": lambda token, size: _slices(token, size, size),
    "slicefromright": lambda token, size: _slices(token, size, len(token) % size or size),
}


def _is_function(token: str) -> bool:
    return len(token) > 4 and token.startswith("{{") and token.endswith("}}")


def _result_filter(tokens: list[str]) -> bytes:
    reach: list[str] = []
    for token in tokens:
        call = _CALL.fullmatch(token)
        if call and call[1].lower().startswith(("split", "slice")):
            return ".".join([*reach, ">"]).encode()
        reach.append("*" if call or _LEGACY.fullmatch(token) else token)
    return ".".join(reach).encode()


def _number(argument: str, token: str) -> int:
    if not _NUMBER.fullmatch(argument) or abs(int(argument)) > LARGEST_NUMBER:
        raise _invalid("function argument is invalid or in the wrong format", token)
    return int(argument)


def _invalid(problem: str, token: str) -> TransformError:
    return TransformError(f"invalid mapping destination: {problem} in {token}")
