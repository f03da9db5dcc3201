"""The listener for TCP and TLS: the only code of a gateway that touches its clients' sockets."""

import asyncio
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import cast

from jetray.gateway.auth.authenticator import TlsPeer
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.auth.tls import certificate_names
from jetray.gateway.client.byte_stream import ByteStream
from jetray.gateway.client.connection import TOO_MANY_CONNECTIONS, Connection
from jetray.gateway.limits import LISTEN_BACKLOG, REFUSAL_LOG_S, SPARE_DESCRIPTORS

_log = logging.getLogger(__name__)

_Accept = Callable[[ByteStream], Connection]


class TcpListener:
    """Accepts clients on a listening socket, which it owns, and gives each to the gateway."""

    def __init__(self, sock: socket.socket, auth: LiveAuth, accept: _Accept) -> None:
        # Accepted sockets inherit this. uvloop would set it on each, but asyncio's own loop not.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = sock.getsockname()[1]
        self._socket, self._auth, self._accept = sock, auth, accept
        self._server: asyncio.Server | None = None
        self._closed = False
        self._logged_s = -inf

    async def listen(self) -> None:
        """Start to accept. Call it again after a reload, since a server keeps one TLS context."""
        if self._closed:
            return
        tls = self._auth.tls
        server = await asyncio.get_running_loop().create_server(
            lambda: _SocketStream(self._auth, self._accept, self._has_room_for),
            sock=self._socket.dup(),
            backlog=LISTEN_BACKLOG,
            ssl=self._auth.tls_context if tls.handshake_first else None,
            ssl_handshake_timeout=tls.timeout_s if tls.handshake_first else None,
        )
        if self._server is not None:
            self._server.close()
        self._server = server
        if self._closed:
            server.close()

    def close(self) -> None:
        """Accept no more clients. The present ones stay."""
        self._closed = True
        if self._server is not None:
            self._server.close()
        self._socket.close()

    def _has_room_for(self, descriptor: int) -> bool:
        """Whether a client's socket leaves descriptors for the gateway's links.

        The system gives out the lowest number that is free, so all below this one are in use.
        """
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if most == resource.RLIM_INFINITY or descriptor < most - min(SPARE_DESCRIPTORS, most // 4):
            return True
        if monotonic() - self._logged_s >= REFUSAL_LOG_S:
            self._logged_s = monotonic()
            _log.error("Refusing clients, since the limit of %d open files is near; raise it", most)
        return False


class _SocketStream(asyncio.Protocol):
    """The `ByteStream` of one socket."""

    _transport: asyncio.Transport  # from `connection_made` on
    _connection: Connection  # likewise

    def __init__(self, auth: LiveAuth, accept: _Accept, has_room: Callable[[int], bool]) -> None:
        self.ip, self.port = "", 0
        self.tls: TlsPeer | None = None
        self._auth, self._accept, self._has_room = auth, accept, has_room
        self._trusted_cas = auth.trusted_cas
        self._ending = False
        # During a TLS handshake: what arrives with its end, before the new transport is known.
        self._early: list[bytes] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.ip, self.port = (transport.get_extra_info("peername") or ("", 0))[:2]
        self._attach(cast(asyncio.Transport, transport))
        self._connection = self._accept(self)
        sock = transport.get_extra_info("socket")
        if sock is not None and not self._has_room(sock.fileno()):
            self._connection.close(TOO_MANY_CONNECTIONS)

    def data_received(self, data: bytes) -> None:
        if self._early is None:
            self._connection.on_data(data)
        else:
            self._early.append(data)

    def eof_received(self) -> None:
        """Write what has been gathered, since the transport closes before the loop turn ends."""
        self._connection.writer.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ending = True
        self._connection.on_closed()

    def pause_writing(self) -> None:
        self._connection.on_backlog()

    def resume_writing(self) -> None:
        self._connection.on_caught_up()

    def write(self, data: bytes | bytearray) -> int:
        transport = self._transport
        if self._early is not None or transport.is_closing():
            return 0
        transport.write(data)
        return transport.get_write_buffer_size()

    def pending_bytes(self) -> int:
        return 0 if self._transport.is_closing() else self._transport.get_write_buffer_size()

    def pause_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def start_tls(self, greeting: bytes) -> None:
        assert self._auth.tls_context is not None
        # The loop keeps only a weak reference to a task.
        self._tls_task = asyncio.create_task(self._upgrade(greeting, self._auth.tls_context))

    def shut_down(self) -> None:
        """Half-close the socket where the transport can.

        A full close with input unread would reset the connection, and could lose the final `-ERR`.
        """
        self._ending, transport = True, self._transport
        if transport.is_closing():
            return
        if self._early is not None:
            return transport.abort()
        transport.resume_reading()
        if transport.can_write_eof():
            with suppress(OSError):
                transport.write_eof()
        else:
            transport.close()

    def abort(self) -> None:
        self._ending = True
        self._transport.abort()

    def _attach(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        if transport.get_extra_info("sslcontext") is not None:
            certificate = transport.get_extra_info("peercert")
            self.tls = TlsPeer(bool(certificate), certificate_names(certificate), self._trusted_cas)
            # A paused TLS transport would read on, and drop what it holds at the socket's end.
            transport.set_read_buffer_limits(high=1, low=0)  # type: ignore[attr-defined]

    async def _upgrade(self, greeting: bytes, context: ssl.SSLContext) -> None:
        """Greet and upgrade in one step, since the client starts its handshake on the greeting."""
        if self._ending:
            return
        self.write(greeting)
        early: list[bytes] = []
        self._early, timeout_s = early, self._auth.tls.timeout_s
        try:
            secured = await asyncio.get_running_loop().start_tls(
                self._transport, self, context, server_side=True, ssl_handshake_timeout=timeout_s
            )
        except OSError as error:
            client = self._connection.id, self.ip
            _log.info("The TLS handshake of client %d at %s failed: %s", *client, error)
            secured = None
        if secured is None or self._ending:
            self.abort()
            return self._connection.on_closed()
        self._early = None
        self._attach(secured)
        self._connection.on_secured()
        if early:
            self._connection.on_data(b"".join(early))
