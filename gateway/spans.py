"""Turns the spans that the router chose into what an outlet sends."""

from itertools import chain
from operator import itemgetter

from jetray.protocol.framing import Batch, Span

_start = itemgetter(0)


def in_order(spans: list[Span]) -> list[Span]:
    """The same copies, such that none comes before a copy of an earlier message."""
    last = 0
    for start, stop, _ in spans:
        if start < last:
            singles = [(at, at + 1, sid) for first, end, sid in spans for at in range(first, end)]
            return sorted(singles, key=_start)
        last = stop - 1
    return spans


def merge(spans: list[Span]) -> tuple[list[slice], list[Span]]:
    """The parts of the batch that the spans cover, and each span's place among just those."""
    if len(spans) == 1:
        start, stop, sid = spans[0]
        return [slice(start, stop)], [(0, stop - start, sid)]
    parts: list[slice] = []
    placed: list[Span] = []
    covered = skipped = 0
    for start, stop, sid in sorted(dict.fromkeys(spans), key=_start):
        if start > covered or not parts:
            skipped += start - covered
            parts.append(slice(start, stop))
        elif stop > covered:
            parts[-1] = slice(parts[-1].start, stop)
        covered = parts[-1].stop
        start, stop = start - skipped, stop - skipped
        if placed and placed[-1][1:] == (start, sid):
            start = placed.pop()[0]
        placed.append((start, stop, sid))
    return parts, placed


def cut(column: list[bytes], parts: list[slice]) -> list[bytes]:
    if len(parts) == 1:
        return column[parts[0]]
    return list(chain.from_iterable(map(column.__getitem__, parts)))


def gather(batch: Batch, spans: list[Span]) -> Batch:
    """Each message that a span covers, once."""
    start, stop, _ = spans[0]
    if stop - start == len(batch.subjects):
        return batch
    if len(spans) == 1:
        part = slice(start, stop)
        return Batch(
            batch.subjects[part], batch.replies[part], batch.headers[part], batch.payloads[part]
        )
    parts, _ = merge(spans)
    return select(batch, parts)


def select(batch: Batch, parts: list[slice]) -> Batch:
    return Batch(
        cut(batch.subjects, parts),
        cut(batch.replies, parts),
        cut(batch.headers, parts),
        cut(batch.payloads, parts),
    )


def joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    whole = Batch([], [], [], [])
    for batch in batches:
        whole.subjects += batch.subjects
        whole.replies += batch.replies
        whole.headers += batch.headers
        whole.payloads += batch.payloads
    return whole
