"""A pull consumer's side towards its clients: takes their requests, and shares messages out.

Every pull ends with its last message or with a status, unless its inbox has no subscriber.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable
from functools import partial
from itertools import accumulate
from math import inf
from typing import Protocol

from jetray.consumer import statuses
from jetray.consumer.limits import TURN_MESSAGES, WAITING_SPARE
from jetray.consumer.outbox import Lot
from jetray.consumer.priority import POLICIES, Priority
from jetray.consumer.syncs import Syncs
from jetray.consumer.tenure import Tenure
from jetray.consumer.waiting import Pull, Syncing, Waiting
from jetray.consumer.wishes import Wish, read_wish
from jetray.protocol import headers
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Pulls


class Stock(Protocol):
    @property
    def count(self) -> int:
        """How many messages could be delivered, but for `max_ack_pending`."""

    @property
    def deliverable(self) -> int: ...


class PullOutlet:
    def __init__(self, tenure: Tenure, supply: Stock, syncs: Syncs) -> None:
        self.waiting = Waiting()
        self.priority = Priority(tenure, self.waiting, self._end)
        self._tenure = tenure
        self._supply = supply
        self._syncs = syncs
        self._gateways: dict[Address, None] = {}
        # `no_wait` pulls until it is known what the stream has, and those that must not pass them.
        self._syncing = Syncing()
        self._hasty: dict[Pull, None] = {}  # `no_wait` pulls with no expiry
        self._sated: dict[Pull, None] = {}  # those with one, once they have had a message

    @property
    def in_use(self) -> bool:
        return self.waiting.count + self._syncing.count > 0

    @property
    def demand(self) -> int:
        return self.waiting.demand

    def configured(self) -> None:
        policy = POLICIES[self._tenure.config.priority_policy]
        if type(self.priority) is not policy:
            self.priority = policy(self._tenure, self.waiting, self._end)
            for pull in self.waiting:
                self.waiting.move(pull, self.priority.tier_of(pull.wish))

    def take(self, gateway: Address, letter: Pulls) -> None:
        tenure, now_s = self._tenure, self._tenure.port.now.mono_s
        if gateway not in self._gateways:
            self._gateways[gateway] = None
            tenure.port.watch(gateway)
        deliverable, keyed = self._supply.deliverable, tenure.config.group_key
        last_body = None
        wish: Wish | bytes = b""
        tier: Hashable = None
        expiry_s = beat_s = inf
        for client, subscription, reply, body in zip(
            letter.clients, letter.subscriptions, letter.replies, letter.payloads, strict=True
        ):
            if body != last_body:
                last_body, wish = body, read_wish(body, tenure.config)
                if isinstance(wish, Wish):
                    tier = self.priority.tier_of(wish)
                    expiry_s = now_s + wish.expires / 1e9 if wish.expires else inf
                    beat_s = now_s + wish.idle_heartbeat / 1e9 if wish.idle_heartbeat > 0 else inf
                    wish = self.priority.refusal(wish) or wish
            if isinstance(wish, bytes):
                tenure.outbox.status(gateway, reply, wish)
                continue
            if keyed:
                tier = wish.jetray_member or f"{gateway.node}/{gateway.box}/{client}"
            wanted = wish.batch, wish.max_bytes
            pull = Pull(gateway, subscription, reply, wish, *wanted, expiry_s, beat_s)
            if (wish.no_wait and deliverable < self.waiting.demand + pull.left) or (
                self._syncing.count and not wish.no_wait and self._syncing.has_sibling(pull)
            ):
                self._syncing.add(pull, tier)
                self._syncs.add(partial(self._synced, pull))
            else:
                self._admit(pull, tier, deliverable)

    def depart(self, gateway: Address, inboxes: list[bytes]) -> None:
        """End the pulls to these inboxes, which have no subscriber."""
        for pull in self._syncing.of_inboxes(gateway, inboxes):
            self._syncing.remove(pull)
        self._drop(self.waiting.of_inboxes(gateway, inboxes))

    def inboxes(self, gateway: Address) -> list[bytes]:
        """Those of the unfinished pulls that came through this gateway."""
        return self.waiting.inboxes(gateway) + self._syncing.inboxes(gateway)

    def link_changed(self, gateway: Address, up: bool) -> None:
        """Word of departures may have been lost, so clients that are still there must ask again."""
        if up:
            return
        inboxes, outbox = self.inboxes(gateway), self._tenure.outbox
        # Another connection's inbox may be on any gateway, and this one may be gone for good.
        other = next((each for each in self._tenure.port.gateways() if each != gateway), gateway)
        for table in (self.waiting, self._syncing):
            for pull in table.of_inboxes(gateway, inboxes):
                via = gateway if pull.subscription else other
                outbox.status(via, pull.reply, statuses.LEADERSHIP_CHANGE)
        self.depart(gateway, inboxes)

    def wanted(self) -> int:
        if self.waiting.count and self.priority.is_open(*self._pressure()):
            return self.waiting.demand
        return 0

    def offer(self, lot: Lot) -> int:
        waiting, priority, outbox = self.waiting, self.priority, self._tenure.outbox
        total, at, deliverable = len(lot.seqs), 0, self._supply.deliverable
        backlog, unacked = self._pressure()
        share = max(deliverable // waiting.count, 1)
        while at < total:
            moved = at * lot.fresh
            choice = priority.choose(backlog - moved, unacked + moved)
            if choice is None:
                break
            tier, most = choice
            pull = next(iter(tier))
            count = pull.left
            if count > 1:
                count = min(count, most, total - at, share)
            limited = pull.left_bytes
            if limited and not (count := self.fit(pull, lot, at, count)):
                self._end(pull, statuses.TOO_LARGE)
                continue
            if limited and lot.continued and at + count == total:
                count = self._keep_last(pull, lot, count)
                if not count:
                    break
            if priority.pins:
                priority.pin(pull)
                pin = [(b"Nats-Pin-Id", priority.header)]
                blocks = lot.headers[at : at + count]
                lot.headers[at : at + count] = [headers.extend(block, pin) for block in blocks]
            letter = outbox.deliver(pull.gateway, pull.reply, lot, at, at + count)
            at += count
            waiting.served(pull, count)
            if limited or pull.left or pull.wish.no_wait:
                outbox.last_letters[pull] = letter
                self._follow_up(pull, bool(limited))
        return at

    def fit(self, pull: Pull, lot: Lot, start: int, count: int) -> int:
        """How many of the messages fit the pull's bytes, which they then use up."""
        totals = list(accumulate(lot.sizes(start, start + count), initial=0))
        count = bisect_right(totals, pull.left_bytes) - 1
        pull.left_bytes -= totals[count]
        return count

    def hand_out(self, pull: Pull, lot: Lot, too_large: bool) -> None:
        """Deliver all of a lot that was made for this pull. The next may have been `too_large`."""
        if lot.seqs:
            outbox = self._tenure.outbox
            letter = outbox.deliver(pull.gateway, pull.reply, lot, 0, len(lot.seqs))
            outbox.last_letters[pull] = letter
            self.waiting.served(pull, len(lot.seqs))
            self._follow_up(pull, limited=pull.wish.max_bytes > 0)
        if too_large and pull.turn:
            self._end(pull, statuses.TOO_LARGE)

    def dismiss(self, member: str) -> None:
        self._drop(list(self.waiting.tiers.get(member, ())))

    def rest(self, drained: bool) -> None:
        """Nothing more can be delivered for now; if `drained`, because there is nothing more."""
        if self._hasty:
            self._refuse(list(self._hasty), statuses.NO_MESSAGES)
        if drained and self._sated:
            self._refuse(list(self._sated), statuses.NO_MESSAGES)

    def tick(self) -> None:
        tenure, now_s = self._tenure, self._tenure.port.now.mono_s
        self.priority.tick()
        for _ in range(TURN_MESSAGES):
            pull = self.waiting.next_alarmed(now_s)
            if pull is None:
                break
            if now_s >= pull.expiry_s:
                self._end(pull, statuses.TIMEOUT)
                continue
            if now_s >= pull.heartbeat_s:
                if pull in self._sated:
                    self._refuse([pull], statuses.NO_MESSAGES)
                    continue
                pull.heartbeat_s = now_s + pull.wish.idle_heartbeat / 1e9
                beat = statuses.heartbeat(tenure.state.delivery, tenure.state.cursor)
                tenure.outbox.status(pull.gateway, pull.reply, beat)
            self.waiting.set_alarm(pull)
        tenure.port.wake(self.waiting.alarm_s)

    def close(self) -> list[tuple[Address, bytes]]:
        """Returns the inboxes that still expect something."""
        tenure = self._tenure
        inboxes = dict.fromkeys(tenure.unserved())
        inboxes |= {(pull.gateway, pull.reply): None for pull in (*self.waiting, *self._syncing)}
        for gateway in self._gateways:
            tenure.port.unwatch(gateway)
        return list(inboxes)

    def _pressure(self) -> tuple[int, int]:
        return self._supply.count, len(self._tenure.state.pending)

    def _admit(self, pull: Pull, tier: Hashable, deliverable: int) -> None:
        waiting, most = self.waiting, self._tenure.config.max_waiting
        if waiting.count >= most and (
            waiting.demand >= deliverable or waiting.count >= most + WAITING_SPARE
        ):
            # A client that expects heartbeats would ask again at once, and for ever.
            if pull.heartbeat_s == inf:
                self._tenure.outbox.status(pull.gateway, pull.reply, statuses.TOO_MANY_WAITING)
            return
        waiting.add(pull, tier)
        if pull.wish.no_wait and pull.expiry_s == inf:
            self._hasty[pull] = None

    def _synced(self, pull: Pull, synced: bool) -> None:
        if not pull.turn:
            return
        self._syncing.remove(pull)
        if pull.wish.no_wait and (status := self._reason_not_to_wait(pull, synced)):
            self._tenure.outbox.status(pull.gateway, pull.reply, status)
        else:
            self._admit(pull, pull.tier, self._supply.deliverable)

    def _reason_not_to_wait(self, pull: Pull, synced: bool) -> bytes | None:
        count = self._supply.count
        if not synced:
            return statuses.unfulfilled(statuses.TIMEOUT, pull.left, pull.left_bytes)
        if 0 < count < self.waiting.demand:
            return statuses.REQUESTS_PENDING
        return statuses.NO_MESSAGES if not count and pull.expiry_s == inf else None

    def _keep_last(self, pull: Pull, lot: Lot, count: int) -> int:
        """How many to deliver now, of the `count` that fit the pull and end a continued lot.

        The next message may not fit. So the last waits for it, to go out with that status.
        """
        if count == pull.left or not pull.left_bytes:
            return count
        pull.left_bytes += next(lot.sizes(len(lot.seqs) - 1, len(lot.seqs)))
        return count - 1

    def _follow_up(self, pull: Pull, limited: bool) -> None:
        if not pull.left:
            self._hasty.pop(pull, None)
            self._sated.pop(pull, None)
            if pull.left_bytes:
                status = statuses.unfulfilled(statuses.BATCH_COMPLETED, 0, pull.left_bytes)
                self._tenure.outbox.end_pull(pull, status)
        elif limited and not pull.left_bytes:
            self._drop([pull])
        else:
            if pull.heartbeat_s < inf:
                pull.heartbeat_s = self._tenure.port.now.mono_s + pull.wish.idle_heartbeat / 1e9
            if pull.wish.no_wait and pull.expiry_s < inf:
                self._sated[pull] = None

    def _end(self, pull: Pull, ending: bytes) -> None:
        self._refuse([pull], statuses.unfulfilled(ending, pull.left, pull.left_bytes))

    def _refuse(self, pulls: list[Pull], status: bytes) -> None:
        for pull in pulls:
            self._tenure.outbox.end_pull(pull, status)
        self._drop(pulls)

    def _drop(self, pulls: Iterable[Pull]) -> None:
        for pull in pulls:
            self.waiting.remove(pull)
            self._hasty.pop(pull, None)
            self._sated.pop(pull, None)
