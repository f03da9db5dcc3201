"""Searches by subject filter, in slices.

A narrow filter is quickly answered from the subject table, and a broad one by the first few
messages looked at. Not knowing which it has, a search for one message tries both by turns.
"""

from collections.abc import Sequence
from itertools import count, islice

from pyroaring import BitMap64

from jetray.stream.contents import Contents
from jetray.stream.filters import Filter
from jetray.stream.jobs import Sliced, Wait
from jetray.stream.subject_table import first_from, last_upto, union

_STEPS = 8  # of each way, in one loop turn


def last_match(contents: Contents, wanted: Filter) -> Sliced[int]:
    """The highest live sequence that matches, or 0."""
    effort, best = contents.slice_size // _STEPS + 1, 0
    bound = unseen = contents.last_seq
    for step, (found, more) in zip(count(1), contents.table.scan(wanted, effort)):
        for _, seqs in found:
            best = max(best, last_upto(seqs, bound))
        if not more:
            break
        rank = contents.live.rank(unseen)
        if not rank:
            return 0
        start = contents.live[max(rank - effort, 0)]
        if hits := contents.matching([wanted], _window(contents, start, min(rank, effort))):
            return hits.max()
        unseen = start - 1
        if step % _STEPS == 0:
            yield Wait.TURN
    return best


def next_match(contents: Contents, wanted: Filter, start: int) -> Sliced[int]:
    """The lowest live sequence from `start` on that matches, or 0."""
    effort, best = contents.slice_size // _STEPS + 1, 0
    unseen = start
    for step, (found, more) in zip(count(1), contents.table.scan(wanted, effort)):
        for _, seqs in found:
            if seq := first_from(seqs, start):
                best = min(best or seq, seq)
        if not more:
            break
        window = _window(contents, unseen, effort)
        if not window:
            return 0
        if hits := contents.matching([wanted], window):
            return hits.min()
        unseen = window.max() + 1
        if step % _STEPS == 0:
            yield Wait.TURN
    return best


def all_matches(contents: Contents, text: bytes) -> Sliced[BitMap64]:
    """No filter matches everything."""
    if text in (b"", b">"):
        return contents.live.copy()
    selected = BitMap64()
    for found, more in contents.table.scan(Filter(text), contents.slice_size):
        selected |= union(found)
        if more:
            yield Wait.TURN
    return selected


def last_of_each(
    contents: Contents, filters: Sequence[bytes], bound: int, most: int
) -> Sliced[BitMap64]:
    """Each matching subject's last sequence up to `bound`. It stops once it has over `most`."""
    selected = BitMap64()
    for text in filters:
        for found, more in contents.table.scan(Filter(text), contents.slice_size):
            selected.update([seq for _, seqs in found if (seq := last_upto(seqs, bound))])
            if len(selected) > most:
                return selected
            if more:
                yield Wait.TURN
    return selected


def _window(contents: Contents, start: int, size: int) -> BitMap64:
    return BitMap64(list(islice(contents.live.iter_equal_or_larger(start), size)))
