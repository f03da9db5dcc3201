"""One socket: frames of a four-byte length and a body, the first of which are the handshake."""

import asyncio
import os
import socket
from collections.abc import Callable
from struct import Struct
from typing import Protocol, cast

from msgspec import DecodeError, msgpack

from jetray.link import handshake
from jetray.link.handshake import PROOF_BYTES, Credentials, Greeting, GreetingRefused, LinkError
from jetray.link.limits import FRAME_BYTES, GREETING_BYTES, Limits
from jetray.protocol.letters import Address, Letter

_LENGTH = Struct(">I")
_HEAD = _LENGTH.size
_decode = msgpack.Decoder(list[Letter]).decode
_encode_into = msgpack.Encoder().encode_into


def frame(letters: list[Letter]) -> bytearray:
    data = bytearray(_HEAD)
    _encode_into(letters, data, _HEAD)
    _LENGTH.pack_into(data, 0, len(data) - _HEAD)
    return data


class Owner(Protocol):
    actor: Address
    credentials: Credentials
    limits: Limits

    def breaks_with(self, actor: Address | None) -> int:
        """What to greet this actor with. A dialler that does not know who listens passes None."""

    def established(self, connection: "Connection") -> None: ...

    def received(self, letters: list[Letter]) -> None: ...

    def lost(self, connection: "Connection", error: Exception) -> None:
        """Called once, whether or not it was established, unless `abort` came first."""


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    theirs: Greeting  # to be trusted once established

    def __init__(
        self, owner: Owner, urgent: bool | None = None, expected: Address | None = None
    ) -> None:
        """The dialler chooses the lane. The listener passes None, and learns it."""
        self.expected = expected
        self.dialled = urgent is not None
        self.urgent = bool(urgent)
        self.is_established = False
        self.closed = False
        self._owner = owner
        self._said = b""
        self._step: Callable[[bytes], None] = self._on_answer if self.dialled else self._on_greeting
        self._pieces: list[bytes] = []
        self._missing = 0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self.closed:
            self.transport.abort()
            return
        limits = self._owner.limits
        _watch_for_silence(transport.get_extra_info("socket"), limits.silence_s)
        self._timer = asyncio.get_running_loop().call_later(
            limits.dial_s, self._fail, TimeoutError("it did not finish the handshake")
        )
        if self.dialled:
            self._said = self._greeting(self.expected)
            self._say(self._said)

    def data_received(self, data: bytes) -> None:
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data = b"".join(self._pieces)
            self._pieces.clear()
        start, size = 0, len(data)
        while start < size and not self.closed:
            end = start + _HEAD
            if end <= size:
                (length,) = _LENGTH.unpack_from(data, start)
                if length > (FRAME_BYTES if self.is_established else GREETING_BYTES):
                    self._fail(LinkError(f"it sent a frame of {length} bytes"))
                    return
                end += length
            if end > size:
                self._pieces.append(data[start:])
                self._missing = end - size
                return
            body, start = memoryview(data)[start + _HEAD : end], end
            if not self.is_established:
                self._shake(bytes(body))
                continue
            try:
                letters = _decode(body)
            except (DecodeError, UnicodeDecodeError, RecursionError) as error:
                self._fail(LinkError(f"it sent a malformed frame: {error}"))
                return
            self._owner.received(letters)

    def connection_lost(self, error: Exception | None) -> None:
        if self.dialled and not self.is_established:
            self._fail(GreetingRefused("it closed the link instead of answering the greeting"))
        else:
            self._fail(error or ConnectionResetError("it closed the link"))

    def abort(self) -> None:
        if not self.closed:
            self.closed = True
            if self._timer is not None:
                self._timer.cancel()
                self.transport.abort()

    def _fail(self, error: Exception) -> None:
        if not self.closed:
            self.abort()
            self._owner.lost(self, error)

    def _shake(self, body: bytes) -> None:
        try:
            self._step(body)
        except LinkError as error:
            self._fail(error)

    def _on_greeting(self, body: bytes) -> None:
        credentials = self._owner.credentials
        self.theirs = handshake.decode(body, credentials)
        self.urgent = self.theirs.urgent
        ours = self._greeting(self.theirs.actor)
        self._said, self._step = body + ours, self._on_proof
        self._say(handshake.proof(credentials, "listener", self._said) + ours)

    def _on_answer(self, body: bytes) -> None:
        credentials, theirs = self._owner.credentials, body[PROOF_BYTES:]
        self.theirs = handshake.decode(theirs, credentials)
        said = self._said + theirs
        handshake.check(body[:PROOF_BYTES], handshake.proof(credentials, "listener", said))
        if self.expected not in (None, self.theirs.actor):
            raise LinkError("another actor listens there now")
        self._say(handshake.proof(credentials, "dialler", said))
        self._establish()

    def _on_proof(self, body: bytes) -> None:
        handshake.check(body, handshake.proof(self._owner.credentials, "dialler", self._said))
        self._establish()

    def _establish(self) -> None:
        assert self._timer is not None
        self._timer.cancel()
        self.is_established = True
        self._owner.established(self)

    def _greeting(self, actor: Address | None) -> bytes:
        owner = self._owner
        cluster, breaks = owner.credentials.cluster, owner.breaks_with(actor)
        return handshake.encode(Greeting(cluster, owner.actor, self.urgent, breaks, os.urandom(16)))

    def _say(self, body: bytes) -> None:
        self.transport.write(_LENGTH.pack(len(body)) + body)


def _watch_for_silence(sock: socket.socket, silence_s: float) -> None:
    """Have the kernel break a TCP link whose other end has vanished, whether busy or idle."""
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_USER_TIMEOUT": int(silence_s * 1000),
        "TCP_KEEPIDLE": max(1, int(silence_s / 2)),
        "TCP_KEEPINTVL": 1,
    }
    for name, value in options.items():
        if hasattr(socket, name):  # Linux has them all
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
