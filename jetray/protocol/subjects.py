"""Subjects and filters, as bytes.

A subject is tokens joined by dots. In a filter, the token `*` stands for any one token, and a last
token `>` for one or more. Inside a longer token, both are ordinary characters.
"""

import re

from jetray.protocol import speedups

ANY_TOKEN = b"*"
ANY_TAIL = b">"

_TOKEN = rb"[^. \t\n\f\r]+"
_FILTER = re.compile(rb"(?:(?!>\.)%b\.)*%b" % (_TOKEN, _TOKEN))
_WILDCARD = re.compile(rb"(?:\A|\.)[*>](?:\.|\Z)")


def is_valid_filter(subject: bytes) -> bool:
    """Whether no token is empty or has white space, and only the last token is `>`, if any."""
    return _FILTER.fullmatch(subject) is not None


def has_wildcards(subject: bytes) -> bool:
    return _WILDCARD.search(subject) is not None


def is_valid_literal(subject: bytes) -> bool:
    return is_valid_filter(subject) and not has_wildcards(subject)


def matches(filter_: bytes, subject: bytes) -> bool:
    """Whether a message on `subject` passes the filter. Wildcards in `subject` are plain text."""
    wanted, tokens = filter_.split(b"."), subject.split(b".")
    if wanted[-1] == ANY_TAIL:
        if len(tokens) < len(wanted):
            return False
        wanted.pop()
    elif len(tokens) != len(wanted):
        return False
    return all(want in (ANY_TOKEN, token) for want, token in zip(wanted, tokens, strict=False))


def overlap(first: bytes, second: bytes) -> bool:
    """Whether some subject passes both filters."""
    ones, others = first.split(b"."), second.split(b".")
    for one, other in zip(ones, others, strict=False):
        if ANY_TAIL in (one, other):
            return True
        if one != other and ANY_TOKEN not in (one, other):
            return False
    return len(ones) == len(others)


def covers(wide: bytes, narrow: bytes) -> bool:
    """Whether every subject that passes `narrow` passes `wide`."""
    outers, inners = wide.split(b"."), narrow.split(b".")
    for outer, inner in zip(outers, inners, strict=False):
        if outer == ANY_TAIL:
            return True
        if inner == ANY_TAIL or outer not in (ANY_TOKEN, inner):
            return False
    return len(outers) == len(inners)


def scan_run(subjects: list[bytes], start: int, stop: int, prefix: bytes, tokens: int) -> int:
    """Return where the subjects from `start` on cease to be `prefix` plus `tokens` tokens."""
    size = len(prefix)
    for at in range(start, stop):
        subject = subjects[at]
        tail = subject[size:].split(b".") if len(subject) > size else ()
        if len(tail) != tokens or b"" in tail or subject[:size] != prefix:
            return at
    return stop


end_of_run = speedups.walk_run if speedups.COMPILED else scan_run
