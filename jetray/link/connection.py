"""One socket between two actors, which carries frames.

The first frames are the handshake. No envelope is decoded until the other side has proved the
cluster's secret.
"""

import asyncio
import os
import socket
from typing import Protocol, cast

from msgspec import DecodeError

from jetray.link import handshake
from jetray.link.frames import LENGTH_BYTES, decode_body, framed, length_at
from jetray.link.handshake import PROOF_BYTES, Credentials, Greeting, GreetingRefused, LinkError
from jetray.link.limits import FRAME_BYTES, GREETING_BYTES, Limits
from jetray.wire.envelope import Address, Envelope


class ConnectionOwner(Protocol):
    """What a connection needs from its transport."""

    actor: Address
    credentials: Credentials
    limits: Limits

    def generation_for(self, actor: Address | None) -> int:
        """Return the link generation to greet an actor with, or an unknown listener if None."""

    def on_established(self, connection: "LinkConnection") -> None: ...

    def on_received(self, envelopes: list[Envelope]) -> None: ...

    def on_lost(self, connection: "LinkConnection", error: Exception) -> None:
        """Handle a connection's end. Called once, established or not, unless `abort` came first."""


class LinkConnection(asyncio.Protocol):
    """Runs the handshake on a socket, and then turns its frames into envelopes."""

    transport: asyncio.Transport
    peer_greeting: Greeting  # to be trusted once established

    def __init__(
        self, owner: ConnectionOwner, urgent: bool | None = None, expected: Address | None = None
    ) -> None:
        """The dialler chooses the lane. The listener passes None, and learns it."""
        self.expected_actor = expected
        self.dialled = urgent is not None
        self.urgent = bool(urgent)
        self.is_established = False
        self.closed = False
        self._owner = owner
        self._transcript = b""  # the greetings so far, which each proof covers
        self._handshake_step = self._on_answer if self.dialled else self._on_greeting
        self._pieces: list[bytes] = []  # of a frame that has not all arrived
        self._missing_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self.closed:
            self.transport.abort()
            return
        limits = self._owner.limits
        _enable_keepalive(transport.get_extra_info("socket"), limits.tcp_user_timeout_s)
        self._timer = asyncio.get_running_loop().call_later(
            limits.dial_s, self._fail, TimeoutError("it did not finish the handshake")
        )
        if self.dialled:
            self._transcript = self._greeting(self.expected_actor)
            self._send_handshake_frame(self._transcript)

    def data_received(self, data: bytes) -> None:
        if self._pieces:
            self._pieces.append(data)
            self._missing_bytes -= len(data)
            if self._missing_bytes > 0:
                return
            data = b"".join(self._pieces)
            self._pieces.clear()
        start, size = 0, len(data)
        while start < size and not self.closed:
            end = start + LENGTH_BYTES
            if end <= size:
                length = length_at(data, start)
                if length > (FRAME_BYTES if self.is_established else GREETING_BYTES):
                    self._fail(LinkError(f"it sent a frame of {length} bytes"))
                    return
                end += length
            if end > size:
                self._pieces.append(data[start:])
                self._missing_bytes = end - size
                return
            body, start = start + LENGTH_BYTES, end
            if not self.is_established:
                self._on_handshake_frame(data[body:end])
                continue
            try:
                envelopes = decode_body(data, body, end)
            except (DecodeError, UnicodeDecodeError, RecursionError) as error:
                self._fail(LinkError(f"it sent a malformed frame: {error}"))
                return
            self._owner.on_received(envelopes)

    def connection_lost(self, error: Exception | None) -> None:
        if self.dialled and not self.is_established:
            self._fail(GreetingRefused("it closed the link instead of answering the greeting"))
        else:
            self._fail(error or ConnectionResetError("it closed the link"))

    def abort(self) -> None:
        """Close the socket at once, without telling the owner."""
        if not self.closed:
            self.closed = True
            if self._timer is not None:
                self._timer.cancel()
                self.transport.abort()

    def _fail(self, error: Exception) -> None:
        if not self.closed:
            self.abort()
            self._owner.on_lost(self, error)

    def _on_handshake_frame(self, body: bytes) -> None:
        try:
            self._handshake_step(body)
        except LinkError as error:
            self._fail(error)

    def _on_greeting(self, body: bytes) -> None:
        credentials = self._owner.credentials
        self.peer_greeting = handshake.decode(body, credentials)
        self.urgent = self.peer_greeting.urgent
        ours = self._greeting(self.peer_greeting.actor)
        self._transcript, self._handshake_step = body + ours, self._on_proof
        proof = handshake.proof(credentials, "listener", self._transcript)
        self._send_handshake_frame(proof + ours)

    def _on_answer(self, body: bytes) -> None:
        credentials, theirs = self._owner.credentials, body[PROOF_BYTES:]
        self.peer_greeting = handshake.decode(theirs, credentials)
        transcript = self._transcript + theirs
        handshake.check(body[:PROOF_BYTES], handshake.proof(credentials, "listener", transcript))
        if self.expected_actor not in (None, self.peer_greeting.actor):
            raise LinkError("another actor listens there now")
        self._send_handshake_frame(handshake.proof(credentials, "dialler", transcript))
        self._establish()

    def _on_proof(self, body: bytes) -> None:
        handshake.check(body, handshake.proof(self._owner.credentials, "dialler", self._transcript))
        self._establish()

    def _establish(self) -> None:
        assert self._timer is not None
        self._timer.cancel()
        self.is_established = True
        self._owner.on_established(self)

    def _greeting(self, actor: Address | None) -> bytes:
        owner, nonce = self._owner, os.urandom(16)
        cluster, generation = owner.credentials.cluster, owner.generation_for(actor)
        return handshake.encode(Greeting(cluster, owner.actor, self.urgent, generation, nonce))

    def _send_handshake_frame(self, body: bytes) -> None:
        self.transport.write(framed(body))


def _enable_keepalive(sock: socket.socket, timeout_s: float) -> None:
    """Have the kernel break a TCP link whose other end has vanished, whether busy or idle."""
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_USER_TIMEOUT": int(timeout_s * 1000),
        "TCP_KEEPIDLE": max(1, int(timeout_s / 2)),
        "TCP_KEEPINTVL": 1,
    }
    for name, value in options.items():
        if hasattr(socket, name):  # Linux has them all
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
