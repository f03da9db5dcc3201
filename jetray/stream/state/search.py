"""Searches by subject filter, in slices.

A narrow filter is quickly answered from the subject table, and a broad one by the first few
messages looked at. Not knowing which it has, a search for one message tries both by turns.

The stream moves on between slices. Each search also looks at what has arrived meanwhile, so its
answer holds for one moment, and has all of a batch or none. No read may show an expired message:
every search here leaves those out, except `all_matches`, whose caller must.
"""

from collections.abc import Callable, Sequence
from itertools import count, islice

from pyroaring import BitMap64

from jetray.stream.jobs import Sliced, Wait
from jetray.stream.state.contents import StreamContents
from jetray.stream.state.filters import SubjectFilter
from jetray.stream.state.subject_table import first_from, last_kept, union, without
from jetray.wire.bitmaps import below

_STEPS = 8  # of each way, in one loop turn
_SCANS = 16  # of different wildcard filters, in one loop turn


def last_match(contents: StreamContents, wanted: SubjectFilter) -> Sliced[int]:
    """Return the highest live sequence that matches a filter, or 0."""
    return _until_live(contents, lambda: _last_match_once(contents, wanted))


def first_match(contents: StreamContents, text: bytes, start: int = 1) -> Sliced[int]:
    """Return the lowest live sequence from `start` on that matches a filter, or 0.

    An empty filter matches everything.
    """
    wanted = SubjectFilter(text or b">")
    return _until_live(contents, lambda: _first_match_once(contents, wanted, start))


def _until_live(contents: StreamContents, search: Callable[[], Sliced[int]]) -> Sliced[int]:
    """Run a search, and start it over if its result was removed or expired between slices."""
    while True:
        seq = yield from search()
        if not seq or contents.has(seq):
            return seq


def _last_match_once(contents: StreamContents, wanted: SubjectFilter) -> Sliced[int]:
    effort, best = contents.slice_size // _STEPS + 1, 0
    bound = unseen = contents.last_seq
    for step, (found, more) in zip(count(1), contents.table.scan(wanted, effort)):
        expired = contents.expired()
        for _, seqs in found:
            best = max(best, last_kept(seqs, bound, expired))
        if not more:
            break
        rank = contents.live.rank(unseen)
        if not rank:
            return 0
        start = contents.live[max(rank - effort, 0)]
        if hits := contents.matching(
            [wanted], _window(contents, start, min(rank, effort)) - expired
        ):
            return hits.max()
        unseen = start - 1
        if step % _STEPS == 0 and (arrived := (yield from _next_turn(contents, [wanted]))):
            return arrived.max()
    return best


def _first_match_once(contents: StreamContents, wanted: SubjectFilter, start: int) -> Sliced[int]:
    effort, best = contents.slice_size // _STEPS + 1, 0
    unseen, bound, arrived = start, contents.last_seq, BitMap64()
    for step, (found, more) in zip(count(1), contents.table.scan(wanted, effort)):
        expired = contents.expired()
        for _, seqs in found:
            if (seq := first_from(seqs, start)) in expired:
                seq = first_from(without(seqs, expired), start)
            if 0 < seq <= bound:
                best = min(best or seq, seq)
        if not more:
            break
        window = _window(contents, unseen, effort)
        if not window:
            return 0
        if hits := contents.matching([wanted], window - expired):
            return hits.min()
        unseen = window.max() + 1
        if step % _STEPS == 0:
            arrived |= yield from _next_turn(contents, [wanted])
    return best or next((arrived & contents.live).iter_equal_or_larger(start), 0)


def all_matches(contents: StreamContents, text: bytes) -> Sliced[BitMap64]:
    """Return the stored sequences that match a filter, including expired ones.

    An empty filter matches everything. A read must subtract `contents.expired()` from the result.
    """
    if text in (b"", b">"):
        return contents.live.copy()
    wanted, selected = SubjectFilter(text), BitMap64()
    for found, more in contents.table.scan(wanted, contents.slice_size):
        selected |= union(found)
        if more:
            selected |= yield from _next_turn(contents, [wanted])
    return selected & contents.live


def last_of_each(
    contents: StreamContents, filters: Sequence[bytes], bound: int, most: int
) -> Sliced[BitMap64 | None]:
    """Return each matching subject's last sequence up to `bound`; None if there are over `most`."""
    wanted, subjects, scans = list(map(SubjectFilter, filters)), set[bytes](), 0
    for one in wanted:
        scans += not one.literal
        for found, more in contents.table.scan(one, contents.slice_size):
            expired = contents.expired()
            subjects.update([subject for subject, seqs in found if last_kept(seqs, bound, expired)])
            if more or scans > _SCANS:
                arrived, scans = (yield from _next_turn(contents, wanted)), 0
                subjects.update(contents.messages.meta(below(arrived, bound + 1)).subjects)
            if len(subjects) > most:
                return None
    expired = contents.expired()
    lasts = (last_kept(contents.table.get(subject), bound, expired) for subject in subjects)
    return BitMap64(list(filter(None, lasts)))


def _next_turn(contents: StreamContents, wanted: Sequence[SubjectFilter]) -> Sliced[BitMap64]:
    """Wait for the next loop turn, and return the matches that have arrived meanwhile."""
    seen = contents.last_seq
    yield Wait.NEXT_TURN
    return contents.matching(wanted, _window(contents, seen + 1, None))


def _window(contents: StreamContents, start: int, size: int | None) -> BitMap64:
    return BitMap64(list(islice(contents.live.iter_equal_or_larger(start), size)))
