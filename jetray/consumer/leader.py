"""A consumer's leader: creates its parts, routes input to them, and runs them in order.

Clients are served only once the session with the stream has caught up. Acks and deliveries are
handled in `flush`, so that those of one loop turn share one Raft entry.
"""

from collections.abc import Callable
from math import inf
from typing import Any

from pyroaring import BitMap64

from jetray.consumer import limits, statuses
from jetray.consumer.acks.forwarder import AckForwarder
from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.activity import Activity
from jetray.consumer.api.calls import ConsumerCalls
from jetray.consumer.api.group_requests import GroupRequests
from jetray.consumer.api.info import consumer_info
from jetray.consumer.api.replay_requests import queue_replays
from jetray.consumer.api.requests import ConsumerRequests
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.dispatcher import Dispatcher
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.delivery.push import PushSink
from jetray.consumer.feed.backlog import SequenceBacklog
from jetray.consumer.feed.read_barrier import ReadBarrier
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.feed.stream_rpc import StreamRpc
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.groups.dispatcher import GroupDispatcher
from jetray.consumer.groups.key_queues import KeyQueues
from jetray.consumer.limits import Limits
from jetray.consumer.state.commands import Start
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.wire.api_bodies import QueueReplaysRequest, QueueReplaysResponse
from jetray.wire.api_call import bound_calls
from jetray.wire.consumer_feed import (
    ConsumerDefinition,
    DeadLettersDone,
    FetchResult,
    GetReadIndex,
    LeaderReply,
    LogPosition,
    PollResult,
    SessionEnded,
    SessionOpened,
)
from jetray.wire.envelope import Address
from jetray.wire.gateway import (
    Acks,
    ApiRequest,
    CancelPulls,
    InboxesInUse,
    LeaderClaim,
    ListInboxes,
    Pulls,
    PushInterestUpdate,
    ToMachine,
    Undelivered,
)


class ConsumerLeader:
    """Leads one consumer for one term."""

    def __init__(
        self,
        context: LeaderContext,
        local_stream: Address,
        settings: Limits,
        give_way: Callable[[], None],
    ) -> None:
        self.context = context
        self.on_session_timeout = give_way
        self._replica = replica = context.replica
        self._local_stream = local_stream
        self._rpc = StreamRpc(replica, local_stream)
        self._session = StreamSession(context, local_stream, self, settings)
        self._barrier = ReadBarrier(
            replica, self._rpc, self._session, settings.read_index_timeout_s
        )
        self._ack_handler = AckHandler(context, self._on_flow_reply)
        self._dispatcher: Dispatcher | GroupDispatcher = Dispatcher(
            context, self._session, self._ack_handler
        )
        self._ack_forwarder = AckForwarder(context, self._rpc)
        self._activity = Activity(context, self._rpc)
        calls = ConsumerCalls(context, self)
        self._requests = ConsumerRequests(calls, self._barrier, 2 * settings.read_index_timeout_s)
        self._sink: PullSink | PushSink = PullSink(context, self._dispatcher, self._barrier)
        self._queued_acks: dict[Address, Acks] = {}  # of this loop turn, which are taken together
        self._verifying_exists = False
        self._session.restart()

    def serve(self, gateway: Address, message: ToMachine) -> None:
        """Route what a gateway has sent. Acks are queued until `flush`."""
        sink = self._sink
        if isinstance(message, Acks):
            self._activity.mark_active()
            earlier = self._queued_acks.setdefault(gateway, message)
            if earlier is not message:
                earlier.subjects += message.subjects
                earlier.replies += message.replies
                earlier.payloads += message.payloads
        elif isinstance(message, ApiRequest):
            self._requests.handle(gateway, message)
        elif isinstance(message, Undelivered):
            if isinstance(sink, PullSink):
                sink.cancel_pulls(gateway, message.inboxes)
            self._ack_handler.on_undelivered(message.replies)
        elif isinstance(message, ListInboxes):
            inboxes = sink.inboxes(gateway) if isinstance(sink, PullSink) else []
            self._replica.send_to_gateway(gateway, InboxesInUse(message.number, inboxes))
        elif isinstance(sink, PushSink):
            if isinstance(message, PushInterestUpdate):
                sink.on_interest(gateway, message)
            for reply in message.replies if isinstance(message, Pulls) else ():
                self.context.outbox.add_status(gateway, reply, statuses.PUSH_BASED)
        elif isinstance(message, Pulls):
            self._activity.mark_active()
            sink.on_pulls(gateway, message)
        elif isinstance(message, CancelPulls):
            sink.cancel_pulls(gateway, message.inboxes)

    def receive(
        self,
        sender: Address,
        envelope: SessionOpened
        | PollResult
        | FetchResult
        | SessionEnded
        | LeaderReply
        | DeadLettersDone,
    ) -> None:
        """Route a stream's reply to the part that is waiting for it."""
        if isinstance(envelope, LeaderReply):
            self._rpc.on_reply(sender, envelope)
        elif isinstance(envelope, DeadLettersDone):
            self._ack_handler.replay_reader.on_reply(envelope)
        elif isinstance(envelope, SessionEnded):
            self._session.restart()
        else:
            self._session.on_reply(envelope)

    def link_changed(self, address: Address, up: bool) -> None:
        if address == self._local_stream:
            self._session.restart()
        else:
            self._sink.on_link_changed(address, up)

    def flush(self) -> None:
        """End the loop turn: handle acks and timers, make deliveries, and propose the entry."""
        context, session, ack_handler = self.context, self._session, self._ack_handler
        if self._queued_acks:
            self._handle_queued_acks()
        self._barrier.flush()
        if context.configured:
            self._activity.tick()
            self._sink.tick()
            session.drop_expired()
            ack_handler.expire()
            ack_handler.dead_letters.flush()
            unsent, replay_reader = ack_handler.dead_letters.unsent, ack_handler.replay_reader
            session.refill(unsent.originals, limits.DEAD_LETTERS_IN_FLIGHT)
            replay_reader.refill(unsent.replays, limits.DEAD_LETTERS_IN_FLIGHT)
            self._dispatch()
            replay_reader.flush()
            ack_handler.timers.schedule_wake()
            if context.config.inactive_threshold:
                self._activity.delete_if_inactive(self._sink.in_use, self._kept_until_s())
        session.flush(0 if self._activity.suspended else self._sink.demand)
        congested = context.congested
        context.flush()
        if congested and not context.congested:
            self._replica.schedule_tick(self._replica.now.mono_s)
        self._ack_forwarder.flush()
        self._rpc.flush()

    def resign(self) -> list[tuple[Address, bytes]]:
        """Stop leading, and return the inboxes of the pulls that are left unanswered."""
        self._requests.resign()
        self._session.close()
        return self._sink.close()

    # For the source.

    def on_session_opened(self, config: ConsumerConfig) -> SequenceBacklog | KeyQueues:
        if not config.group_key and isinstance(self._dispatcher, Dispatcher):
            return self._dispatcher.new_backlog()
        if isinstance(self._ack_handler, GroupAckHandler):
            return self._ack_handler.new_queues()
        context, session = self.context, self._session
        self._ack_handler = ack_handler = GroupAckHandler(context, self._on_flow_reply)
        self._dispatcher = GroupDispatcher(context, session, ack_handler)
        self._sink = PullSink(context, self._dispatcher, self._barrier)
        self._requests.calls |= bound_calls(
            GroupRequests(context, session, ack_handler, self._sink)
        )
        return ack_handler.queues

    def on_caught_up(self, definition: ConsumerDefinition) -> None:
        context, state = self.context, self.context.state
        old, first, new = context.config, not context.configured, not state.start_count
        old_retention = context.definition.retention
        context.definition, context.config = definition, definition.config
        if new:
            backlog = self._session.backlog.seqs
            looked_back = (
                definition.config.starts_with_last
                and backlog
                and backlog.min() < definition.start_seq
            )
            start = Start((backlog.min() if looked_back else definition.start_seq) - 1)
            # Until an interest stream hears where such a consumer starts, it keeps every match.
            awaited = definition.config.starts_with_last and definition.retention == "interest"
            context.propose(start, lazy=not awaited)
        if first:
            self._start_serving(new)
        elif (definition.config, definition.retention) != (old, old_retention):
            context.propose_position()
        self._sink.on_configured()
        self._activity.on_configured(news=new or not first)
        self._ack_forwarder.reset()
        self._ack_handler.rebuild()
        matching = state.replays.seqs & self._session.backlog.seqs
        self._ack_handler.cancel_replays(matching, "A new filter matches its original")
        if not first and definition.config.deliver_subject != old.deliver_subject:
            self._ack_handler.expire_all()

    def on_messages_gone(self, gone: BitMap64) -> None:
        self._ack_handler.forget(gone)

    def on_consumer_unknown(self) -> None:
        """Ask the stream's leader whether the consumer exists. It sends `Deleted` if not."""
        if not self._verifying_exists:
            self._verifying_exists = True
            self._rpc.send(GetReadIndex(), self._on_exists)

    # For requests.

    def info(self) -> dict[str, Any]:
        self._activity.on_info()
        self._ack_handler.expire()
        backlog = len(self._session.backlog.seqs)
        return consumer_info(self.context, self._sink, backlog, self._ack_handler)

    def reset(self, seq: int) -> None:
        """Start delivering again from `seq`, once the next info request has been answered."""
        self.context.propose(Start(seq - 1))
        self._ack_handler.rebuild()
        self._activity.suspend_until_info()
        self._session.restart()

    def queue_replays(self, request: QueueReplaysRequest) -> QueueReplaysResponse:
        return queue_replays(self.context, self._session, self._ack_handler, request)

    def unpin(self) -> None:
        if isinstance(self._sink, PullSink):
            self._sink.priority.unpin("admin")

    def _start_serving(self, new: bool) -> None:
        """Announce this leader to the gateways. `new` is true if the consumer was just created."""
        context, spec = self.context, self.context.spec
        group = self._replica.address.mailbox
        self._replica.announce_claim(
            LeaderClaim(group, "consumer", spec.account, spec.stream, spec.name)
        )
        if new:
            self._activity.keep_until_info()
        if context.config.deliver_subject:
            self._sink = PushSink(context)
            if new:
                self._activity.suspend_until_info()

    def _kept_until_s(self) -> float:
        """Return the time until which the consumer counts as active, even with no client.

        A pull client is silent while it works on a message. A push client keeps its subscription.
        """
        if self.context.state.dead_lettering:
            return inf
        if isinstance(self._sink, PushSink):
            return self._sink.unsure_until_s
        return self._ack_handler.timers.last_deadline_s

    def _on_exists(self, position: LogPosition) -> None:
        self._verifying_exists = False

    def _on_flow_reply(self, subject: bytes, payload: bytes) -> None:
        if isinstance(self._sink, PushSink):
            self._sink.on_flow_reply(subject)

    def _handle_queued_acks(self) -> None:
        acks, self._queued_acks = self._queued_acks, {}
        for gateway, envelope in acks.items():
            self._ack_handler.handle_acks(gateway, envelope)

    def _dispatch(self) -> None:
        sink, dispatcher = self._sink, self._dispatcher
        if self._activity.suspended:
            sink.on_idle(drained=False)
        elif self._session.current:
            dispatcher.dispatch(sink)
