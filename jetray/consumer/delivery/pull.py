"""Pull delivery: admits pull requests, shares messages among them, and ends them.

Every pull ends with its last message or with a status, unless its inbox has no subscriber.
"""

from collections.abc import Hashable, Iterable
from functools import partial
from math import inf
from typing import Protocol

from jetray.consumer import statuses
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.priority import POLICIES, PriorityPolicy
from jetray.consumer.delivery.pull_request import PullRequest, parse_pull_request
from jetray.consumer.delivery.waiting import PullsAtBarrier, WaitingPull, WaitingPulls
from jetray.consumer.feed.read_barrier import ReadBarrier
from jetray.consumer.limits import EXTRA_WAITING_PULLS, TURN_MESSAGES
from jetray.consumer.outbox import DeliveryBatch
from jetray.wire import gateway as wire
from jetray.wire.envelope import Address


class Availability(Protocol):
    """What a dispatcher tells the sink about the messages that it has."""

    @property
    def count(self) -> int:
        """How many messages could be delivered, if there were no `max_ack_pending`."""

    @property
    def deliverable(self) -> int: ...


class PullSink:
    """The `DeliverySink` of a pull consumer or a message group."""

    def __init__(
        self, context: LeaderContext, available: Availability, barrier: ReadBarrier
    ) -> None:
        self.waiting = WaitingPulls()
        self.priority = PriorityPolicy(context, self.waiting, self._end_unfulfilled)
        self._context = context
        self._available = available
        self._barrier = barrier
        self._gateways: dict[Address, None] = {}  # those whose links are watched
        # `no_wait` pulls until it is known what the stream has, and those that must not pass them.
        self._at_barrier = PullsAtBarrier()
        self._no_wait: dict[WaitingPull, None] = {}  # `no_wait` pulls with no expiry
        self._no_wait_served: dict[WaitingPull, None] = {}  # those with one, after a first message

    @property
    def in_use(self) -> bool:
        return self.waiting.count + self._at_barrier.count > 0

    @property
    def demand(self) -> int:
        return self.waiting.demand

    def on_configured(self) -> None:
        """Follow a change of the priority policy."""
        policy = POLICIES[self._context.config.priority_policy]
        if type(self.priority) is not policy:
            self.priority = policy(self._context, self.waiting, self._end_unfulfilled)
            for pull in self.waiting:
                self.waiting.move_to_back(pull, self.priority.tier_of(pull.request))

    def on_gateway_message(self, gateway: Address, message: wire.ToMachine) -> None:
        if isinstance(message, wire.Pulls):
            self._on_pulls(gateway, message)
        elif isinstance(message, wire.CancelPulls | wire.Undelivered):
            self._cancel_pulls(gateway, message.inboxes)
        elif isinstance(message, wire.ListInboxes):
            in_use = wire.InboxesInUse(message.number, self._inboxes(gateway))
            self._context.replica.send_to_gateway(gateway, in_use)

    def _on_pulls(self, gateway: Address, pulls: wire.Pulls) -> None:
        """Refuse or admit each pull request.

        A `no_wait` pull that finds too few messages first waits at the read barrier, since the
        stream may have more.
        """
        context, now_s = self._context, self._context.replica.now.mono_s
        if gateway not in self._gateways:
            self._gateways[gateway] = None
            context.replica.watch_link(gateway)
        deliverable, is_group = self._available.deliverable, context.config.group_key
        last_body = None
        request: PullRequest | bytes = b""
        tier: Hashable = None
        expiry_s = beat_s = inf
        for at, body in enumerate(pulls.payloads):
            subscription, reply = pulls.subscriptions[at], pulls.replies[at]
            if body != last_body:  # pulls mostly repeat one body, which is then parsed only once
                last_body, request = body, parse_pull_request(body, context.config)
                if isinstance(request, PullRequest):
                    tier = self.priority.tier_of(request)
                    expiry_s = now_s + request.expires / 1e9 if request.expires else inf
                    beat_ns = request.idle_heartbeat
                    beat_s = now_s + beat_ns / 1e9 if beat_ns > 0 else inf
                    request = self.priority.refusal(request) or request
            if isinstance(request, bytes):
                context.outbox.add_status(gateway, reply, request)
                continue
            if is_group:
                client = pulls.clients[at]
                tier = request.jetray_member or f"{gateway.node}/{gateway.mailbox}/{client}"
            left, left_bytes = request.batch, request.max_bytes
            pull = WaitingPull(
                gateway, subscription, reply, request, left, left_bytes, expiry_s, beat_s
            )
            if request.no_wait:
                to_barrier = deliverable < self.waiting.demand + pull.left
            else:
                to_barrier = self._at_barrier.count > 0 and self._at_barrier.has_sibling(pull)
            if to_barrier:
                self._at_barrier.add(pull, tier)
                self._barrier.wait(partial(self._on_barrier_passed, pull))
            else:
                self._admit(pull, tier, deliverable)

    def _cancel_pulls(self, gateway: Address, inboxes: list[bytes]) -> None:
        """Drop the pulls to these inboxes, which have no subscriber."""
        for pull in self._at_barrier.of_inboxes(gateway, inboxes):
            self._at_barrier.remove(pull)
        self._drop(self.waiting.of_inboxes(gateway, inboxes))

    def _inboxes(self, gateway: Address) -> list[bytes]:
        """Return the inboxes of the unfinished pulls that came through this gateway."""
        return self.waiting.inboxes(gateway) + self._at_barrier.inboxes(gateway)

    def on_link_changed(self, gateway: Address, up: bool) -> None:
        """End a gateway's pulls when its link breaks, so that their clients pull again.

        The gateway's cancellations may have been lost.
        """
        if up:
            return
        inboxes, outbox = self._inboxes(gateway), self._context.outbox
        gateways = self._context.replica.gateways()
        # Another connection's inbox may be on any gateway, and this one may be gone for good.
        other = next((each for each in gateways if each != gateway), gateway)
        for table in (self.waiting, self._at_barrier):
            for pull in table.of_inboxes(gateway, inboxes):
                via = gateway if pull.subscription else other
                outbox.add_status(via, pull.reply, statuses.LEADERSHIP_CHANGE)
        self._cancel_pulls(gateway, inboxes)

    def capacity(self) -> int:
        if self.waiting.count and self.priority.can_serve(*self._backlog_and_unacked()):
            return self.waiting.demand
        return 0

    def offer(self, batch: DeliveryBatch) -> int:
        """Share the batch among the waiting pulls, and return how many messages they took."""
        waiting, priority, outbox = self.waiting, self.priority, self._context.outbox
        total, at, deliverable = len(batch.seqs), 0, self._available.deliverable
        backlog, unacked = self._backlog_and_unacked()
        share = max(deliverable // waiting.count, 1)
        while at < total:
            moved = at * batch.fresh
            choice = priority.choose(backlog - moved, unacked + moved)
            if choice is None:
                break
            tier, most = choice
            pull = next(iter(tier))
            count = pull.left
            if count > 1:
                count = min(count, most, total - at, share)
            limited = pull.left_bytes
            if limited and not (count := pull.reserve_bytes(batch, at, count)):
                self._end_unfulfilled(pull, statuses.TOO_LARGE)
                continue
            if limited and batch.continued and at + count == total:
                count = pull.hold_back_last(batch, count)
                if not count:
                    break
            if priority.pins:
                batch.add_header(b"Nats-Pin-Id", priority.pin(pull), at, at + count)
            part, at = range(at, at + count), at + count
            waiting.on_served(pull, count)
            if limited or pull.left or pull.request.no_wait:
                outbox.add_deliveries(pull.gateway, pull.reply, batch, part, pull)
                self._after_delivery(pull, bool(limited))
            else:  # it is complete, and no status can follow
                outbox.add_deliveries(pull.gateway, pull.reply, batch, part)
        return at

    def deliver(self, pull: WaitingPull, batch: DeliveryBatch, too_large: bool) -> None:
        """Deliver a whole batch that was made for this pull.

        If the next message was `too_large` for the pull, end it with that status.
        """
        if count := len(batch.seqs):
            self._context.outbox.add_deliveries(pull.gateway, pull.reply, batch, range(count), pull)
            self.waiting.on_served(pull, count)
            self._after_delivery(pull, limited=pull.request.max_bytes > 0)
        if too_large and pull.turn:
            self._end_unfulfilled(pull, statuses.TOO_LARGE)

    def cancel_member_pulls(self, member: str) -> None:
        self._drop(list(self.waiting.tiers.get(member, ())))

    def on_idle(self, drained: bool) -> None:
        """End the `no_wait` pulls, since nothing more can be delivered for now.

        Those with an expiry end only once they have had a message and the backlog is `drained`.
        """
        if self._no_wait:
            self._end_with_status(list(self._no_wait), statuses.NO_MESSAGES)
        if drained and self._no_wait_served:
            self._end_with_status(list(self._no_wait_served), statuses.NO_MESSAGES)

    def tick(self) -> None:
        """End the pulls that have expired, and send idle heartbeats."""
        context, now_s = self._context, self._context.replica.now.mono_s
        self.priority.tick()
        for _ in range(TURN_MESSAGES):
            pull = self.waiting.pop_due(now_s)
            if pull is None:
                break
            if now_s >= pull.expiry_s:
                self._end_unfulfilled(pull, statuses.TIMEOUT)
            elif now_s < pull.heartbeat_s:  # a delivery has put its heartbeat off
                self.waiting.set_timer(pull)
            elif pull in self._no_wait_served:
                self._end_with_status([pull], statuses.NO_MESSAGES)
            else:
                heartbeat = statuses.heartbeat(context.state.consumer_seq, context.state.cursor)
                context.outbox.add_status(pull.gateway, pull.reply, heartbeat)
                pull.restart_heartbeat(now_s)
                self.waiting.set_timer(pull)
        context.replica.schedule_tick(self.waiting.next_timer_s)

    def close(self) -> list[tuple[Address, bytes]]:
        """Stop watching the gateways, and return the inboxes that still expect something."""
        context = self._context
        inboxes = dict.fromkeys(context.unsent_inboxes())
        inboxes |= {(pull.gateway, pull.reply): None for pull in (*self.waiting, *self._at_barrier)}
        for gateway in self._gateways:
            context.replica.unwatch_link(gateway)
        return list(inboxes)

    def _backlog_and_unacked(self) -> tuple[int, int]:
        return self._available.count, len(self._context.state.pending)

    def _admit(self, pull: WaitingPull, tier: Hashable, deliverable: int) -> None:
        """Add the pull to the waiting ones, unless `max_waiting` refuses it."""
        waiting, most = self.waiting, self._context.config.max_waiting
        # A pull that has a message coming does not count as waiting, within a bound.
        if waiting.count >= (most if waiting.demand >= deliverable else most + EXTRA_WAITING_PULLS):
            # A client that expects heartbeats would ask again at once, and for ever.
            if pull.heartbeat_s == inf:
                self._context.outbox.add_status(pull.gateway, pull.reply, statuses.TOO_MANY_WAITING)
            return
        waiting.add(pull, tier)
        if pull.request.no_wait and pull.expiry_s == inf:
            self._no_wait[pull] = None

    def _on_barrier_passed(self, pull: WaitingPull, passed: bool) -> None:
        if not pull.turn:
            return  # it was cancelled meanwhile
        self._at_barrier.remove(pull)
        if pull.request.no_wait and (status := self._reason_not_to_wait(pull, passed)):
            self._context.outbox.add_status(pull.gateway, pull.reply, status)
        else:
            self._admit(pull, pull.tier, self._available.deliverable)

    def _reason_not_to_wait(self, pull: WaitingPull, passed: bool) -> bytes | None:
        """Return the status that ends a `no_wait` pull, now that the backlog is known."""
        count = self._available.count
        if not passed:
            return statuses.unfulfilled(statuses.TIMEOUT, pull.left, pull.left_bytes)
        if 0 < count < self.waiting.demand:
            return statuses.REQUESTS_PENDING
        return statuses.NO_MESSAGES if not count and pull.expiry_s == inf else None

    def _after_delivery(self, pull: WaitingPull, limited: bool) -> None:
        """End a pull that is complete, or else restart its heartbeat."""
        if not pull.left:
            self._no_wait.pop(pull, None)
            self._no_wait_served.pop(pull, None)
            if pull.left_bytes:
                status = statuses.unfulfilled(statuses.BATCH_COMPLETED, 0, pull.left_bytes)
                self._context.outbox.end_pull(pull, pull.gateway, pull.reply, status)
        elif limited and not pull.left_bytes:
            self._drop([pull])
        else:
            if pull.heartbeat_s < inf:
                pull.restart_heartbeat(self._context.now_s)
            if pull.request.no_wait and pull.expiry_s < inf:
                self._no_wait_served[pull] = None

    def _end_unfulfilled(self, pull: WaitingPull, ending: bytes) -> None:
        self._end_with_status([pull], statuses.unfulfilled(ending, pull.left, pull.left_bytes))

    def _end_with_status(self, pulls: list[WaitingPull], status: bytes) -> None:
        for pull in pulls:
            self._context.outbox.end_pull(pull, pull.gateway, pull.reply, status)
        self._drop(pulls)

    def _drop(self, pulls: Iterable[WaitingPull]) -> None:
        for pull in pulls:
            self.waiting.remove(pull)
            self._no_wait.pop(pull, None)
            self._no_wait_served.pop(pull, None)
