"""Delivers new messages to an idle ordered consumer's client, in a call from its stream.

It avoids the poll result, the flushes and the Raft round that `Dispatcher` needs, and gives the
client the same bytes. Whenever the consumer has anything else to do, it declines.
"""

from jetray.consumer.activity import Activity
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.dispatcher import Dispatcher
from jetray.consumer.delivery.push import PushSink
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.outbox import with_size_header
from jetray.wire.consumer_feed import ConsumerDefinition
from jetray.wire.gateway import MultiDeliveries
from jetray.wire.watchers import NewMessages, Packets


def allows_direct_delivery(definition: ConsumerDefinition) -> bool:
    """Whether a push consumer's deliveries need no ack, no pacing and no report to the stream."""
    config = definition.config
    paced = config.rate_limit_bps > 0 or config.replay_policy == "original"
    plain = config.ack_policy == "none" and not config.deliver_group
    return plain and not paced and definition.retention == "limits"


class DirectDelivery:
    """Does the work of `Watcher.deliver_directly` for one leader, under one definition."""

    def __init__(
        self,
        context: LeaderContext,
        session: StreamSession,
        dispatcher: Dispatcher,
        sink: PushSink,
        activity: Activity,
    ) -> None:
        self._context = context
        self._session = session
        self._dispatcher = dispatcher
        self._sink = sink
        self._activity = activity
        self._subject = context.config.deliver_subject.encode()
        self._headers_only = context.config.headers_only

    def deliver(self, session: int, results: int, new: NewMessages, packets: Packets) -> bool:
        context, batch = self._context, new.batch
        if not (self._session.only_waits(session, results) and context.may_deliver_unlogged):
            return False
        if self._dispatcher.count or self._activity.suspended:
            return False
        replies = self._ack_subjects(batch.seqs, batch.times)
        headers, payloads, size_bytes = batch.headers, batch.payloads, new.size_bytes
        if self._headers_only:
            headers = list(map(with_size_header, headers, payloads))
            payloads = [b""] * len(payloads)
            size_bytes = sum(map(len, batch.subjects)) + sum(map(len, headers))
        for reply in replies:
            size_bytes += len(reply)
        gateway = self._sink.reserve_direct(size_bytes)
        if gateway is None:
            return False
        packet = packets.get(gateway)
        if packet is None:
            packet = packets[gateway] = MultiDeliveries(context.spec.account, [], [], [], [], [])
        packet.to.extend([self._subject] * len(replies))
        packet.subjects.extend(batch.subjects)
        packet.replies.extend(replies)
        packet.headers.extend(headers)
        packet.payloads.extend(payloads)
        self._session.advance(new.position, new.searched)
        context.propose_delivered(new.seqs)
        return True

    def _ack_subjects(self, seqs: list[int], times: list[int]) -> list[bytes]:
        prefix, first, count = self._context.ack_prefix, self._context.state.consumer_seq, len(seqs)
        return [
            b"%b1.%d.%d.%d.%d" % (prefix, seqs[at], first + at + 1, times[at], count - at - 1)
            for at in range(count)
        ]
