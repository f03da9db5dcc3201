"""Push delivery: interest, flow control, idle heartbeats and the rate limit.

Messages go only through gateways that have reported a subscriber of the deliver subject.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from math import inf

from jetray.consumer import limits, statuses
from jetray.consumer.context import LeaderContext
from jetray.consumer.outbox import DeliveryBatch
from jetray.wire import gateway as wire
from jetray.wire.envelope import Address

_ANSWERS_WAIT_S = 4 * limits.WATCH_RETRY_S  # for gateways, before a consumer counts as unused
_ROUNDING = 1e-3  # keeps a time that is a whole number of steps from falling to the step before


class PushSink:
    """The `DeliverySink` of a push consumer."""

    def __init__(self, context: LeaderContext) -> None:
        self._context = context
        self._replica = context.replica
        self._subject = b""
        self._queue = b""
        self._interested: dict[Address, None] = {}  # the first is used next
        self._unanswered: dict[Address, None] = {}  # gateways that were asked to watch
        self._watch_retry_s = inf
        self._answers_due_s = -inf
        self._heartbeat_s = inf
        self._aligns_heartbeats = context.in_stream_actor
        self._window_bytes = limits.INITIAL_FLOW_BYTES
        self._unconfirmed_bytes = 0
        self._flow_subject = b""  # the reply subject of the flow control request that is out
        self._flow_bytes = 0
        self._burst_restored_s = -inf  # when the rate limit will have saved up a whole burst again

    @property
    def in_use(self) -> bool:
        return bool(self._interested)

    @property
    def unsure_until_s(self) -> float:
        """The time until which a gateway that has yet to answer may still report a subscriber."""
        return self._answers_due_s if self._unanswered else -inf

    @property
    def demand(self) -> int:
        return limits.BATCH_MESSAGES if self._interested else 0

    def on_configured(self) -> None:
        """Ask the gateways to watch the deliver subject, if it or the queue group has changed."""
        config = self._context.config
        target = config.deliver_subject.encode(), config.deliver_group.encode()
        if target != (self._subject, self._queue):
            self._replica.watch_gateway_links()
            self._unwatch()
            self._subject, self._queue = target
            self._interested.clear()
            self._answers_due_s = self._replica.now.mono_s + _ANSWERS_WAIT_S
            self._send_watch(self._replica.gateways())

    def on_gateway_message(self, gateway: Address, message: wire.ToMachine) -> None:
        if isinstance(message, wire.PushInterestUpdate) and message.subject == self._subject:
            self._on_interest(gateway, message)
        elif isinstance(message, wire.Pulls):
            for reply in message.replies:
                self._context.outbox.add_status(gateway, reply, statuses.PUSH_BASED)
        elif isinstance(message, wire.ListInboxes):
            self._replica.send_to_gateway(gateway, wire.InboxesInUse(message.number, []))

    def _on_interest(self, gateway: Address, interest: wire.PushInterestUpdate) -> None:
        self._unanswered.pop(gateway, None)
        if not (self._queue in interest.queues if self._queue else interest.has_plain_subscriber):
            self._interested.pop(gateway, None)
            return
        if not self._interested:
            self._unconfirmed_bytes, self._flow_subject = 0, b""
            self._restart_heartbeat()
        self._interested[gateway] = None

    def on_link_changed(self, gateway: Address, up: bool) -> None:
        if not up and gateway in self._interested:
            del self._interested[gateway]
            self._answers_due_s = self._replica.now.mono_s + _ANSWERS_WAIT_S
        self._send_watch([gateway])

    def on_flow_reply(self, subject: bytes) -> None:
        """Open the flow control window, if `subject` answers the outstanding request."""
        if subject == self._flow_subject:
            self._window_bytes = min(2 * self._window_bytes, limits.MAX_FLOW_BYTES)
            self._unconfirmed_bytes -= self._flow_bytes
            self._flow_subject = b""
            self._request_flow_if_due()

    def capacity(self) -> int:
        if not self._interested or self._unconfirmed_bytes > self._window_bytes:
            return 0
        if rate := self._context.config.rate_limit_bps / 8:
            free_s = self._burst_restored_s - limits.RATE_BURST_BYTES / rate
            if self._replica.now.mono_s < free_s:
                self._replica.schedule_tick(free_s)
                return 0
        return limits.BATCH_MESSAGES

    def offer(self, batch: DeliveryBatch) -> int:
        """Deliver what flow control and the rate limit allow, and return how many that is."""
        count = self._reserve(batch)
        # Each gateway with a member of the queue group routes a share, to all who subscribe.
        share = -(-count // len(self._interested)) if self._queue else count
        for start in range(0, count, share):
            part = range(start, min(start + share, count))
            self._context.outbox.add_deliveries(self._next_gateway(), self._subject, batch, part)
        self._restart_heartbeat()
        self._request_flow_if_due()
        return count

    def _reserve(self, batch: DeliveryBatch) -> int:
        """Return how many messages the window and the rate allow, and charge both for them."""
        config, now_s, count = self._context.config, self._replica.now.mono_s, len(batch.seqs)
        rate = config.rate_limit_bps / 8
        if not rate and not config.flow_control:
            return count
        room_bytes = self._window_bytes - self._unconfirmed_bytes if config.flow_control else inf
        if rate:
            owed_bytes = max(self._burst_restored_s - now_s, 0) * rate
            room_bytes = min(room_bytes, limits.RATE_BURST_BYTES - owed_bytes)
        totals = list(accumulate(batch.sizes(0, count)))
        count = min(bisect_right(totals, room_bytes) + 1, count)
        if rate:
            self._burst_restored_s = max(self._burst_restored_s, now_s) + totals[count - 1] / rate
        if config.flow_control:
            self._unconfirmed_bytes += totals[count - 1]
        return count

    def reserve_direct(self, size_bytes: int) -> Address | None:
        """Account for deliveries that bypass the outbox, and return the gateway for them.

        Returns None, with no change, if nobody listens or a flow control request would be due.
        """
        if not self._interested:
            return None
        if self._context.config.flow_control:
            if 2 * (self._unconfirmed_bytes + size_bytes) > self._window_bytes:
                return None
            self._unconfirmed_bytes += size_bytes
        self._heartbeat_s = self._next_heartbeat_s()  # no sooner than the tick that is set
        return self._next_gateway()

    def on_idle(self, drained: bool) -> None:
        """Do nothing: a push subscriber gets no status when messages run out."""

    def tick(self) -> None:
        """Repeat unanswered watch requests, and send the idle heartbeat."""
        if self._unanswered:
            if self._replica.now.mono_s >= self._watch_retry_s:
                unanswered, self._unanswered = self._unanswered, {}
                self._send_watch([each for each in self._replica.gateways() if each in unanswered])
            self._replica.schedule_tick(self._watch_retry_s if self._unanswered else inf)
        if not self._interested:
            return
        if self._replica.now.mono_s >= self._heartbeat_s:
            state = self._context.state
            heartbeat = statuses.heartbeat(state.consumer_seq, state.cursor, self._flow_subject)
            self._add_status(heartbeat)
            self._restart_heartbeat()
        self._replica.schedule_tick(self._heartbeat_s)

    def close(self) -> list[tuple[Address, bytes]]:
        self._unwatch()
        return []

    def _send_watch(self, gateways: Iterable[Address]) -> None:
        """Ask these gateways to report interest. `tick` repeats that until each has answered.

        A gateway cannot answer before it has learned where this replica is.
        """
        self._watch_retry_s = self._replica.now.mono_s + limits.WATCH_RETRY_S
        watch = wire.WatchPushInterest(self._context.spec.account, self._subject)
        for gateway in gateways:
            self._unanswered[gateway] = None
            self._replica.send_to_gateway(gateway, watch)

    def _unwatch(self) -> None:
        unwatch = wire.WatchPushInterest(self._context.spec.account, self._subject, False)
        for gateway in self._replica.gateways() if self._subject else ():
            self._replica.send_to_gateway(gateway, unwatch)

    def _next_gateway(self) -> Address:
        gateway = next(iter(self._interested))
        if self._queue:
            self._interested[gateway] = self._interested.pop(gateway)
        return gateway

    def _add_status(self, header: bytes, reply: bytes = b"") -> None:
        self._context.outbox.add_status(self._next_gateway(), self._subject, header, reply)

    def _restart_heartbeat(self) -> None:
        self._heartbeat_s = self._next_heartbeat_s()
        self._replica.schedule_tick(self._heartbeat_s)

    def _next_heartbeat_s(self) -> float:
        """Return when the next heartbeat is due. Many watchers then wake their actor only once."""
        interval_s = self._context.config.idle_heartbeat / 1e9
        if not interval_s:
            return inf
        due_s = self._replica.now.mono_s + interval_s
        if not self._aligns_heartbeats:
            return due_s
        step_s = interval_s * limits.HEARTBEAT_SLACK
        return (due_s / step_s + _ROUNDING) // 1 * step_s

    def _request_flow_if_due(self) -> None:
        half_full = 2 * self._unconfirmed_bytes > self._window_bytes
        if half_full and self._interested and not self._flow_subject:
            spec, token = self._context.spec, self._replica.random.getrandbits(32)
            self._flow_subject = f"$JS.FC.{spec.stream}.{spec.name}.{token:08x}".encode()
            self._flow_bytes = self._unconfirmed_bytes
            self._add_status(statuses.FLOW_CONTROL, self._flow_subject)
