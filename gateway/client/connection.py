"""One client's socket. Its operations take effect in the order they were sent.

While anything holds a connection back, its socket is not read, so it keeps at most one read. Its
`Handshake` decides whether it is let in, and as whom.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import compress
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from jetray.gateway.auth.api_permissions import SUBSCRIBE
from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.authorizer import Authorizer, reply_violation_text, violation_text
from jetray.gateway.client.handshake import TLS_REQUIRED, Handshake
from jetray.gateway.client.inbox_coalescing import coalesce
from jetray.gateway.client.stalls import PublisherStalls, SubscriberStalls
from jetray.gateway.client.subscriptions import Subscription, Subscriptions
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.limits import LINGER_S, TURN_CHECKS, TURN_INBOXES, TURN_S
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.router import PUBLISHED, RoutingPass
from jetray.gateway.routing.spans import in_message_order, select
from jetray.gateway.routing.sublist import CLIENT, RoutedBatch
from jetray.protocol import framing, headers
from jetray.protocol.framing import (
    Connect,
    MessageBatch,
    Operation,
    ProtocolError,
    Publish,
    Signal,
    Span,
    Subscribe,
    Unsubscribe,
)
from jetray.protocol.handshake import ConnectOptions, decode_options
from jetray.protocol.mappings import Mappings
from jetray.protocol.subjects import is_valid_filter, is_valid_literal

if TYPE_CHECKING:
    from jetray.gateway.client.registry import ClientRegistry

_log = logging.getLogger(__name__)

_RESERVED_REPLY = b"$JS."  # or a client could have a stream's answer call the API, or ack


class Connection(asyncio.Protocol):
    kind = CLIENT
    window: FlowWindow | None = None
    writer: ClientWriter  # once the connection is made
    subscriptions: Subscriptions  # once it has an identity

    def __init__(self, clients: "ClientRegistry", id_: int) -> None:
        self.id = id_
        self.ip = ""
        self.in_msgs = self.in_bytes = self.out_msgs = self.out_bytes = 0
        self.open = False
        self.entrance = Handshake(self, clients)
        self.identity: Identity | None = None
        self.options = ConnectOptions()
        self.wants_info = False
        self.api_calls = 0  # to the API, under way
        self.stalls = PublisherStalls(self.pause_reading, self.resume_reading)
        self._clients = clients
        self._limits = limits = clients.limits
        self._parser = framing.Parser(limits.max_control_line, limits.max_payload)
        self._guard: Authorizer | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._connected = False  # it has sent CONNECT
        self._holds = 0
        self._busy_s = 0.0  # since it last gave way to others
        self._read_ahead: list[Operation] = []  # the next one last
        self._unchecked: list[MessageBatch] = []  # the rest of a long batch, the next part last
        self._routed: RoutedBatch | None = None  # being routed
        self._routed_count = 0
        self._unshared = False  # its subscriptions have changed since its last PONG
        self._heard = False
        self._pings_out = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.writer = ClientWriter(cast(asyncio.Transport, transport), self._limits, self._cut_off)
        self._imposed_stalls = SubscriberStalls(self.id, self.writer, self._limits.max_stall_s)
        self.ip = (transport.get_extra_info("peername") or ("",))[0]
        self._loop = asyncio.get_running_loop()
        self.open = True
        self.entrance.begin()

    def data_received(self, data: bytes) -> None:
        if not self.open:
            return
        if self._clients.tls is not None and not self.entrance.is_secure():
            return self.close(TLS_REQUIRED)
        self._heard = True
        self._parser.feed(data)
        self._work()

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave()
        if self._timer is not None:
            self._timer.cancel()
        self._clients.gone(self)

    def pause_writing(self) -> None:
        self.writer.start_deadline()
        self._clients.backlogged.add(self.writer)

    def resume_writing(self) -> None:
        self._clients.backlogged.discard(self.writer)
        self.writer.stall_bytes = self._limits.max_pending // 2

    def close(self, error: str = "") -> None:
        """Say why, and give what was written a moment to be read."""
        if not self.open:
            return
        if error:
            _log.info("Closing client %d at %s: %s", self.id, self.ip, error)
            self._complain(error)
        self._leave()
        self.set_timer(LINGER_S, self.abort)
        self.writer.shut_down()

    def abort(self) -> None:
        self._leave()
        self.writer.transport.abort()

    def pause_reading(self) -> None:
        self._holds += 1
        if self.open:
            self.writer.transport.pause_reading()

    def resume_reading(self) -> None:
        """Takes effect in the next loop turn, so it is safe to call from anywhere."""
        self._loop.call_soon(self._released)

    def send_info(self, connect_info: bool = False) -> None:
        self.writer.write(self._clients.info_for(self, connect_info))

    def after(self, future: asyncio.Future[Any], action: Callable[[], None]) -> None:
        """Read no further until the future is done, and then act first."""
        self.pause_reading()
        future.add_done_callback(lambda _: self.resume_reading())
        future.add_done_callback(lambda _: action())

    def set_timer(self, delay_s: float, action: Callable[[], None]) -> None:
        """There is one: for the login, then for each ping, and then for the end of `close`."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay_s, action)

    def welcome(self, identity: Identity) -> None:
        """It has logged in for the first time."""
        clients = self._clients
        self.subscriptions = Subscriptions(
            self, identity.account, clients.accounts, clients.leaders
        )
        self._assume(identity)
        self._parser.logged_in = True
        self.set_timer(self._limits.ping_interval_s, self._ping)

    def configure(self, options: ConnectOptions) -> None:
        """Its `CONNECT` is accepted. Any but the first ends its subscriptions."""
        if self._connected:
            self.subscriptions.remove_all()
        self._connected, self._parser.with_headers = True, options.headers
        self.options = options
        self._acknowledge()

    def renew(self, identity: Identity) -> None:
        """The same user, as a new configuration has it."""
        assert self.identity is not None
        changed = identity.user.permissions != self.identity.user.permissions
        self._assume(identity)
        for subscription in list(self.subscriptions.by_sid.values()) if changed else ():
            if self._may_subscribe(subscription.subject, subscription.queue):
                self._bar(subscription)
            else:
                self.subscriptions.remove(subscription)

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        batch, totals = routed.batch, self._clients.totals
        if routed.origin is not None:
            routed.origin.subscriptions.advertise()
        if len(spans) > 1:
            spans = in_message_order(spans)
        if self._guard is not None:
            spans = self._guard.filter_deliveries(routed, spans)
        blocks = batch.headers if self.options.headers else _no_headers(len(batch.headers))
        count = size_bytes = 0
        for start, stop, _ in spans:
            count += stop - start
            if stop - start == 1:
                size_bytes += len(blocks[start]) + len(batch.payloads[start])
            else:
                size_bytes += _size_of(blocks[start:stop], batch.payloads[start:stop])
        self.out_msgs += count
        self.out_bytes += size_bytes
        totals.out_msgs += count
        totals.out_bytes += size_bytes
        data = framing.format_messages(batch.subjects, batch.replies, blocks, batch.payloads, spans)
        if self.writer.write(data):
            publisher = routed.origin.stalls if routed.origin else routed.remote_origin
            if publisher is not None:
                self._imposed_stalls.on_write(len(data), publisher)

    def send_no_responders(self, subject: bytes, reply: bytes) -> None:
        if not reply or not self.options.no_responders:
            return
        subscription = self.subscriptions.find(reply)
        if subscription is not None and not subscription.queue:
            status = headers.status(503, fields=[(b"Nats-Subject", subject)])
            spans = [(0, 1, subscription.sid)]
            self.writer.write(framing.format_messages([reply], [b""], [status], [b""], spans))

    def _work(self) -> None:
        started_s = perf_counter() - self._busy_s
        try:
            while self.open and not self._holds:
                if self._routed is None and self._unchecked:
                    self._check(self._unchecked.pop())
                elif self._routed is None and self._read_ahead:
                    self._catch_up()
                elif self._routed is None:
                    operation = self._parser.next()
                    if operation is None:
                        break
                    self._take_up(operation)
                if self._routed is not None:
                    self._route(self._routed)
                self._busy_s = perf_counter() - started_s
                if self._busy_s > TURN_S:
                    self._busy_s = 0.0
                    self.pause_reading()
                    self.resume_reading()
        except ProtocolError as error:
            self.close(str(error))
        finally:
            if self._clients.leaders.unsent:
                self._clients.leaders.flush()

    def _take_up(self, operation: Operation) -> None:
        if isinstance(operation, MessageBatch) and self._read_on(operation):
            return
        self._operate(operation)
        if isinstance(operation, Subscribe | Unsubscribe):
            self._read_on(MessageBatch([], [], [], []))

    def _read_on(self, batch: MessageBatch) -> bool:
        """Whether the batch has been put among the operations that are read ahead."""
        assert self.identity is not None
        if self.options.verbose or self.identity.mappings is not None:
            return False
        if changes := self._parser.read_inbox_changes(batch, TURN_INBOXES):
            most = self._limits.max_subscriptions
            self._read_ahead = coalesce(batch, changes, self.subscriptions.by_sid, most)[::-1]
        return bool(changes)

    def _catch_up(self) -> None:
        ahead = self._read_ahead
        while ahead and self.open:
            operation = ahead.pop()
            if isinstance(operation, Subscribe):
                self._subscribe(operation)
            elif isinstance(operation, Unsubscribe):
                self._unsubscribe(operation)
            else:
                return self._operate(operation)

    def _released(self) -> None:
        self._holds -= 1
        self._work()
        if self.open and not self._holds and not self.writer.transport.is_closing():
            self.writer.transport.resume_reading()

    def _operate(self, operation: Operation) -> None:
        if isinstance(operation, MessageBatch):
            count, totals = len(operation.subjects), self._clients.totals
            size_bytes = _size_of(operation.headers, operation.payloads)
            self.in_msgs += count
            self.in_bytes += size_bytes
            totals.in_msgs += count
            totals.in_bytes += size_bytes
            self._check(operation)
        elif isinstance(operation, Publish):
            self._publish(operation)
        elif isinstance(operation, Subscribe):
            self._subscribe(operation)
        elif isinstance(operation, Unsubscribe):
            self._unsubscribe(operation)
        elif isinstance(operation, Connect):
            self.entrance.connect(decode_options(operation.options))
        else:
            self._signal(operation)

    def _publish(self, publish: Publish) -> None:
        if self.options.pedantic and not is_valid_literal(publish.subject):
            self._complain("Invalid Publish Subject")
        if publish.reply.startswith(_RESERVED_REPLY) and publish.reply != _RESERVED_REPLY:
            return self._complain(reply_violation_text(publish.reply))
        self._operate(
            MessageBatch([publish.subject], [publish.reply], [publish.header], [publish.payload])
        )

    def _check(self, batch: MessageBatch) -> None:
        """Apply permissions and then mappings, and make what is left the parcel to route."""
        identity, count = self.identity, len(batch.subjects)
        assert identity is not None
        if count > TURN_CHECKS and (self._guard or identity.mappings):
            starts = reversed(range(0, count, TURN_CHECKS))
            self._unchecked += [select(batch, [slice(at, at + TURN_CHECKS)]) for at in starts]
            return
        if (domain := self._clients.authenticator.domain) is not None:
            # Before the permissions, or the other name would be a way round them.
            subjects = domain.resolve_all(batch.subjects)
            batch = MessageBatch(subjects, batch.replies, batch.headers, batch.payloads)
        if self._guard is not None:
            batch = self._guard.filter_publishes(batch)
        if identity.mappings is not None:
            batch = _mapped(batch, identity.mappings)
        if batch.subjects:
            self._routed = RoutedBatch(identity.account, batch, batch.subjects, self)

    def _route(self, routed: RoutedBatch) -> None:
        options, at, count = self.options, self._routed_count, len(routed.keys)
        routing = RoutingPass(routed, PUBLISHED, None if options.echo else self)
        end = at + 1 if options.verbose else count
        reached = routing.match(self.subscriptions.sublist, at, end, None, self._clients.full)
        if options.verbose and reached > at:
            self.writer.write(framing.OK)
        self._routed, self._routed_count = (routed, reached) if reached < count else (None, 0)
        routing.deliver()
        batch = routed.batch
        for missed in routing.unmatched:
            if any(batch.replies[missed.start : missed.stop]):
                for each in missed:
                    self.send_no_responders(batch.subjects[each], batch.replies[each])
        if routing.blocked_by is not None:
            self.pause_reading()
            routing.blocked_by.wait(self.resume_reading)

    def _subscribe(self, request: Subscribe) -> None:
        if not self._may_subscribe(request.subject, request.queue):
            return
        if request.sid not in self.subscriptions.by_sid:
            if len(self.subscriptions.by_sid) >= self._limits.max_subscriptions:
                return self._complain("maximum subscriptions exceeded")
            if not is_valid_filter(request.subject):
                return self._complain("Invalid Subject")
            if request.subject.count(b".") >= self._limits.max_subscription_tokens:
                return self._complain(
                    f"{violation_text(SUBSCRIBE, request.subject)}, too many tokens"
                )
            subscription = self.subscriptions.add(request)
            if self._guard is not None:
                self._bar(subscription)
            self._unshared = True
        self._acknowledge()

    def _may_subscribe(self, subject: bytes, queue: bytes) -> bool:
        if self._guard is None or self._guard.permissions.may_subscribe(subject, queue):
            return True
        self._complain(violation_text(SUBSCRIBE, subject, queue))
        return False

    def _bar(self, subscription: Subscription) -> None:
        guard = self._guard
        hidden = (
            guard.permissions.denied_within(subscription.subject, subscription.queue)
            if guard
            else []
        )
        self.subscriptions.set_denied(subscription, hidden)

    def _unsubscribe(self, request: Unsubscribe) -> None:
        subscription = self.subscriptions.by_sid.get(request.sid)
        if subscription is not None and request.max_messages > subscription.delivered:
            subscription.max_messages = request.max_messages
        elif subscription is not None:
            self.subscriptions.remove(subscription)
            self._unshared = True
        self._acknowledge()

    def _signal(self, signal: Signal) -> None:
        if signal.verb == b"PING":
            self.subscriptions.advertise()
            shared = (
                self._clients.peers.barrier(self._limits.pong_wait_s) if self._unshared else None
            )
            self._unshared = False
            if shared is None:
                self._pong()
            else:
                self.after(shared, self._pong)
        elif signal.verb == b"PONG":
            self._pings_out = 0
        elif signal.verb == b"-ERR":
            self.close()

    def _pong(self) -> None:
        self.writer.write(framing.PONG)
        if not self.wants_info and self.options.protocol:
            self.wants_info = True
            self.send_info(connect_info=True)

    def _ping(self) -> None:
        """One that is held back cannot be heard, so it is not suspected."""
        self.set_timer(self._limits.ping_interval_s, self._ping)
        heard, self._heard = self._heard, False
        if heard or self._holds:
            return
        if self._pings_out >= self._limits.ping_max:
            self.close("Stale Connection")
        else:
            self._pings_out += 1
            self.writer.write(framing.PING)

    def _assume(self, identity: Identity) -> None:
        self.identity, before, self._guard = identity, self._guard, None
        if identity.permissions is not None:
            named = partial(self._clients.leaders.leader_table.stream, identity.account)
            self._guard = Authorizer(
                identity.permissions, self.subscriptions.sublist, named, self._complain
            )
            if before is not None:
                self._guard.inherit_responses(before)

    def _acknowledge(self) -> None:
        if self.options.verbose:
            self.writer.write(framing.OK)

    def _complain(self, error: str) -> None:
        self.writer.write(framing.error(error))

    def _cut_off(self, reason: str) -> None:
        if self.open:
            _log.warning("Cut off client %d at %s as a slow consumer: %s", self.id, self.ip, reason)
            self._clients.totals.slow_consumers += 1
        self.abort()

    def _leave(self) -> None:
        if not self.open:
            return
        self.open = self.writer.open = False
        self._routed = None
        if self.identity is not None:
            self._clients.account_connections[self.identity.account] -= 1
            self.subscriptions.remove_all()


def _mapped(batch: MessageBatch, mappings: Mappings) -> MessageBatch:
    subjects = list(map(mappings.apply, batch.subjects))
    rest = batch.replies, batch.headers, batch.payloads
    return MessageBatch(
        list(filter(None, subjects)), *(list(compress(each, subjects)) for each in rest)
    )


@lru_cache(maxsize=1)
def _no_headers(count: int) -> list[bytes]:
    return [b""] * count


def _size_of(blocks: list[bytes], payloads: list[bytes]) -> int:
    """As nats-server counts traffic: headers and payloads, without their framing."""
    return sum(map(len, payloads)) + (sum(map(len, blocks)) if any(blocks) else 0)
