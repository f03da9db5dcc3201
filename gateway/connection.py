"""One client's socket. Its operations take effect in the order they were sent.

While anything holds a connection back, its socket is not read, so it keeps at most one read.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING, cast

from msgspec import json

from jetray.gateway.index import CLIENT, Index, Node, Parcel, Taker
from jetray.gateway.limits import LINGER_S, TURN_S, TURN_SUBSCRIPTIONS
from jetray.gateway.router import PUBLISHED, Round
from jetray.gateway.spans import in_order
from jetray.gateway.window import Window
from jetray.protocol import framing, headers
from jetray.protocol.framing import (
    Batch,
    Connect,
    Operation,
    ProtocolError,
    Publish,
    Signal,
    Span,
    Subscribe,
    Unsubscribe,
)
from jetray.protocol.handshake import Options, decode_options
from jetray.protocol.subjects import end_of_alike, is_valid_filter, is_valid_literal

if TYPE_CHECKING:
    from jetray.gateway.clients import Clients

_log = logging.getLogger(__name__)

_RESERVED_REPLY = b"$JS."  # or a client could have a stream's answer call the API, or ack


class Subscription(Taker):
    __slots__ = ("connection", "id", "pulled")

    def __init__(self, connection: "Connection", id_: int, request: Subscribe) -> None:
        super().__init__(connection, request.subject, request.queue, request.sid)
        self.connection = connection
        self.id = id_
        self.pulled: tuple[str, ...] = ()  # the consumers that were asked to deliver to it

    def end(self) -> None:
        self.connection.unsubscribe(self)


class Connection(asyncio.Protocol):
    kind = CLIENT
    window: Window | None = None

    def __init__(self, clients: "Clients", id_: int) -> None:
        self.id = id_
        self.ip = ""
        self.account = ""  # empty until it has logged in
        self.options = Options()
        self.wants_info = False
        self.pulled: set[str] = set()
        self.calls = 0  # to the API, under way
        self._clients = clients
        self._limits = limits = clients.limits
        self._parser = framing.Parser(limits.max_control_line, limits.max_payload)
        self._index = Index()
        self._subscriptions: dict[bytes, Subscription] = {}
        self._open = False
        self._connected = False  # it has sent CONNECT
        self._holds = 0
        self._busy_s = 0.0  # since it last gave way to others
        self._parcel: Parcel | None = None  # being routed
        self._routed = 0
        self._unshared = False  # its subscriptions have changed since its last PONG
        self._heard = False
        self._pings_out = 0
        self._written = 0
        self._progress = (0, 0.0)  # how much it had read, and when that last grew

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()
        self._open = True
        self.ip = (transport.get_extra_info("peername") or ("",))[0]
        self._timer = self._loop.call_later(self._limits.auth_timeout_s, self._login_timed_out)
        admitted = self._clients.admit(self)
        self.send_info()
        if not admitted:
            self.close("maximum connections exceeded")
        elif not self._clients.logins.required:
            self._log_in(self.options)

    def data_received(self, data: bytes) -> None:
        if self._open:
            self._heard = True
            self._clients.totals.in_bytes += len(data)
            self._parser.feed(data)
            self._work()

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave()
        self._timer.cancel()
        self._clients.gone(self)

    def pause_writing(self) -> None:
        self._progress = self._written - self._transport.get_write_buffer_size(), self._loop.time()
        self._clients.backlogged.add(self)

    def resume_writing(self) -> None:
        self._clients.backlogged.discard(self)

    def close(self, error: str = "") -> None:
        """Say why, and give what was written a moment to be read."""
        if not self._open:
            return
        if error:
            _log.info("Closing client %d at %s: %s", self.id, self.ip, error)
            self._write(framing.error(error))
        self._leave()
        self._timer.cancel()
        self._timer = self._loop.call_later(LINGER_S, self.abort)
        # Closing with input unread would reset the connection, and could lose the error.
        if not self._transport.is_closing():
            self._transport.resume_reading()
            with suppress(OSError):
                self._transport.write_eof()

    def abort(self) -> None:
        self._leave()
        self._transport.abort()

    def hold(self) -> None:
        self._holds += 1
        if self._open:
            self._transport.pause_reading()

    def release(self) -> None:
        """Takes effect in the next loop turn, so it is safe to call from anywhere."""
        self._loop.call_soon(self._released)

    def send_info(self, connect_info: bool = False) -> None:
        self._write(self._clients.info_for(self, connect_info))

    def check_progress(self) -> None:
        read, now_s = self._written - self._transport.get_write_buffer_size(), self._loop.time()
        if read > self._progress[0]:
            self._progress = read, now_s
        elif now_s - self._progress[1] >= self._limits.write_deadline_s:
            self._cut_off(f"it read nothing for {self._limits.write_deadline_s:g} s")

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        batch, totals = parcel.batch, self._clients.totals
        if len(spans) > 1:
            spans = in_order(spans)
        for start, stop, _ in spans:
            totals.out_msgs += stop - start
        blocks = batch.headers if self.options.headers else _no_headers(len(batch.headers))
        self._write(
            framing.format_messages(batch.subjects, batch.replies, blocks, batch.payloads, spans)
        )

    def subscriptions_for(self, subjects: list[bytes]) -> Iterator[tuple[Subscription | None, int]]:
        """Run by run: one of its own subscriptions that matches, and for how many subjects."""
        at = 0
        while at < len(subjects):
            nodes, prefix, tokens = self._index.match(subjects[at])
            stop = end_of_alike(subjects, at + 1, len(subjects), prefix, tokens)
            yield self._own(nodes), stop - at
            at = stop

    def no_responders(self, subject: bytes, reply: bytes) -> None:
        if not reply or not self.options.no_responders:
            return
        subscription = self._own(self._index.match(reply)[0])
        if subscription is not None and not subscription.queue:
            status = headers.status(503, fields=[(b"Nats-Subject", subject)])
            spans = [(0, 1, subscription.sid)]
            self._write(framing.format_messages([reply], [b""], [status], [b""], spans))

    def unsubscribe(self, subscription: Subscription) -> None:
        del self._subscriptions[subscription.sid]
        self._end(subscription)

    def _own(self, nodes: list[Node]) -> Subscription | None:
        """One of its subscriptions there; a plain one, if it has any."""
        member = None
        for node in nodes:
            for takers in (node.plain, *node.queues.values()):
                for taker in takers:
                    if isinstance(taker, Subscription) and taker.connection is self:
                        if not taker.queue:
                            return taker
                        member = taker
        return member

    def _work(self) -> None:
        started_s = perf_counter() - self._busy_s
        try:
            while self._open and not self._holds:
                if self._parcel is None:
                    operation = self._parser.next()
                    if operation is None:
                        break
                    self._operate(operation)
                if self._parcel is not None:
                    self._route(self._parcel)
                self._busy_s = perf_counter() - started_s
                if self._busy_s > TURN_S:
                    self._busy_s = 0.0
                    self.hold()
                    self.release()
        except ProtocolError as error:
            self.close(str(error))

    def _released(self) -> None:
        self._holds -= 1
        self._work()
        if self._open and not self._holds and not self._transport.is_closing():
            self._transport.resume_reading()

    def _operate(self, operation: Operation) -> None:
        if isinstance(operation, Connect):
            # As in nats-server, a second CONNECT starts afresh.
            for subscription in list(self._subscriptions.values()) if self._connected else ():
                self.unsubscribe(subscription)
            self._connected = True
            self._log_in(decode_options(operation.options))
            self._acknowledge()
        elif isinstance(operation, Batch):
            self._parcel = Parcel(self.account, operation, operation.subjects, self)
            self._clients.totals.in_msgs += len(operation.subjects)
        elif isinstance(operation, Publish):
            self._publish(operation)
        elif isinstance(operation, Subscribe):
            self._subscribe(operation)
        elif isinstance(operation, Unsubscribe):
            self._unsubscribe(operation)
        else:
            self._signal(operation)

    def _route(self, parcel: Parcel) -> None:
        options, at, count = self.options, self._routed, len(parcel.keys)
        round_ = Round(parcel, PUBLISHED, None if options.echo else self)
        end = at + 1 if options.verbose else count
        reached = round_.choose(self._index, at, end, None, self._clients.full)
        if options.verbose and reached > at:
            self._write(framing.OK)
        self._parcel, self._routed = (parcel, reached) if reached < count else (None, 0)
        round_.hand_over()
        batch = parcel.batch
        for missed in round_.missed:
            if any(batch.replies[missed.start : missed.stop]):
                for each in missed:
                    self.no_responders(batch.subjects[each], batch.replies[each])
        if round_.blocked is not None:
            self.hold()
            round_.blocked.wait(self.release)

    def _log_in(self, options: Options) -> None:
        account = self._clients.logins.account_of(options)
        if account is None or self.account not in ("", account):
            raise ProtocolError(framing.UNAUTHORIZED)
        self.options = options
        self._parser.with_headers = options.headers
        if not self.account:
            self.account, self._index = account, self._clients.accounts.index(account)
            self._parser.logged_in = True
            self._timer.cancel()
            self._timer = self._loop.call_later(self._limits.ping_interval_s, self._ping)

    def _publish(self, publish: Publish) -> None:
        if self.options.pedantic and not is_valid_literal(publish.subject):
            self._write(framing.error("Invalid Publish Subject"))
        if publish.reply.startswith(_RESERVED_REPLY) and publish.reply != _RESERVED_REPLY:
            reply = json.encode(publish.reply.decode(errors="replace")).decode()
            self._write(framing.error(f"Permissions Violation for Publish with Reply of {reply}"))
            return
        self._operate(
            Batch([publish.subject], [publish.reply], [publish.header], [publish.payload])
        )

    def _subscribe(self, request: Subscribe) -> None:
        if request.sid not in self._subscriptions:
            if len(self._subscriptions) >= self._limits.max_subscriptions:
                return self._write(framing.error("maximum subscriptions exceeded"))
            if not is_valid_filter(request.subject):
                return self._write(framing.error("Invalid Subject"))
            subscription = Subscription(self, next(self._clients.subscription_ids), request)
            self._subscriptions[request.sid] = subscription
            self._clients.accounts.subscribe(self.account, subscription)
            self._unshared = True
        self._acknowledge()

    def _unsubscribe(self, request: Unsubscribe) -> None:
        subscription = self._subscriptions.get(request.sid)
        if subscription is not None and request.after > subscription.taken:
            subscription.limit = request.after
        elif subscription is not None:
            self.unsubscribe(subscription)
            self._unshared = True
        self._acknowledge()

    def _signal(self, signal: Signal) -> None:
        if signal.verb == b"PING":
            shared = self._clients.peers.ask(self._limits.pong_wait_s) if self._unshared else None
            self._unshared = False
            if shared is None:
                self._pong()
            else:
                self.hold()
                shared.add_done_callback(self._pong_late)
        elif signal.verb == b"PONG":
            self._pings_out = 0
        elif signal.verb == b"-ERR":
            self.close()

    def _pong_late(self, _: object) -> None:
        self._pong()
        self.release()

    def _pong(self) -> None:
        self._write(framing.PONG)
        if not self.wants_info and self.options.protocol:
            self.wants_info = True
            self.send_info(connect_info=True)

    def _ping(self) -> None:
        """One that is held back cannot be heard, so it is not suspected."""
        self._timer = self._loop.call_later(self._limits.ping_interval_s, self._ping)
        heard, self._heard = self._heard, False
        if heard or self._holds:
            return
        if self._pings_out >= self._limits.ping_max:
            self.close("Stale Connection")
        else:
            self._pings_out += 1
            self._write(framing.PING)

    def _login_timed_out(self) -> None:
        self.close("Authentication Timeout")

    def _acknowledge(self) -> None:
        if self.options.verbose:
            self._write(framing.OK)

    def _write(self, data: bytes | bytearray) -> None:
        transport = self._transport
        if not self._open or transport.is_closing():
            return
        self._written += len(data)
        self._clients.totals.out_bytes += len(data)
        transport.write(data)
        if transport.get_write_buffer_size() > self._limits.max_pending:
            self._cut_off(f"over {self._limits.max_pending:,} bytes were waiting for it")

    def _cut_off(self, reason: str) -> None:
        if self._open:
            _log.warning("Cut off client %d at %s as a slow consumer: %s", self.id, self.ip, reason)
            self._clients.totals.slow_consumers += 1
        self.abort()

    def _leave(self) -> None:
        if self._open:
            self._open, self._parcel = False, None
            self._clients.leaders.client_left(self.id, self.pulled)
            self._end_some()

    def _end_some(self) -> None:
        for _ in range(min(len(self._subscriptions), TURN_SUBSCRIPTIONS)):
            self._end(self._subscriptions.popitem()[1])
        if self._subscriptions:
            self._loop.call_soon(self._end_some)

    def _end(self, subscription: Subscription) -> None:
        self._clients.accounts.unsubscribe(self.account, subscription)
        self._clients.leaders.subscription_ended(subscription.id, subscription.pulled)


@lru_cache(maxsize=1)
def _no_headers(count: int) -> list[bytes]:
    return [b""] * count
