"""Keeps a client's publishes in one batch when it opens and closes an inbox for each of them.

Only reorderings that no client can observe are made: an inbox may open before, or close after,
publishes that do not name it.
"""

from collections.abc import Mapping
from itertools import count

from jetray.gateway.client.subscriptions import Subscription
from jetray.gateway.routing.spans import select
from jetray.protocol.framing import InboxChange, MessageBatch, Operation, Subscribe, Unsubscribe


def coalesce(
    batch: MessageBatch, changes: list[InboxChange], by_sid: Mapping[bytes, Subscription], most: int
) -> list[Operation]:
    """Return all SUBs, then the batch, then all UNSUBs, if that has the same effect as sent.

    Otherwise the operations are returned in their original order. `most` is the connection's limit
    on subscriptions.
    """
    opening = [(at, change) for at, change in changes if isinstance(change, Subscribe)]
    closing = [change for _, change in changes if isinstance(change, Unsubscribe)]
    found = map(by_sid.get, [change.sid for change in closing])
    closed = {each.subject for each in found if each is not None and each.is_inbox}
    first_use = dict(zip(reversed(batch.replies), count(len(batch.replies) - 1, -1)))
    first_use |= dict.fromkeys(batch.subjects, -1)
    if (
        len(by_sid) + len(opening) <= most
        and len(closed) == len(closing)
        and closed.isdisjoint(first_use)
        and all(
            first_use.get(change.subject, at) >= at and change.sid not in by_sid
            for at, change in opening
        )
    ):
        return [*(change for _, change in opening), batch, *closing]
    return _as_sent(batch, changes)


def _as_sent(batch: MessageBatch, changes: list[InboxChange]) -> list[Operation]:
    operations: list[Operation] = []
    start = 0
    for stop, change in changes:
        operations += [select(batch, [slice(start, stop)]), change]
        start = stop
    return [*operations, select(batch, [slice(start, None)])]
