"""A push consumer's side towards its clients: interest, flow control, heartbeats and rate."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from math import inf

from jetray.consumer import limits, statuses
from jetray.consumer.outbox import Lot
from jetray.consumer.tenure import Tenure
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Interest, Watch

_ANSWERS_WAIT_S = 4 * limits.WATCH_RETRY_S  # for gateways, before a consumer counts as unused


class PushOutlet:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure = tenure
        self._port = tenure.port
        self._subject = b""
        self._queue = b""
        self._interested: dict[Address, None] = {}  # the first is used next
        self._unanswered: dict[Address, None] = {}  # gateways that were asked to watch
        self._ask_again_s = inf
        self._answers_due_s = -inf
        self._heartbeat_s = inf
        self._window_bytes = limits.FIRST_FLOW_BYTES
        self._unconfirmed_bytes = 0
        self._asked = b""  # the reply subject of the flow control request that is out
        self._asked_bytes = 0
        self._rested_s = -inf  # when the rate limit will have saved up a whole burst again
        self._port.watch_gateways()

    @property
    def in_use(self) -> bool:
        return bool(self._interested)

    @property
    def unsure_until_s(self) -> float:
        """Until when a gateway that has yet to answer may turn out to have a subscriber."""
        return self._answers_due_s if self._unanswered else -inf

    @property
    def demand(self) -> int:
        return limits.LOT_MESSAGES if self._interested else 0

    def configured(self) -> None:
        config = self._tenure.config
        target = config.deliver_subject.encode(), config.deliver_group.encode()
        if target != (self._subject, self._queue):
            self._unwatch()
            self._subject, self._queue = target
            self._interested.clear()
            self._answers_due_s = self._port.now.mono_s + _ANSWERS_WAIT_S
            self._ask_to_watch(self._port.gateways())

    def interest(self, gateway: Address, interest: Interest) -> None:
        if interest.subject != self._subject:
            return
        self._unanswered.pop(gateway, None)
        if not (self._queue in interest.queues if self._queue else interest.plain):
            self._interested.pop(gateway, None)
            return
        if not self._interested:
            self._unconfirmed_bytes, self._asked = 0, b""
            self._beat_later()
        self._interested[gateway] = None

    def link_changed(self, gateway: Address, up: bool) -> None:
        if not up and gateway in self._interested:
            del self._interested[gateway]
            self._answers_due_s = self._port.now.mono_s + _ANSWERS_WAIT_S
        self._ask_to_watch([gateway])

    def flow(self, subject: bytes) -> None:
        if subject == self._asked:
            self._window_bytes = min(2 * self._window_bytes, limits.MOST_FLOW_BYTES)
            self._unconfirmed_bytes -= self._asked_bytes
            self._asked = b""
            self._ask_if_due()

    def wanted(self) -> int:
        if not self._interested or self._unconfirmed_bytes > self._window_bytes:
            return 0
        if rate := self._tenure.config.rate_limit_bps / 8:
            free_s = self._rested_s - limits.RATE_BURST_BYTES / rate
            if self._port.now.mono_s < free_s:
                self._port.wake(free_s)
                return 0
        return limits.LOT_MESSAGES

    def offer(self, lot: Lot) -> int:
        config, now_s, count = self._tenure.config, self._port.now.mono_s, len(lot.seqs)
        rate = config.rate_limit_bps / 8
        if rate or config.flow_control:
            room_bytes = (
                self._window_bytes - self._unconfirmed_bytes if config.flow_control else inf
            )
            if rate:
                owed_bytes = max(self._rested_s - now_s, 0) * rate
                room_bytes = min(room_bytes, limits.RATE_BURST_BYTES - owed_bytes)
            totals = list(accumulate(lot.sizes(0, count)))
            count = min(bisect_right(totals, room_bytes) + 1, count)
            if rate:
                self._rested_s = max(self._rested_s, now_s) + totals[count - 1] / rate
            if config.flow_control:
                self._unconfirmed_bytes += totals[count - 1]
        # Each gateway with a member of the queue group routes a share, to all who subscribe.
        share = -(-count // len(self._interested)) if self._queue else count
        for start in range(0, count, share):
            stop = min(start + share, count)
            self._tenure.outbox.deliver(self._next(), self._subject, lot, start, stop)
        self._beat_later()
        self._ask_if_due()
        return count

    def rest(self, drained: bool) -> None:
        """Nobody waits to be told so."""

    def tick(self) -> None:
        if self._unanswered:
            if self._port.now.mono_s >= self._ask_again_s:
                unanswered, self._unanswered = self._unanswered, {}
                self._ask_to_watch([each for each in self._port.gateways() if each in unanswered])
            self._port.wake(self._ask_again_s if self._unanswered else inf)
        if not self._interested:
            return
        if self._port.now.mono_s >= self._heartbeat_s:
            state = self._tenure.state
            self._status(statuses.heartbeat(state.delivery, state.cursor, self._asked))
            self._beat_later()
        self._port.wake(self._heartbeat_s)

    def close(self) -> list[tuple[Address, bytes]]:
        self._unwatch()
        return []

    def _ask_to_watch(self, gateways: Iterable[Address]) -> None:
        """Until each answers, since one that has yet to learn where this replica is cannot."""
        self._ask_again_s = self._port.now.mono_s + limits.WATCH_RETRY_S
        for gateway in gateways:
            self._unanswered[gateway] = None
            self._port.answer(gateway, Watch(self._tenure.spec.account, self._subject))

    def _unwatch(self) -> None:
        for gateway in self._port.gateways() if self._subject else ():
            self._port.answer(gateway, Watch(self._tenure.spec.account, self._subject, False))

    def _next(self) -> Address:
        gateway = next(iter(self._interested))
        if self._queue:
            self._interested[gateway] = self._interested.pop(gateway)
        return gateway

    def _status(self, header: bytes, reply: bytes = b"") -> None:
        self._tenure.outbox.status(self._next(), self._subject, header, reply)

    def _beat_later(self) -> None:
        interval_ns = self._tenure.config.idle_heartbeat
        self._heartbeat_s = self._port.now.mono_s + interval_ns / 1e9 if interval_ns else inf
        self._port.wake(self._heartbeat_s)

    def _ask_if_due(self) -> None:
        if (
            self._interested
            and not self._asked
            and 2 * self._unconfirmed_bytes > self._window_bytes
        ):
            spec, token = self._tenure.spec, self._port.random.getrandbits(32)
            self._asked = f"$JS.FC.{spec.stream}.{spec.name}.{token:08x}".encode()
            self._asked_bytes = self._unconfirmed_bytes
            self._status(statuses.FLOW_CONTROL, self._asked)
