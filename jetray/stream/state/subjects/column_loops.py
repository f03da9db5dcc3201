# cython: annotation_typing=False, boundscheck=False, wraparound=False, cdivision=True
"""Loops that match a segment's subjects against filters, written for Cython to compile.

They make no object for each message. Interpreted, they are slower than `SubjectFilter.matches`,
which is then used instead. The compiled code checks no index, so the columns must be those of one
`MessageTable`. A column comes as its bytes, and the width of one value.
"""

from typing import Any

COMPILED = not __file__.endswith(".py")


def flag_subjects(
    text: bytes, bounds: bytes, width: int, prefix: bytes, node: list[Any]
) -> bytearray:
    """Return a 1 for each subject that has the prefix, and whose other tokens match from `node`."""
    count = len(bounds) // width - 1
    flags, skip = bytearray(count), len(prefix)
    for i in range(count):
        start, end = _value_at(bounds, width, i), _value_at(bounds, width, i + 1)
        if end - start >= skip and _begins_with(text, start, prefix, skip):
            flags[i] = _matches(text, start + skip, end, node)
    return flags


def flagged_seqs(flags: bytearray, ids: bytes, width: int, seqs: bytes, first: int) -> bytearray:
    """Return the sequences, of 8 bytes each, of the messages whose subjects are flagged.

    If `seqs` is empty, the messages' sequences are consecutive from `first`.
    """
    count, at = len(ids) // width, 0
    found = bytearray(8 * count)
    out = found
    for i in range(count):
        if flags[_value_at(ids, width, i)]:
            seq = _value_at(seqs, 8, i) if seqs else first + i
            for shift in range(8):
                out[at + shift] = (seq >> (8 * shift)) & 255
            at += 8
    return found[:at]


def _matches(text: bytes, at: int, end: int, node: list[Any]) -> bool:
    """Whether the tokens from `at` to `end` lead from a node of `filters` to a filter's end."""
    while at <= end:
        if node[2]:
            return True
        stop = at
        while stop < end and text[stop] != ord("."):
            stop += 1
        literals, star = node[0], node[1]
        child = literals.get(text[at:stop]) if literals else None
        at = stop + 1
        if child is None:
            if star is None:
                return False
            child = star
        elif star is not None and _matches(text, at, end, star):
            return True
        node = child
    return bool(node[3])


def _begins_with(text: bytes, start: int, prefix: bytes, size: int) -> bool:
    for i in range(size):  # noqa: SIM110 (Cython would make a generator for `all`)
        if text[start + i] != prefix[i]:
            return False
    return True


def _value_at(column: bytes, width: int, at: int) -> int:
    value = 0
    for i in range(width):
        byte = column[at * width + i]
        value |= byte << (8 * i)
    return value
