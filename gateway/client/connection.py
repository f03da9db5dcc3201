"""One client's socket: its login, its pings, and the loop that runs its operations.

Operations take effect in the order in which they were sent. The unfinished ones are all here, in
three stages: bytes in the parser, parsed operations in `_backlog`, and the batch in `_routing`. A
later stage is emptied before anything is taken from an earlier one.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable
from time import perf_counter
from typing import cast

from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.authorizer import reply_violation_text
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.client.handshake import Handshake
from jetray.gateway.client.inbox_coalescing import coalesce
from jetray.gateway.client.info import GatewayInfo
from jetray.gateway.client.read_gate import ReadGate
from jetray.gateway.client.registry import ClientRegistry
from jetray.gateway.client.session import Session
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.limits import LINGER_S, TURN_CHECKS, TURN_INBOXES, TURN_S
from jetray.gateway.routing.flow_window import FlowWindows
from jetray.gateway.routing.router import PUBLISHED, RoutingPass
from jetray.gateway.routing.sinks import RoutedBatch
from jetray.gateway.routing.spans import select
from jetray.protocol import framing
from jetray.protocol.framing import MessageBatch, Operation, Subscribe, Unsubscribe
from jetray.protocol.handshake import ConnectOptions, decode_options
from jetray.protocol.subjects import is_valid_literal

_log = logging.getLogger(__name__)

_TLS_REQUIRED = "Secure Connection - TLS Required"
_RESERVED_REPLY = b"$JS."  # or a client could have a stream's answer call the API, or ack


class Connection(asyncio.Protocol):
    """Reads one client's socket, logs the client in, and runs its operations on its `Session`."""

    def __init__(
        self,
        clients: ClientRegistry,
        auth: LiveAuth,
        info: GatewayInfo,
        peers: PeerGateways,
        windows: FlowWindows,
        new_session: Callable[[int, ClientWriter, ReadGate, Identity], Session],
    ) -> None:
        self._clients, self._auth, self._info = clients, auth, info
        self._peers, self._full_windows = peers, windows.full
        self._new_session = new_session
        self._limits = limits = clients.limits
        self.id = next(clients.ids)
        self.writer = ClientWriter(limits, self._on_slow_consumer)
        self.reading = ReadGate(self.writer, self._process)
        self.session: Session | None = None  # from the login on
        self.wants_info = False  # it takes an `INFO` at any time, and has had its first PONG
        self._open = False
        self._handshake = Handshake(auth, self.writer)
        self._timer: asyncio.TimerHandle | None = None
        self._parser = framing.Parser(limits.max_control_line, limits.max_payload)
        self._backlog: list[Operation] = []  # the next one last
        self._routing: RoutedBatch | None = None
        self._routed_count = 0  # of the messages in `_routing`
        self._busy_s = 0.0  # since it last gave other clients a turn
        self._received = False  # anything, since the last ping was due
        self._pings_out = 0

    # The socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.writer.attach(cast(asyncio.Transport, transport))
        self._open, context = True, self._auth.tls_context
        if not self._clients.add(self):
            self.send_info()
            self.close("maximum connections exceeded")
        elif context is not None and self._handshake.lacks_tls():
            # The loop keeps only a weak reference to a task.
            self._tls_task = asyncio.create_task(self._start_tls(context))
        else:
            self.send_info()
            self._await_login()

    def data_received(self, data: bytes) -> None:
        if not self._open:
            return
        if self._auth.tls_context is not None and self._handshake.lacks_tls():
            return self.close(_TLS_REQUIRED)
        self._received = True
        self._parser.feed(data)
        self._process()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_session()
        if self._timer is not None:
            self._timer.cancel()
        self._clients.remove(self)

    def pause_writing(self) -> None:
        self._clients.on_backlog(self.writer)

    def resume_writing(self) -> None:
        self._clients.on_caught_up(self.writer)

    def send_info(self, account: str = "") -> None:
        self.writer.write(self._info.frame(self.id, self.writer.ip, self._handshake.nonce, account))

    def close(self, error: str = "") -> None:
        """Send the error, if any, and close once the client has had `LINGER_S` to read it."""
        if not self._open:
            return
        if error:
            _log.info("Closing client %d at %s: %s", self.id, self.writer.ip, error)
            self.writer.send_error(error)
        self._end_session()
        self._set_timer(LINGER_S, self.abort)
        self.writer.shut_down()

    def abort(self) -> None:
        self._end_session()
        self.writer.transport.abort()

    def _on_slow_consumer(self, reason: str) -> None:
        if self._open:
            client = self.id, self.writer.ip
            _log.warning("Cut off client %d at %s as a slow consumer: %s", *client, reason)
            self._clients.totals.slow_consumers += 1
        self.abort()

    def _end_session(self) -> None:
        if self._open and self.session is not None:
            self._clients.leave_account(self.session.identity)
            self.session.subscriptions.remove_all()
        self._open, self._routing = False, None
        self.writer.detach()

    def _set_timer(self, delay_s: float, action: Callable[[], None]) -> None:
        """Replace the one timer: for the login, then for each ping, and last for `close`."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay_s, action)

    # The login.

    def on_auth_changed(self) -> None:
        """Close the connection if the new config would not let it in, or else update its user."""
        if not self._open or self.session is None:
            return
        identity = self._handshake.revalidate(self.session.identity)
        if identity is None:
            self.close(framing.UNAUTHORIZED)
        elif self._auth.tls_context is not None and self._handshake.lacks_tls():
            self.close(_TLS_REQUIRED)
        else:
            self.session.set_identity(identity)

    async def _start_tls(self, context: ssl.SSLContext) -> None:
        """Send `INFO` and upgrade at once, since the client starts its handshake on `INFO`."""
        if not self._open:
            return
        try:
            self.send_info()
            self.reading.pause()  # what comes with the handshake's end waits for the new transport
            secured = await self._handshake.start_tls(self, context)
        except OSError as error:
            client = self.id, self.writer.ip
            _log.info("The TLS handshake of client %d at %s failed: %s", *client, error)
            secured = None
        if secured is None or not self._open:
            self.abort()
            return self.connection_lost(None)
        self.writer.attach(secured)
        self._await_login()
        self.reading.resume()

    def _await_login(self) -> None:
        self._set_timer(self._limits.auth_timeout_s, lambda: self.close("Authentication Timeout"))
        if not self._auth.authenticator.auth_required:
            self._log_in(self._handshake.identify(ConnectOptions())[0])

    def _on_connect(self, options: ConnectOptions) -> None:
        claimed, proof = self._handshake.identify(options)

        def finish() -> None:
            proved = proof if isinstance(proof, bool) else not proof.cancelled() and proof.result()
            self._log_in(claimed if proved else None)
            if self._open and self.session is not None:
                self._parser.with_headers = options.headers
                self.session.configure(options.without_secrets())

        if isinstance(proof, bool):
            finish()
        else:
            self.reading.pause_until(proof, finish)

    def _log_in(self, identity: Identity | None) -> None:
        """Start the session, or close. A later `CONNECT` must name the same user as the first."""
        identity = identity and self._handshake.revalidate(identity)
        if identity is None or (self.session and self.session.identity.name != identity.name):
            self.close(framing.UNAUTHORIZED)
        elif self.session is None and self._open:
            if not self._clients.join_account(identity):
                return self.close("maximum account active connections exceeded")
            self.session = self._new_session(self.id, self.writer, self.reading, identity)
            self._parser.logged_in = True
            self._set_timer(self._limits.ping_interval_s, self._send_ping)

    # The operations.

    def _process(self) -> None:
        """Run operations until none is left, or the connection is paused or has had its turn."""
        started_s, reading = perf_counter() - self._busy_s, self.reading
        try:
            while self._open and not reading.pauses:
                if self._routing is None and self._backlog:
                    self._run_backlog()
                elif self._routing is None:
                    operation = self._parser.next()
                    if operation is None:
                        break
                    self._run_parsed(operation)
                if self._routing is not None:
                    self._route(self._routing)
                self._busy_s = perf_counter() - started_s
                if self._busy_s > TURN_S:
                    self._busy_s = 0.0
                    reading.pause()
                    reading.resume()
        except framing.ProtocolError as error:
            self.close(str(error))

    def _run_parsed(self, operation: Operation) -> None:
        if isinstance(operation, MessageBatch) and self._read_ahead(operation):
            return
        self._run(operation)
        if isinstance(operation, Subscribe | Unsubscribe):
            self._read_ahead(MessageBatch([], [], [], []))

    def _read_ahead(self, batch: MessageBatch) -> bool:
        """Move the batch and the inbox changes after it to the backlog. False if none follow."""
        session = self.session
        if session is None or session.options.verbose or session.identity.mappings is not None:
            return False
        if changes := self._parser.read_inbox_changes(batch, TURN_INBOXES):
            most = self._limits.max_subscriptions
            self._backlog = coalesce(batch, changes, session.subscriptions.by_sid, most)[::-1]
        return bool(changes)

    def _run_backlog(self) -> None:
        """Run the backlog up to and including its next batch."""
        backlog, session = self._backlog, self.session
        while backlog and session and self._open:
            operation = backlog.pop()
            if isinstance(operation, Subscribe):
                session.subscribe(operation)
            elif isinstance(operation, Unsubscribe):
                session.unsubscribe(operation)
            else:
                return self._run(operation)

    def _run(self, operation: Operation) -> None:
        if isinstance(operation, framing.Connect):
            return self._on_connect(decode_options(operation.options))
        session = self.session
        assert session is not None, "the parser gives only CONNECT before the login"
        if isinstance(operation, MessageBatch):
            if (count := len(operation.subjects)) > TURN_CHECKS and session.checks_publishes():
                starts = reversed(range(0, count, TURN_CHECKS))
                self._backlog += [select(operation, [slice(at, at + TURN_CHECKS)]) for at in starts]
            else:
                self._routing = session.prepare(operation)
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
        self._routing = session.prepare(MessageBatch(*columns))

    def _route(self, routed: RoutedBatch) -> None:
        """Route as much of the batch as one pass allows, and pause if a flow window is full."""
        session, at, count = self.session, self._routed_count, len(routed.keys)
        assert session is not None
        options, sublist = session.options, session.subscriptions.sublist
        routing = RoutingPass(routed, PUBLISHED, None if options.echo else session)
        end = at + 1 if options.verbose else count
        reached = routing.match(sublist, at, end, None, self._full_windows)
        if options.verbose and reached > at:
            self.writer.write(framing.OK)
        self._routing, self._routed_count = (routed, reached) if reached < count else (None, 0)
        routing.deliver()
        batch = routed.batch
        for unmatched in routing.unmatched:
            if any(batch.replies[unmatched.start : unmatched.stop]):
                for each in unmatched:
                    session.send_no_responders(batch.subjects[each], batch.replies[each])
        if routing.blocked_by is not None:
            self.reading.pause()
            routing.blocked_by.wait(self.reading.resume)

    # Pings.

    def _on_ping(self, session: Session) -> None:
        """Answer once the other gateways know of the client's subscriptions."""
        if session.flush_interest() and (barrier := self._peers.barrier(self._limits.pong_wait_s)):
            self.reading.pause_until(barrier, lambda: self._send_pong(session))
        else:
            self._send_pong(session)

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
