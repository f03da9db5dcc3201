"""Functions that cut and join batches by the spans that the router chose.

A span is a start, a stop and a sid. No function here changes a batch that it reads from.
"""

from itertools import chain
from operator import itemgetter

from jetray.protocol.framing import MessageBatch, Span, size_of_columns

_start = itemgetter(0)


def in_message_order(spans: list[Span]) -> list[Span]:
    """Sort the copies that the spans name, so that none precedes a copy of an earlier message."""
    last = 0
    for start, stop, _ in spans:
        if start < last:
            singles = [(at, at + 1, sid) for first, end, sid in spans for at in range(first, end)]
            return sorted(singles, key=_start)
        last = stop - 1
    return spans


def merge_spans(spans: list[Span]) -> tuple[list[slice], list[Span]]:
    """Return the slices that the spans cover, and the spans renumbered within those slices."""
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


def select_column(column: list[bytes], parts: list[slice]) -> list[bytes]:
    if len(parts) == 1:
        return column[parts[0]]
    return list(chain.from_iterable(map(column.__getitem__, parts)))


def gather(batch: MessageBatch, spans: list[Span]) -> MessageBatch:
    """Return a batch of the messages that the spans cover, each of them once."""
    start, stop, _ = spans[0]
    if stop - start == len(batch.subjects):
        return batch
    if len(spans) == 1:
        part = slice(start, stop)
        return MessageBatch(
            batch.subjects[part], batch.replies[part], batch.headers[part], batch.payloads[part]
        )
    return select(batch, merge_spans(spans)[0])


def select(batch: MessageBatch, parts: list[slice]) -> MessageBatch:
    """Return a batch of the messages in the given slices."""
    return MessageBatch(
        select_column(batch.subjects, parts),
        select_column(batch.replies, parts),
        select_column(batch.headers, parts),
        select_column(batch.payloads, parts),
    )


def disjoint(spans: list[Span]) -> list[Span]:
    """Return spans without sids that cover each of the same messages once, in order."""
    return [(part.start, part.stop, b"") for part in merge_spans(spans)[0]]


def size_of(batch: MessageBatch, start: int, stop: int) -> int:
    """Return the bytes in all four columns of some messages."""
    size_bytes = size_of_columns(batch.subjects, batch.replies, start, stop)
    return size_bytes + size_of_columns(batch.headers, batch.payloads, start, stop)


def append_messages(to: MessageBatch, batch: MessageBatch, start: int, stop: int) -> int:
    """Append some of a batch's messages, and return their `size_of`. A lone one takes no slices."""
    if stop - start == 1:
        subject, reply = batch.subjects[start], batch.replies[start]
        header, payload = batch.headers[start], batch.payloads[start]
        to.subjects.append(subject)
        to.replies.append(reply)
        to.headers.append(header)
        to.payloads.append(payload)
        return len(subject) + len(reply) + len(header) + len(payload)
    to.subjects += batch.subjects[start:stop]
    to.replies += batch.replies[start:stop]
    to.headers += batch.headers[start:stop]
    to.payloads += batch.payloads[start:stop]
    return size_of(batch, start, stop)
