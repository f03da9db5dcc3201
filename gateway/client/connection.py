"""One client's connection: its login, its pings, and the loop that runs its operations.

Operations take effect in the order in which they were sent. The unfinished ones are all here, in
three stages: bytes in the codec, parsed operations in `_backlog`, and the batch in `_routing`. A
later stage is emptied before anything is taken from an earlier one.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Final

from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.authorizer import reply_violation_text
from jetray.gateway.client.byte_stream import ByteStream
from jetray.gateway.client.context import ClientContext
from jetray.gateway.client.inbox_coalescing import coalesce
from jetray.gateway.client.login import Login
from jetray.gateway.client.read_gate import ReadGate
from jetray.gateway.client.registry import ClientRegistry
from jetray.gateway.client.session import Session
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.limits import (
    CALL_COST,
    LINGER_S,
    OPERATION_COST,
    READ_BYTES_PER_COST,
    TURN_CHECKS,
    TURN_DELIVERIES,
    TURN_INBOXES,
)
from jetray.gateway.routing.router import PUBLISHED, RoutingPass, route_directly
from jetray.gateway.routing.sinks import RoutedBatch
from jetray.gateway.routing.spans import select
from jetray.protocol import framing
from jetray.protocol.framing import Codec, MessageBatch, Operation, Subscribe, Unsubscribe
from jetray.protocol.handshake import ConnectOptions, decode_options
from jetray.protocol.subjects import is_valid_literal
from jetray.wire.pending_requests import Timer

_log: Final = logging.getLogger(__name__)

TOO_MANY_CONNECTIONS: Final = "maximum connections exceeded"
_TLS_REQUIRED: Final = "Secure Connection - TLS Required"
_RESERVED_REPLY: Final = b"$JS."  # or a client could have a stream's answer call the API, or ack


class Connection:
    """Reads one client's stream, logs the client in, and runs its operations on its `Session`."""

    def __init__(
        self, context: ClientContext, clients: ClientRegistry, stream: ByteStream, codec: Codec
    ) -> None:
        self._context, self._clients, self._stream, self._codec = context, clients, stream, codec
        self._limits, self._full_windows = context.limits, context.windows.full
        self._random = context.runtime.random
        self.id = next(clients.ids)
        self.session: Session | None = None  # from the login on
        self.wants_info = False  # it takes an `INFO` at any time, and has had its first PONG
        self._open = True
        self._stream_ended = False  # while operations that were read from it are unfinished
        self._login = Login(context, stream)
        self._timer: Timer | None = None
        self._backlog: list[Operation] = []  # the next one last
        self._routing: RoutedBatch | None = None
        self._routed_count = 0  # of the messages in `_routing`
        self._cost = 0  # of its work since it last gave other clients a turn
        self._received = False  # anything, since the last ping was due
        self._pings_out = 0
        self.writer = ClientWriter(context, stream, self._on_slow_consumer)
        self.reading = ReadGate(self.writer, context.runtime.scheduler, self._process)

    def start(self) -> None:
        """Greet the client, unless the gateway is full."""
        if not self._clients.add(self):
            self.send_info()
            self.close(TOO_MANY_CONNECTIONS)
        elif self._login.lacks_tls():
            self._stream.start_tls(self._info_frame(""))
        else:
            self.send_info()
            self._await_login()

    # What a listener reports of the stream.

    def on_secured(self) -> None:
        """Go on after the TLS handshake that `start_tls` asked for."""
        if self._open:
            self._await_login()

    def on_data(self, data: bytes) -> None:
        if not self._open:
            return
        if self.session is None and self._login.lacks_tls():
            return self.close(_TLS_REQUIRED)
        self._received = True
        self._cost += len(data) // READ_BYTES_PER_COST
        self._codec.feed(data)
        self._process()

    def on_backlog(self) -> None:
        """Start the write deadline, since more than a high-water mark waits in the stream."""
        self._clients.on_backlog(self.writer)

    def on_caught_up(self) -> None:
        self._clients.on_caught_up(self.writer)

    def on_closed(self) -> None:
        """End the connection, once the operations that have been read have taken effect.

        A paused stream can end too: TLS reports a client's close together with its last read.
        """
        unfinished = self._routing is not None or bool(self._backlog) or self._codec.has_input
        if self._open and self.session is not None and self.reading.pauses and unfinished:
            self._stream_ended = True
            self.session.subscriptions.remove_all()
            self.writer.close()
        else:
            self._unregister()

    # Writing and closing.

    def send_info(self, account: str = "") -> None:
        self.writer.write(self._info_frame(account))

    def close(self, error: str = "") -> None:
        """Send the error, if any, and close once the client has had `LINGER_S` to read it."""
        if not self._open:
            return
        if error:
            _log.info("Closing client %d at %s: %s", self.id, self._stream.ip, error)
            self.writer.send_error(error)
        self.writer.flush()
        self._end_session()
        self._set_timer(LINGER_S, self.abort)
        self._stream.shut_down()

    def abort(self) -> None:
        self._end_session()
        self._stream.abort()

    def _info_frame(self, account: str) -> bytes:
        return self._context.info.frame(self.id, self._stream.ip, self._login.nonce, account)

    def _on_slow_consumer(self, reason: str) -> None:
        if self._open:
            client = self.id, self._stream.ip
            _log.warning("Cut off client %d at %s as a slow consumer: %s", *client, reason)
            self._clients.totals.slow_consumers += 1
        self.abort()

    def _end_session(self) -> None:
        if self._open and self.session is not None:
            self._clients.leave_account(self.session.identity)
            self.session.subscriptions.remove_all()
        self._open, self._routing = False, None
        self.writer.close()

    def _unregister(self) -> None:
        self._end_session()
        if self._timer is not None:
            self._timer.cancel()
        self._clients.remove(self)

    def _set_timer(self, delay_s: float, action: Callable[[], None]) -> None:
        """Replace the one timer: for the login, then for each ping, and last for `close`."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._context.runtime.scheduler.call_later(delay_s, action)

    # The login.

    def on_auth_changed(self) -> None:
        """Close the connection if it would no longer be let in, or else update its user."""
        if not self._open or self.session is None:
            return
        identity = self._login.revalidate(self.session.identity)
        if identity is None:
            self.close(framing.UNAUTHORIZED)
        elif self._login.lacks_tls():
            self.close(_TLS_REQUIRED)
        else:
            self.session.set_identity(identity)

    def _await_login(self) -> None:
        self._set_timer(self._limits.auth_timeout_s, partial(self.close, "Authentication Timeout"))
        if not self._context.authenticator.auth_required:
            self._check_login(None)

    def _check_login(self, options: ConnectOptions | None) -> None:
        """Pause until a `CONNECT` is judged or, for None, a client that has sent nothing."""
        self._cost += CALL_COST
        self.reading.pause()
        self._login.check(options or ConnectOptions(), partial(self._log_in, options))

    def _log_in(self, options: ConnectOptions | None, identity: Identity | None) -> None:
        """Start the session, or close. A later `CONNECT` must name the same user as the first."""
        self.reading.resume()
        if not self._open:
            return
        session = self.session
        if identity is None or (session is not None and session.identity.name != identity.name):
            return self.close(framing.UNAUTHORIZED)
        if self._login.lacks_tls():
            return self.close(_TLS_REQUIRED)
        if session is None:
            if not self._clients.join_account(identity):
                return self.close("maximum account active connections exceeded")
            session = self.session = Session(
                self._context, self.id, self._codec, self.writer, self.reading, identity
            )
            self._codec.logged_in = True
            self._set_timer(self._limits.ping_interval_s, self._send_ping)
        if options is not None:
            session.configure(options.without_secrets())

    # The operations.

    def _process(self) -> None:
        """Run operations until none is left, or the connection is paused or has had its turn."""
        reading, codec = self.reading, self._codec
        try:
            while self._open and not reading.pauses:
                if self._routing is not None:
                    self._route(self._routing, self._routed_count)
                elif self._backlog:
                    self._run_backlog()
                elif not codec.has_input or (operation := codec.next()) is None:
                    break
                elif codec.has_input:
                    self._run_with_inbox_changes(operation)
                else:
                    self._run(operation)
                if self._cost >= TURN_DELIVERIES:
                    self._cost = 0
                    reading.pause()
                    reading.resume()
        except framing.ProtocolError as error:
            self.close(str(error))
        if self._stream_ended and not reading.pauses:
            self._unregister()

    def _run_with_inbox_changes(self, operation: Operation) -> None:
        if isinstance(operation, MessageBatch) and self._read_ahead(operation):
            return
        self._run(operation)
        if isinstance(operation, (Subscribe, Unsubscribe)):
            self._read_ahead(MessageBatch([], [], [], []))

    def _read_ahead(self, batch: MessageBatch) -> bool:
        """Move the batch and the inbox changes after it to the backlog. False if none follow."""
        session = self.session
        if session is None or session.options.verbose or session.identity.mappings is not None:
            return False
        if changes := self._codec.read_inbox_changes(batch, TURN_INBOXES):
            most = self._limits.max_subscriptions
            self._backlog = coalesce(batch, changes, session.subscriptions.by_sid, most)[::-1]
        return bool(changes)

    def _run_backlog(self) -> None:
        """Run the backlog up to and including its next batch."""
        backlog = self._backlog
        while backlog and self._open:
            operation = backlog.pop()
            self._run(operation)
            if isinstance(operation, MessageBatch):
                return

    def _run(self, operation: Operation) -> None:
        if isinstance(operation, framing.Connect):
            return self._check_login(decode_options(operation.options))
        self._cost += OPERATION_COST
        session = self.session
        assert session is not None, "the codec gives only CONNECT before the login"
        if isinstance(operation, MessageBatch):
            if (count := len(operation.subjects)) > TURN_CHECKS and session.checks_publishes:
                starts = reversed(range(0, count, TURN_CHECKS))
                self._backlog += [select(operation, [slice(at, at + TURN_CHECKS)]) for at in starts]
            else:
                self._route(session.prepare(operation), 0)
        elif isinstance(operation, framing.Publish):
            self._on_unusual_publish(session, operation)
        elif isinstance(operation, Subscribe):
            session.subscribe(operation)
        elif isinstance(operation, Unsubscribe):
            session.unsubscribe(operation)
        elif operation.verb == b"PING":
            self._on_ping(session)
        elif operation.verb == b"PONG":
            self._pings_out = 0
        elif operation.verb == b"-ERR":
            self.close()

    def _on_unusual_publish(self, session: Session, publish: framing.Publish) -> None:
        if session.options.pedantic and not is_valid_literal(publish.subject):
            self.writer.send_error("Invalid Publish Subject")
        if publish.reply.startswith(_RESERVED_REPLY) and publish.reply != _RESERVED_REPLY:
            return self.writer.send_error(reply_violation_text(publish.reply))
        columns = [publish.subject], [publish.reply], [publish.header], [publish.payload]
        self._route(session.prepare(MessageBatch(*columns)), 0)

    def _route(self, routed: RoutedBatch, at: int) -> None:
        """Route as much of the batch as one turn allows, and leave the rest in `_routing`."""
        session, count = self.session, len(routed.keys)
        assert session is not None
        options, sublist = session.options, session.subscriptions.sublist
        no_echo = None if options.echo else session
        if not options.verbose:
            random, full = self._random, self._full_windows
            at = route_directly(routed, PUBLISHED, random, no_echo, sublist, at, count, None, full)
        if at < count and routed.cost < TURN_DELIVERIES:
            at = self._route_in_pass(session, routed, at)
        self._routing, self._routed_count = routed if at < count else None, at
        self._cost += routed.cost
        routed.cost = 0

    def _route_in_pass(self, session: Session, routed: RoutedBatch, at: int) -> int:
        """Return where one pass has stopped, and pause if that was at a full flow window."""
        options, batch = session.options, routed.batch
        routing = RoutingPass(routed, PUBLISHED, self._random, None if options.echo else session)
        end = at + 1 if options.verbose else len(routed.keys)
        reached = routing.match(session.subscriptions.sublist, at, end, None, self._full_windows)
        if options.verbose and reached > at:
            self._cost += OPERATION_COST
            self.writer.write(framing.OK)
        routing.deliver()
        for unmatched in routing.unmatched:
            if any(batch.replies[unmatched.start : unmatched.stop]):
                self._cost += len(unmatched) * OPERATION_COST
                for each in unmatched:
                    session.send_no_responders(batch.subjects[each], batch.replies[each])
        if routing.blocked_by is not None:
            self.reading.pause()
            routing.blocked_by.wait(self.reading.resume)
        return reached

    # Pings.

    def _on_ping(self, session: Session) -> None:
        """Answer once the other gateways know of the client's subscriptions."""
        peers, wait_s = self._context.peers, self._limits.pong_wait_s
        if session.flush_interest() and peers.barrier(partial(self._on_barrier, session), wait_s):
            self.reading.pause()
        else:
            self._send_pong(session)

    def _on_barrier(self, session: Session) -> None:
        self._send_pong(session)
        self.reading.resume()

    def _send_pong(self, session: Session) -> None:
        self.writer.write(framing.PONG)
        if not self.wants_info and session.options.protocol:
            self.wants_info = True
            self.send_info(session.identity.account)

    def _send_ping(self) -> None:
        """Send a PING, or close a stale connection.

        A paused connection is exempt: its PONG would not be read.
        """
        self._set_timer(self._limits.ping_interval_s, self._send_ping)
        received, self._received = self._received, False
        if received or self.reading.pauses:
            return
        if self._pings_out >= self._limits.ping_max:
            self.close("Stale Connection")
        else:
            self._pings_out += 1
            self.writer.write(framing.PING)
