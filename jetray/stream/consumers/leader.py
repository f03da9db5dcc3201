"""What only a stream's leader does for its consumers: it proposes, answers them, and reports.

A consumer's request is answered only once its effect is visible, or the leadership is confirmed.
"""

from functools import partial

from jetray.roaring import BitMap64
from jetray.store.errors import Damaged
from jetray.stream.consumers.placement_reports import PlacementReporter
from jetray.stream.consumers.proposer import RegistryProposer
from jetray.stream.consumers.requests import RegistryRequests
from jetray.stream.consumers.source_consumers import SourceConsumers
from jetray.stream.context import StreamContext
from jetray.stream.limits import BODY_MESSAGES
from jetray.stream.state.entries import (
    AdvanceConsumer,
    AdvanceConsumerBy,
    NewEpoch,
    RemoveAckedMessages,
)
from jetray.wire import consumer_feed as feed
from jetray.wire.batch import StoredBatch
from jetray.wire.bitmaps import pack, unpack
from jetray.wire.envelope import Address


class RegistryLeader:
    """Holds the leader's parts for consumers for one term, and carries out their requests."""

    def __init__(self, stream: StreamContext) -> None:
        self._stream, self._replica, self._contents = stream, stream.replica, stream.contents
        self.proposer = RegistryProposer(stream)
        self.requests = RegistryRequests(stream, self.proposer)
        self.source_consumers = SourceConsumers(stream, self.proposer, self.requests)
        self.placement = PlacementReporter(stream)
        if stream.replica.epoch != stream.registry.epoch:
            self.proposer.propose(NewEpoch(stream.replica.epoch))

    def flush(self) -> None:
        self.proposer.flush()
        # While it is being restored, only groups with state may run, to take in their values.
        consumers = self._stream.registry.consumers.values()
        if not self._contents.spec.staged or all(each.put.config.has_state for each in consumers):
            self.placement.flush()

    def handle_request(self, request: feed.LeaderRequest) -> None:
        """Carry out a consumer's task, and reply once it has taken effect."""
        task, raft_group, proposer = request.task, request.consumer.mailbox, self.proposer
        consumer = self._stream.registry.consumers.get(raft_group)
        done = partial(self._reply, request)
        if consumer is None or isinstance(task, feed.GetReadIndex):
            self._replica.read_index(done)
        elif isinstance(task, feed.DeleteInactive):
            put = proposer.proposed.get(consumer.put.config.name)
            threshold_ns = put.config.inactive_threshold if put else None
            if put and put.raft_group == raft_group and task.inactive_threshold == threshold_ns:
                proposer.propose_drop(put.config.name)
            self._replica.after_commit(done)
        elif task.epoch != self._replica.epoch:
            return  # the consumer will learn of the new epoch, and ask again
        elif isinstance(task, feed.RemoveAcked):
            parts = list(self._contents.slices(unpack(task.seqs))) or [BitMap64()]
            for part in parts:
                command = RemoveAckedMessages(pack(part))
                proposer.propose(command, done if part is parts[-1] else None)
        elif isinstance(task, feed.InterestChanges):
            changes = task.since, task.version, task.cursor, task.unfinished, task.finished
            applied = partial(self._reply_if_advanced, request, task.version)
            proposer.propose(AdvanceConsumerBy(raft_group, *changes, BODY_MESSAGES), applied)
        else:
            progress = task.version, task.cursor, task.unfinished
            proposer.propose(AdvanceConsumer(raft_group, *progress, BODY_MESSAGES), done)

    def handle_dead_letters(
        self, consumer: Address, request: feed.ReadDeadLetters | feed.DeleteDeadLetters
    ) -> None:
        """Read or delete dead letters for a replay. Call it once the leadership is confirmed.

        A dead letter is named by its sequence and its time, so that a stream that was recreated or
        recovered by force never gives out or deletes another message in its place. A consumer that
        gets no answer asks again.
        """
        contents, times = self._contents, dict(request.copies)
        live = BitMap64(times) & contents.live
        found = zip(live, contents.messages.times(live), strict=True)
        stored = BitMap64([seq for seq, time_ns in found if time_ns == times[seq]])
        done = feed.DeadLettersDone(request.request_id, StoredBatch([], [], [], [], []), [])
        reply = partial(self._replica.send_to_machine, consumer, done)
        if isinstance(request, feed.ReadDeadLetters):
            seqs = [seq for seq, _ in request.copies if seq in stored]
            done.removed = [seq for seq, _ in request.copies if seq not in stored]
            try:
                done.batch = contents.messages.read(seqs, request.max_bytes)
            except Damaged:
                return
        elif stored and not (contents.config.deny_delete or contents.config.sealed):
            self.proposer.propose(RemoveAckedMessages(pack(stored)), reply)
            return
        reply()

    def _reply_if_advanced(self, request: feed.LeaderRequest, version: feed.LogPosition) -> None:
        """Confirm a consumer's changes, or else have it start over and send its whole progress."""
        consumer = self._stream.registry.consumers.get(request.consumer.mailbox)
        if consumer is None or consumer.version >= version:
            self._reply(request)
        else:
            self._replica.send_to_machine(request.consumer, feed.SessionEnded())

    def _reply(self, request: feed.LeaderRequest) -> None:
        exists = request.consumer.mailbox in self._stream.registry.consumers
        done = feed.LeaderReply(request.request_id, self._stream.position)
        self._replica.send_to_machine(request.consumer, done if exists else feed.ConsumerDeleted())
