"""An actor's post office: letters in and out over sockets, a loop turn at a time."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from jetray.link import tls
from jetray.link.connection import Connection
from jetray.link.directory import Directory, Endpoint, Update
from jetray.link.handshake import Credentials, LinkError
from jetray.link.held import Held
from jetray.link.limits import (
    LETTER_BYTES,
    LETTER_OVERHEAD_BYTES,
    REDIAL_MIN_S,
    SEAL_BYTES,
    STRANGERS,
    Limits,
)
from jetray.link.neighbour import Lane, Neighbour
from jetray.protocol.letters import Address, Letter

_log = logging.getLogger(__name__)
_DEFAULT_LIMITS = Limits()


class Listener(Protocol):
    """What an actor gives its post. None of these is ever called from within `send`."""

    def deliver(self, letter: Letter) -> None: ...

    def link_changed(self, actor: Address, up: bool) -> None:
        """Down means that letters to or from the actor may have been lost. It may repeat."""

    def directory_changed(self) -> None: ...

    def flush(self) -> None:
        """Ends each loop turn that had any of the above, a `send` or a `wake`."""


class LinkPost:
    """A `Post` over sockets. It must be made, and used, on a running loop."""

    def __init__(
        self,
        actor: Address,
        credentials: Credentials,
        listener: Listener,
        limits: Limits = _DEFAULT_LIMITS,
    ) -> None:
        self.actor = actor
        self.credentials = credentials
        self.limits = limits
        self.listener = listener
        self.directory = Directory()
        self.endpoint = Endpoint()
        self._loop = asyncio.get_running_loop()
        self._servers: list[asyncio.Server] = []
        self._neighbours: dict[Address, Neighbour] = {}
        self._routes: dict[Address, Neighbour] = {}  # a cache, emptied by any change
        self._handshakes: dict[Connection, asyncio.Future[Exception | None] | None] = {}
        self._held = Held(limits)
        self._own: list[Letter] = []
        self._due: list[Lane] = []
        self._overflowed: list[Neighbour] = []
        self._secure = self._tls_options(listening=False)
        self._breaks = 0
        self._awake = False
        self._closed = False

    async def listen(self, host: str, port: int, path: str) -> None:
        """Take links at a TCP port, or at any if it is 0, and at a Unix socket."""
        secure = self._tls_options(listening=True)
        self._servers.append(await self._loop.create_server(self._accept, host, port, **secure))
        port = self._servers[0].sockets[0].getsockname()[1]
        self._servers.append(await self._loop.create_unix_server(self._accept, path))
        self.endpoint = Endpoint(host, port, path)

    async def meet(self, endpoint: Endpoint) -> Address:
        """Link to whichever actor listens there, by its path if it has one. Raises `OSError`."""
        connection = Connection(self, False)
        await self._connect(connection, endpoint, by_path=bool(endpoint.path))
        return connection.theirs.actor

    async def drain(self) -> None:
        """Returns once this turn's letters have been offered to their sockets."""
        self.wake()
        await asyncio.sleep(0)
        await asyncio.sleep(0)  # uvloop writes after the turn's last callback

    def close(self) -> None:
        """Drop every link at once. The listener hears nothing more."""
        if self._closed:
            return
        self._closed = True
        for server in self._servers:
            server.close()
        if self.endpoint.path:
            Path(self.endpoint.path).unlink(missing_ok=True)
        for connection in list(self._handshakes):
            connection.abort()
            self._settle(connection, ConnectionAbortedError("the post is closed"))
        for neighbour in self._neighbours.values():
            neighbour.sever()
        self._held.clear()

    # Post

    def send(self, letter: Letter, urgent: bool = False) -> None:
        size_bytes = len(letter.data)
        if size_bytes > LETTER_BYTES:
            raise ValueError(f"a letter of {size_bytes} bytes is over the limit of {LETTER_BYTES}")
        if not self._awake:
            self.wake()
        neighbour = self._routes.get(letter.to) or self._route(letter, urgent)
        if neighbour is None:
            return
        lane = neighbour.lanes[urgent]
        if not lane.letters:
            self._due.append(lane)
        lane.letters.append(letter)
        lane.size_bytes += size_bytes + LETTER_OVERHEAD_BYTES
        if lane.size_bytes > SEAL_BYTES:
            self._write(lane)

    def push(self) -> None:
        due, self._due = self._due, []
        for lane in due:
            if lane.letters:
                self._write(lane)

    def locate(self, address: Address) -> Address | None:
        if address == self.actor or address in self._neighbours:
            return address
        return self.directory.locate(address)

    def nodes_of(self, box: str) -> Sequence[str]:
        return self.directory.nodes_of(box)

    def gateways(self) -> Sequence[Address]:
        return self.directory.gateways

    def name_of(self, node: str) -> str:
        record = self.directory.nodes.get(node)
        return node if record is None else record.name

    # For shells

    def wake(self) -> None:
        """Have the listener, and then the sockets, flushed at the end of this loop turn."""
        if not self._awake:
            self._awake = True
            self._loop.call_soon(self._end_turn)

    def is_up(self, actor: Address) -> bool:
        neighbour = self._neighbours.get(actor)
        return actor == self.actor or (neighbour is not None and neighbour.up)

    def update(self, update: Update) -> None:
        self._directory_changed(self.directory.apply(update))

    def forget(self, node: str) -> None:
        self._directory_changed(self.directory.forget(node))

    # For connections

    def breaks_with(self, actor: Address | None) -> int:
        neighbour = self._neighbours.get(actor) if actor else None
        return self._breaks if neighbour is None else neighbour.breaks

    def established(self, connection: Connection) -> None:
        self._settle(connection, None)
        actor, breaks = connection.theirs.actor, connection.theirs.breaks
        if actor == self.actor:
            connection.abort()
            return
        neighbour = self._neighbour(actor)
        if any(each.theirs.breaks > breaks for each in neighbour.connections):
            connection.abort()
            self._break(neighbour)
            return
        was_up, lost = neighbour.up, neighbour.drop_older(breaks)
        neighbour.connections.append(connection)
        neighbour.lanes[connection.urgent].attach(connection)
        neighbour.up, neighbour.redial_s = True, REDIAL_MIN_S
        neighbour.stop_redial()
        for lane in neighbour.lanes:
            if lane.frames:
                self._dial(lane)
        self._release_held()
        self.wake()
        if lost:
            self.listener.link_changed(actor, False)
        if lost or not was_up:
            self.listener.link_changed(actor, True)

    def received(self, letters: list[Letter]) -> None:
        if not self._awake:
            self.wake()
        for letter in letters:
            self.listener.deliver(letter)

    def lost(self, connection: Connection, error: Exception) -> None:
        if isinstance(error, LinkError) and connection.expected is None:
            source = connection.transport.get_extra_info("peername")
            _log.warning("refused a link with %s: %s", source or "a local process", error)
        if connection.is_established:
            self._break(self._neighbours[connection.theirs.actor])
        else:
            self._settle(connection, error)

    def _end_turn(self) -> None:
        if self._closed:
            return
        if self._own:
            letters, self._own = self._own, []
            self.received(letters)
        self.listener.flush()
        self._awake = False
        self.push()
        while self._overflowed:
            neighbour = self._overflowed.pop()
            _log.warning("breaking the link to %s, which is too far behind", neighbour.actor.box)
            self._break(neighbour)
        if self._own:
            self.wake()

    def _write(self, lane: Lane) -> None:
        if self._closed:
            return
        if lane.write() > self.limits.queue_bytes and lane.neighbour not in self._overflowed:
            self._overflowed.append(lane.neighbour)
        elif lane.writer is None and lane.neighbour.redial is None:
            self._dial(lane)

    def _route(self, letter: Letter, urgent: bool) -> Neighbour | None:
        actor = self.locate(letter.to)
        if actor is None:
            self._held.add(letter, urgent)
            return None
        if actor == self.actor:
            self._own.append(letter)
            return None
        neighbour = self._neighbour(actor)
        if "/" not in letter.to.box:  # there is no bound on those
            self._routes[letter.to] = neighbour
        return neighbour

    def _neighbour(self, actor: Address) -> Neighbour:
        if actor not in self._neighbours:
            self._neighbours[actor] = Neighbour(actor)
            self._neighbours[actor].breaks = self._breaks
        return self._neighbours[actor]

    def _release_held(self) -> None:
        for letter, urgent in self._held.release(self.locate):
            self.send(letter, urgent)

    def _directory_changed(self, ended: list[Address]) -> None:
        self._routes.clear()
        self.wake()
        # One that is still linked may have last words on their way. Its link will break by itself.
        for actor in ended:
            if actor in self._neighbours and not self._neighbours[actor].up:
                self._break(self._neighbours[actor])
        self._release_held()
        self.listener.directory_changed()

    def _tls_options(self, listening: bool) -> dict[str, Any]:
        if not self.credentials.certificate:
            return {}
        context = tls.context(self.credentials.certificate, listening)
        return {"ssl": context, "ssl_handshake_timeout": self.limits.dial_s}

    def _accept(self) -> Connection:
        if len(self._handshakes) >= STRANGERS:
            oldest = next(iter(self._handshakes))
            oldest.abort()
            self._settle(oldest, ConnectionAbortedError("too many handshakes at once"))
        connection = Connection(self)
        self._handshakes[connection] = None
        return connection

    def _settle(self, connection: Connection, error: Exception | None) -> None:
        outcome = self._handshakes.pop(connection, None)
        if outcome is not None and not outcome.done():
            outcome.set_result(error)

    async def _connect(self, connection: Connection, endpoint: Endpoint, by_path: bool) -> None:
        outcome = self._handshakes[connection] = self._loop.create_future()
        try:
            async with asyncio.timeout(self.limits.dial_s):
                if by_path:
                    await self._loop.create_unix_connection(lambda: connection, endpoint.path)
                else:
                    host, port = endpoint.host, endpoint.port
                    await self._loop.create_connection(
                        lambda: connection, host, port, **self._secure
                    )
                if error := await outcome:
                    raise error
        finally:
            if not connection.is_established:
                connection.abort()
                self._handshakes.pop(connection, None)

    def _dial(self, lane: Lane) -> None:
        if lane.dial is None:
            lane.dial = self._loop.create_task(self._reach(lane))

    async def _reach(self, lane: Lane) -> None:
        actor = lane.neighbour.actor
        record = self.directory.actor(actor)
        if record is not None:
            with suppress(OSError):
                connection = Connection(self, lane.urgent, actor)
                await self._connect(connection, record.endpoint, actor.node == self.actor.node)
        lane.dial = None
        if lane.writer is not None or self._closed:
            return
        if record is None and lane.neighbour.up:
            self._share_lane(lane)
        else:
            self._break(lane.neighbour)

    def _share_lane(self, lane: Lane) -> None:
        """It dialled this actor, and the directory does not say how to dial back."""
        lane.attach(lane.neighbour.connections[0])

    def _break(self, neighbour: Neighbour) -> None:
        actor = neighbour.actor
        neighbour.sever()
        self._breaks = neighbour.breaks = self._breaks + 1
        if self.directory.actor(actor) is None:
            self._neighbours.pop(actor, None)
            self._routes.clear()
        else:
            neighbour.redial = self._loop.call_later(neighbour.redial_s, self._redial, neighbour)
            neighbour.redial_s = min(2 * neighbour.redial_s, self.limits.redial_max_s)
        self.wake()
        self.listener.link_changed(actor, False)

    def _redial(self, neighbour: Neighbour) -> None:
        neighbour.redial = None
        for lane in neighbour.lanes:
            if lane.frames or not lane.urgent:
                self._dial(lane)
