"""A consumer's leader: creates its parts, routes input to them, and runs them in order.

Clients are served only once the session with the stream has caught up. Acks and deliveries are
handled in `flush`, so that those of one loop turn share one Raft entry.
"""

from collections.abc import Callable
from math import inf

from jetray.consumer.acks.forwarder import AckForwarder
from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.activity import Activity
from jetray.consumer.api.calls import ConsumerCalls
from jetray.consumer.api.group_calls import GroupCalls
from jetray.consumer.api.requests import ConsumerRequests
from jetray.consumer.api.state_backups import StateBackups
from jetray.consumer.api.state_calls import StateCalls
from jetray.consumer.api.state_restore import StateRestore
from jetray.consumer.api.value_listings import ValueListings
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.direct import DirectDelivery, allows_direct_delivery
from jetray.consumer.delivery.dispatcher import DeliverySink, Dispatcher
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.delivery.push import PushSink
from jetray.consumer.feed.backlog import Backlog
from jetray.consumer.feed.read_barrier import ReadBarrier
from jetray.consumer.feed.session import SessionReply, StreamSession
from jetray.consumer.feed.stream_rpc import StreamRpc
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.groups.commit_handler import CommitHandler
from jetray.consumer.groups.dispatcher import GroupDispatcher
from jetray.consumer.limits import BULK_MESSAGES
from jetray.consumer.state.commands import Start
from jetray.protocol.api.backup_api import SERVING_REVISION, staging_account
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.roaring import BitMap64
from jetray.wire.consumer_feed import (
    ConsumerDefinition,
    DeadLettersDone,
    LeaderReply,
    OutputsStored,
    PollResult,
    SessionEnded,
)
from jetray.wire.envelope import Address
from jetray.wire.gateway import Acks, ApiRequest, LeaderClaim, Pulls, ToMachine, Undelivered

_StreamReply = SessionReply | LeaderReply | DeadLettersDone | OutputsStored


class ConsumerLeader:
    """Leads one consumer for one term.

    A new leader does not know its config: that comes from the stream. So it starts in three steps:

    1. `__init__` opens a session with the stream replica on this node.
    2. `on_session_opened` learns the kind of consumer, and creates the parts that depend on it.
    3. `on_caught_up` finds the backlog complete, and starts to serve clients.
    """

    # Created once, by `_create_parts`, and never replaced.
    _ack_handler: AckHandler
    _dispatcher: Dispatcher | GroupDispatcher
    _sink: DeliverySink

    def __init__(self, context: LeaderContext, on_session_timeout: Callable[[], None]) -> None:
        self.context = context
        self.on_session_timeout = on_session_timeout
        self.direct: DirectDelivery | None = None  # if the definition allows it
        self._rpc = StreamRpc(context)
        self._session = StreamSession(context, self._rpc, self)
        self._barrier = ReadBarrier(context, self._rpc, self._session)
        self._ack_forwarder = AckForwarder(context, self._rpc)
        self._activity = Activity(context, self._rpc)
        self._requests = ConsumerRequests(context, self._barrier)
        self._listings = ValueListings(context)
        self._commits: CommitHandler | None = None  # the ack handler, in a group with state
        self._backups: StateBackups | None = None  # likewise
        self._claimed_targets: tuple[str, ...] = ()
        self._has_parts = False
        self._session.restart()

    @property
    def is_idle(self) -> bool:
        """Whether this is a pull consumer that pins no client, and has had none for a while."""
        if not self.context.configured or not isinstance(self._sink, PullSink):
            return False
        if self._backups is not None and self._backups.any_open:
            return False
        return not (self._sink.in_use or self._sink.priority.pins) and self._activity.is_idle

    # Input from the state machine.

    def on_gateway_message(self, gateway: Address, message: ToMachine) -> None:
        """Route what a gateway has sent. Only for a leader whose context is configured."""
        if isinstance(message, Acks):
            self._activity.mark_active()
            self._ack_handler.queue_acks(gateway, message)  # until `flush`
            self._gather()
        elif isinstance(message, ApiRequest):
            self._requests.handle(gateway, message)
        else:
            if isinstance(message, Pulls) and isinstance(self._sink, PullSink):
                self._activity.mark_active()
            self._sink.on_gateway_message(gateway, message)
            if isinstance(message, Undelivered):
                self._ack_handler.on_undelivered(message.replies)
            elif isinstance(message, Pulls):
                self._gather()

    def on_stream_reply(self, sender: Address, reply: _StreamReply) -> None:
        """Route a stream's reply to the part that is waiting for it."""
        if isinstance(reply, LeaderReply):
            self._rpc.on_reply(sender, reply)
        elif isinstance(reply, OutputsStored):
            if self._commits is not None:
                self._commits.sender.on_reply(reply)
        elif not isinstance(reply, DeadLettersDone):
            if isinstance(reply, SessionEnded):
                self._ack_forwarder.on_session_ended()
            self._session.on_reply(reply)
            if isinstance(reply, PollResult) and reply.still_polling and self.context.configured:
                self._gather()
        elif self.context.configured:
            self._ack_handler.replay_reader.on_reply(reply)

    def on_link_changed(self, address: Address, up: bool) -> None:
        if address == self.context.local_stream:
            self._session.restart()
        elif self.context.configured:
            self._sink.on_link_changed(address, up)

    def flush(self) -> None:
        """End the loop turn: handle acks and timers, make deliveries, and propose the entry."""
        context, demand = self.context, 0
        if context.configured:
            self._ack_handler.handle_queued_acks()
            self._barrier.flush()
            self._activity.tick()
            self._sink.tick()
            self._session.drop_expired()
            self._ack_handler.expire()
            self._deliver()
            if self._commits is not None:
                self._flush_keyed(self._commits)
            demand = 0 if self._activity.suspended else self._sink.demand
        self._session.flush(demand)
        context.flush(self._ack_forwarder.is_removing)
        self._ack_forwarder.flush()
        self._rpc.flush()

    def resign(self) -> list[tuple[Address, bytes]]:
        """Stop leading, and return the inboxes of the pulls that are left unanswered."""
        self._requests.resign()
        self._listings.close()
        if self._backups is not None:
            self._backups.resign()
        self._session.close()
        return self._sink.close() if self.context.configured else []

    def _gather(self) -> None:
        """Leave a few acks and deliveries for after the commit that their entry must wait for.

        Each kind then makes one command, however many envelopes it came in. A group goes on at
        once, since it must fetch what it is to deliver.
        """
        if isinstance(self._dispatcher, Dispatcher):
            deliveries = min(self._sink.demand, self._dispatcher.count)
            if deliveries + self._ack_handler.queued_count < BULK_MESSAGES:
                self.context.replica.defer_flush()

    def _deliver(self) -> None:
        """Publish dead letters, make deliveries, and schedule the ticks that those call for."""
        activity, ack_handler, sink = self._activity, self._ack_handler, self._sink
        ack_handler.dead_letters.flush()
        ack_handler.dead_letters.fetch_bodies(self._session, ack_handler.replay_reader)
        if activity.suspended:
            sink.on_idle(drained=False)
        elif self._session.current:
            self._dispatcher.dispatch(sink)
        ack_handler.replay_reader.flush()
        ack_handler.timers.schedule_tick()
        if self.context.config.inactive_threshold:
            activity.delete_if_inactive(sink.in_use, self._kept_until_s())

    def _flush_keyed(self, commits: CommitHandler) -> None:
        """Expire values, send outputs, and tell the gateways of any change of targets."""
        commits.values.flush()
        if self._backups is not None:
            self._backups.flush()
        if not self.context.definition.staged:
            commits.sender.flush()
        self._listings.flush()
        if tuple(self.context.state.keyed.targets) != self._claimed_targets:
            self._claim()

    def _kept_until_s(self) -> float:
        """Return the time until which the consumer counts as active, even with no client.

        A pull client is silent while it works on a message. A push client keeps its subscription.
        """
        if self.context.state.dead_lettering:
            return inf
        if isinstance(self._sink, PushSink):
            return self._sink.unsure_until_s
        return self._ack_handler.timers.last_deadline_s

    # The session's listener.

    def on_session_opened(self, config: ConsumerConfig) -> Backlog:
        if self._has_parts:
            self._dispatcher.reset_backlog()
        else:
            self._create_parts(config)
        return self._dispatcher.backlog

    def _create_parts(self, config: ConsumerConfig) -> None:
        """Create the parts for a group, a push or a pull consumer. No update changes the kind."""
        context, session = self.context, self._session
        self._has_parts = True
        if config.group_key:
            if config.has_state:
                self._commits = commits = CommitHandler(context)
                self._requests.add_calls(StateCalls(context, commits, self._listings))
                self._backups = StateBackups(context, session, commits)
                self._requests.add_calls(self._backups)
                self._requests.add_calls(StateRestore(context, commits.sender))
            self._ack_handler = ack_handler = self._commits or GroupAckHandler(context)
            self._dispatcher = GroupDispatcher(context, session, ack_handler)
            self._sink = sink = PullSink(context, self._dispatcher, self._barrier)
            self._requests.add_calls(GroupCalls(context, session, ack_handler, sink))
        elif config.deliver_subject:
            self._sink = PushSink(context)
            self._ack_handler = AckHandler(context, self._sink.on_flow_reply)
            self._dispatcher = Dispatcher(context, session, self._ack_handler)
        else:
            self._ack_handler = AckHandler(context)
            self._dispatcher = Dispatcher(context, session, self._ack_handler)
            self._sink = PullSink(context, self._dispatcher, self._barrier)
        calls = ConsumerCalls(context, session, self._ack_handler, self._sink, self._activity)
        self._requests.add_calls(calls)

    def on_caught_up(self, definition: ConsumerDefinition) -> None:
        context, old = self.context, self.context.definition
        was_serving, just_created = context.configured, not context.state.start_count
        context.configure(definition)
        if just_created:
            self._propose_start(definition)
        if not was_serving:
            self._start_serving(just_created)
        elif (definition.config, definition.retention) != (old.config, old.retention):
            context.propose_position()
        if was_serving and definition.staged != old.staged:
            self._claim()
        self._sink.on_configured()
        self._activity.on_configured(announce=just_created or was_serving)
        self._ack_forwarder.reset()
        self.direct = self._direct_delivery()
        self._ack_handler.rebuild()
        matching = context.state.replays.seqs & self._dispatcher.backlog.seqs
        self._ack_handler.cancel_replays(matching, "A new filter matches its original")
        if was_serving and definition.config.deliver_subject != old.config.deliver_subject:
            self._ack_handler.expire_all()

    def _direct_delivery(self) -> DirectDelivery | None:
        context, dispatcher, sink = self.context, self._dispatcher, self._sink
        if not isinstance(dispatcher, Dispatcher) or not isinstance(sink, PushSink):
            return None
        if not (context.in_stream_actor and allows_direct_delivery(context.definition)):
            return None
        return DirectDelivery(context, self._session, dispatcher, sink, self._activity)

    def _propose_start(self, definition: ConsumerDefinition) -> None:
        """Put a new consumer's cursor just before its first message."""
        first_seq, with_last = definition.start_seq, definition.config.starts_with_last
        if with_last and self._dispatcher.backlog.seqs:
            first_seq = min(first_seq, self._dispatcher.backlog.seqs.min())
        # An interest stream keeps every match until it learns where such a consumer starts.
        awaited = with_last and definition.retention == "interest"
        self.context.propose(Start(first_seq - 1), lazy=not awaited)

    def _start_serving(self, just_created: bool) -> None:
        """Announce this leader to the gateways, which then send it the consumer's traffic."""
        self._claim()
        if just_created:
            self._activity.keep_until_info()
            if isinstance(self._sink, PushSink):
                self._activity.suspend_until_info()

    def _claim(self) -> None:
        replica, spec = self.context.replica, self.context.spec
        self._claimed_targets = tuple(self.context.state.keyed.targets)
        staged = self.context.definition.staged
        claim = LeaderClaim(
            replica.address.mailbox,
            "consumer",
            staging_account(spec.account) if staged else spec.account,
            spec.stream,
            spec.name,
            revision=SERVING_REVISION if self._commits is not None and not staged else 0,
            has_state=self._commits is not None,
            targets=self._claimed_targets,
        )
        replica.announce_claim(claim)

    def on_messages_gone(self, gone: BitMap64) -> None:
        self._ack_handler.forget(gone)
