"""Forwards committed acks to a WorkQueue or an interest stream, and only then confirms them.

A confirmation is sent only once the stream has committed the effect of every ack before it. One
round is under way at a time, and covers all acks that committed during the round before.
"""

from functools import partial

from pyroaring import BitMap64

from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.stream_rpc import StreamRpc
from jetray.consumer.limits import REMOVE_MESSAGES
from jetray.consumer.outbox import Confirmations
from jetray.consumer.state.commands import Removed
from jetray.wire.bitmaps import oldest, pack
from jetray.wire.consumer_feed import InterestProgress, LogPosition, RemoveAcked


class AckForwarder:
    """Sends the stream removals (WorkQueue) or progress (interest), then the confirmations.

    A limits stream needs neither, so its confirmations are sent as soon as their entry commits.
    """

    def __init__(self, context: LeaderContext, rpc: StreamRpc) -> None:
        self._context = context
        self._rpc = rpc
        self._call = 0
        self._confirmations = Confirmations()  # of the round under way
        self._reported_finish_count = -1  # as of the last progress that the stream has

    def reset(self) -> None:
        """Abandon the call in flight, since the stream's retention or epoch may have changed."""
        self._rpc.cancel(self._call)
        self._call, self._reported_finish_count = 0, -1

    def flush(self) -> None:
        """Start the next round, unless one is under way."""
        context, committed = self._context, self._context.committed
        if self._call or not context.configured:
            return
        epoch = context.definition.epoch
        if committed.start_count and committed.stream_position[0] != epoch:
            return  # until the consumer's `Rebase` onto the stream's new epoch has committed
        for confirmations in context.pop_confirmations():
            self._confirmations.merge(confirmations)
        count, is_interest = committed.finish_count, context.definition.retention == "interest"
        if committed.unremoved:
            self._send_remove(committed.unremoved & context.state.unremoved)
        elif is_interest and committed.start_count and count != self._reported_finish_count:
            version = context.replica.epoch, context.replica.applied_index
            unfinished = pack(committed.unfinished)
            progress = InterestProgress(epoch, version, committed.cursor, unfinished)
            self._call = self._rpc.send(progress, partial(self._on_progress_stored, count))
        else:
            self._end_round()

    def _send_remove(self, seqs: BitMap64) -> None:
        """Ask the stream to remove these messages, a bounded part at a time.

        When none is left to remove, the round ends, which sends the confirmations.
        """
        if not seqs:
            self._end_round()
            return
        part = seqs if len(seqs) <= REMOVE_MESSAGES else oldest(seqs, REMOVE_MESSAGES)
        remove = RemoveAcked(self._context.definition.epoch, pack(part))
        self._call = self._rpc.send(remove, partial(self._on_removed, part, seqs - part))

    def _on_removed(self, part: BitMap64, rest: BitMap64, position: LogPosition) -> None:
        self._context.propose(Removed(part), lazy=True)
        self._send_remove(rest)

    def _on_progress_stored(self, finish_count: int, position: LogPosition) -> None:
        self._reported_finish_count = finish_count
        self._end_round()

    def _end_round(self) -> None:
        self._call = 0
        if not self._confirmations.is_empty():
            confirmations, self._confirmations = self._confirmations, Confirmations()
            confirmations.send(self._context.replica, self._context.spec.account)
