"""The `Transport` of a real actor: envelopes in and out over sockets.

The envelopes that are queued on a lane leave as one frame: at the end of the loop turn, or earlier
at `send_queued` or once they pass `FRAME_TARGET_BYTES`. Whenever envelopes to or from an actor may
have been lost, the listener is told that its link is down.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any, Protocol

from jetray.link import tls
from jetray.link.connection import ConnectionOwner, LinkConnection
from jetray.link.directory import Directory, DirectoryUpdate, Endpoint
from jetray.link.handshake import Credentials, LinkError
from jetray.link.limits import (
    ENVELOPE_BYTES,
    ENVELOPE_OVERHEAD_BYTES,
    FRAME_TARGET_BYTES,
    MAX_HANDSHAKES,
    Limits,
)
from jetray.link.peer_link import Lane, PeerLink
from jetray.link.unroutable_queue import UnroutableQueue
from jetray.wire.envelope import Address, Envelope, Transport

_log = logging.getLogger(__name__)
_DEFAULT_LIMITS = Limits()


class TransportListener(Protocol):
    """The actor's callbacks for its transport. None is ever called from within `send`."""

    def deliver(self, envelope: Envelope) -> None: ...

    def on_link_changed(self, actor: Address, up: bool) -> None:
        """Handle a link going up or down. Down means envelopes may be lost, and may repeat."""

    def on_directory_changed(self) -> None: ...

    def flush(self) -> None:
        """End a loop turn that had any of the above, a `send` or a `schedule_flush`."""


class LinkTransport(Transport, ConnectionOwner):
    """A `Transport` over sockets. It must be made, and used, on a running loop."""

    def __init__(
        self,
        actor: Address,
        credentials: Credentials,
        listener: TransportListener,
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
        self._links: dict[Address, PeerLink] = {}
        self._link_cache: dict[Address, PeerLink] = {}  # by mailbox; emptied by any change
        self._dials: dict[Lane, asyncio.Task[None]] = {}
        self._handshakes: dict[LinkConnection, asyncio.Future[Exception | None] | None] = {}
        self._unroutable = UnroutableQueue(limits)
        self._loopback: list[Envelope] = []  # from this actor to itself
        self._dirty_lanes: list[Lane] = []
        self._overflowed: list[PeerLink] = []
        self._dial_tls = self._tls_options(listening=False)
        self._generation = 0
        self.flush_on_traffic = True  # if not, a `deliver` or a `send` alone causes no `flush`
        self._flush_due = False
        self._end_scheduled = False
        self._closed = False
        # Reused, so that a loop turn needs no new bound method and no copy of the context.
        self._turn_ender, self._context = self._end_turn, copy_context()

    async def listen(self, host: str, port: int, path: str) -> None:
        """Accept links at a TCP port, or at any if it is 0, and at a Unix socket."""
        secure = self._tls_options(listening=True)
        self._servers.append(await self._loop.create_server(self._accept, host, port, **secure))
        server: Any = self._servers[0]  # uvloop's `sockets` is a list, where the types say tuple
        port = server.sockets[0].getsockname()[1]
        self._servers.append(await self._loop.create_unix_server(self._accept, path))
        self.endpoint = Endpoint(host, port, path)

    async def connect(self, endpoint: Endpoint) -> Address:
        """Link to the actor at an endpoint, by its path if it has one, or raise `OSError`."""
        connection = LinkConnection(self, False)
        await self._connect(connection, endpoint, by_path=bool(endpoint.path))
        return connection.peer_greeting.actor

    async def drain(self) -> None:
        """Wait until this turn's envelopes have been offered to their sockets."""
        self.schedule_flush()
        await asyncio.sleep(0)
        await asyncio.sleep(0)  # uvloop writes after the turn's last callback

    def close(self) -> None:
        """Drop every link at once. The listener is not called again."""
        if self._closed:
            return
        self._closed = True
        for server in self._servers:
            server.close()
        if self.endpoint.path:
            Path(self.endpoint.path).unlink(missing_ok=True)
        for connection in list(self._handshakes):
            connection.abort()
            self._finish_handshake(connection, ConnectionAbortedError("the transport is closed"))
        for link in self._links.values():
            self._disconnect(link)
        self._unroutable.clear()

    # The `Transport` protocol.

    def send(self, envelope: Envelope, urgent: bool = False) -> None:
        size_bytes = len(envelope.data)
        if size_bytes > ENVELOPE_BYTES:
            raise ValueError(f"{size_bytes} bytes of data are over the limit of {ENVELOPE_BYTES}")
        self._flush_due |= self.flush_on_traffic
        self._schedule_end()
        link = self._link_cache.get(envelope.to) or self._route(envelope, urgent)
        if link is None:
            return
        lane = link.lanes[urgent]
        if not lane.envelopes:
            self._dirty_lanes.append(lane)
        lane.envelopes.append(envelope)
        lane.size_bytes += size_bytes + ENVELOPE_OVERHEAD_BYTES
        if lane.size_bytes > FRAME_TARGET_BYTES:
            self._write(lane)

    def send_queued(self) -> None:
        due, self._dirty_lanes = self._dirty_lanes, []
        for lane in due:
            if lane.envelopes:
                self._write(lane)

    def locate(self, address: Address) -> Address | None:
        if address == self.actor or address in self._links:
            return address
        return self.directory.locate(address)

    def nodes_of(self, mailbox: str) -> Sequence[str]:
        return self.directory.nodes_of(mailbox)

    def gateways(self) -> Sequence[Address]:
        return self.directory.gateways

    def node_name(self, node: str) -> str:
        record = self.directory.nodes.get(node)
        return node if record is None else record.name

    # For the actor.

    def schedule_flush(self) -> None:
        """Have the listener, and then the sockets, flushed at the end of this loop turn."""
        self._flush_due = True
        self._schedule_end()

    def is_up(self, actor: Address) -> bool:
        link = self._links.get(actor)
        return actor == self.actor or (link is not None and link.up)

    def update_directory(self, update: DirectoryUpdate) -> None:
        self._directory_changed(self.directory.apply(update))

    def remove_node(self, node: str) -> None:
        self._directory_changed(self.directory.remove_node(node))

    # For connections.

    def generation_for(self, actor: Address | None) -> int:
        link = self._links.get(actor) if actor else None
        return self._generation if link is None else link.generation

    def on_established(self, connection: LinkConnection) -> None:
        self._finish_handshake(connection, None)
        actor, generation = connection.peer_greeting.actor, connection.peer_greeting.generation
        if actor == self.actor:
            connection.abort()
            return
        link = self._link_to(actor)
        if any(each.peer_greeting.generation > generation for each in link.connections):
            connection.abort()
            self._break_link(link)
            return
        was_up, lost = link.up, link.add(connection)
        for lane in link.lanes:
            if lane.frames:
                self._dial(lane)
        self._send_routable()
        self.schedule_flush()
        if lost:
            self.listener.on_link_changed(actor, False)
        if lost or not was_up:
            self.listener.on_link_changed(actor, True)

    def on_received(self, envelopes: list[Envelope]) -> None:
        if self.flush_on_traffic:
            self.schedule_flush()
        for envelope in envelopes:
            self.listener.deliver(envelope)

    def on_lost(self, connection: LinkConnection, error: Exception) -> None:
        if isinstance(error, LinkError) and connection.expected_actor is None:
            source = connection.transport.get_extra_info("peername")
            _log.warning("refused a link with %s: %s", source or "a local process", error)
        if connection.is_established:
            self._break_link(self._links[connection.peer_greeting.actor])
        else:
            self._finish_handshake(connection, error)

    def _schedule_end(self) -> None:
        if not self._end_scheduled:
            self._end_scheduled = True
            self._loop.call_soon(self._turn_ender, context=self._context)

    def _end_turn(self) -> None:
        if self._closed:
            return
        if self._loopback:
            envelopes, self._loopback = self._loopback, []
            self.on_received(envelopes)
        if self._flush_due:
            self.listener.flush()
        self._flush_due = self._end_scheduled = False
        self.send_queued()
        while self._overflowed:
            link = self._overflowed.pop()
            _log.warning("breaking the link to %s, which is too far behind", link.actor.mailbox)
            self._break_link(link)
        if self._loopback:
            self.schedule_flush()

    def _write(self, lane: Lane) -> None:
        if self._closed:
            return
        if lane.write() > self.limits.queue_bytes and lane.link not in self._overflowed:
            self._overflowed.append(lane.link)
        elif lane.writer is None and lane.link.redial is None:
            self._dial(lane)

    def _route(self, envelope: Envelope, urgent: bool) -> PeerLink | None:
        """Return an envelope's link, or queue the envelope if it is local or unroutable."""
        actor = self.locate(envelope.to)
        if actor is None:
            self._unroutable.add(envelope, urgent)
            return None
        if actor == self.actor:
            self._loopback.append(envelope)
            return None
        link = self._link_to(actor)
        if "/" not in envelope.to.mailbox:  # child mailboxes are unbounded, so are not cached
            self._link_cache[envelope.to] = link
        return link

    def _link_to(self, actor: Address) -> PeerLink:
        if actor not in self._links:
            self._links[actor] = PeerLink(actor, self._generation)
        return self._links[actor]

    def _send_routable(self) -> None:
        for envelope, urgent in self._unroutable.pop_routable(self.locate):
            self.send(envelope, urgent)

    def _directory_changed(self, ended: list[Address]) -> None:
        self._link_cache.clear()
        self.schedule_flush()
        # An actor that is still linked may have envelopes in flight. Its link will break by itself.
        for actor in ended:
            if actor in self._links and not self._links[actor].up:
                self._break_link(self._links[actor])
        self._send_routable()
        self.listener.on_directory_changed()

    def _tls_options(self, listening: bool) -> dict[str, Any]:
        if not self.credentials.certificate:
            return {}
        context = tls.context(self.credentials.certificate, listening)
        return {"ssl": context, "ssl_handshake_timeout": self.limits.dial_s}

    def _accept(self) -> LinkConnection:
        if len(self._handshakes) >= MAX_HANDSHAKES:
            oldest = next(iter(self._handshakes))
            oldest.abort()
            self._finish_handshake(oldest, ConnectionAbortedError("too many handshakes at once"))
        connection = LinkConnection(self)
        self._handshakes[connection] = None
        return connection

    def _finish_handshake(self, connection: LinkConnection, error: Exception | None) -> None:
        outcome = self._handshakes.pop(connection, None)
        if outcome is not None and not outcome.done():
            outcome.set_result(error)

    async def _connect(self, connection: LinkConnection, endpoint: Endpoint, by_path: bool) -> None:
        outcome = self._handshakes[connection] = self._loop.create_future()
        loop, host, port = self._loop, endpoint.host, endpoint.port
        try:
            async with asyncio.timeout(self.limits.dial_s):
                if by_path:
                    await loop.create_unix_connection(lambda: connection, endpoint.path)
                else:
                    await loop.create_connection(lambda: connection, host, port, **self._dial_tls)
                if error := await outcome:
                    raise error
        finally:
            if not connection.is_established:
                connection.abort()
                self._handshakes.pop(connection, None)

    def _dial(self, lane: Lane) -> None:
        if lane not in self._dials:
            self._dials[lane] = self._loop.create_task(self._connect_lane(lane))

    async def _connect_lane(self, lane: Lane) -> None:
        actor = lane.link.actor
        record = self.directory.actor(actor)
        if record is not None:
            with suppress(OSError):
                connection = LinkConnection(self, lane.urgent, actor)
                await self._connect(connection, record.endpoint, actor.node == self.actor.node)
        self._dials.pop(lane, None)
        if lane.writer is not None or self._closed:
            return
        if record is None and lane.link.up:
            # The directory does not say how to dial this actor, so share the connection it made.
            lane.attach(lane.link.connections[0])
        else:
            self._break_link(lane.link)

    def _disconnect(self, link: PeerLink) -> None:
        for lane in link.lanes:
            if dial := self._dials.pop(lane, None):
                dial.cancel()
        link.disconnect(self._generation)

    def _break_link(self, link: PeerLink) -> None:
        """Drop a link's connections and queues, schedule a redial, and tell the listener."""
        actor = link.actor
        self._generation += 1
        self._disconnect(link)
        if self.directory.actor(actor) is None:
            self._links.pop(actor, None)
            self._link_cache.clear()
        else:
            link.schedule_redial(self._redial, self.limits.redial_max_s)
        self.schedule_flush()
        self.listener.on_link_changed(actor, False)

    def _redial(self, link: PeerLink) -> None:
        link.cancel_redial()
        for lane in link.lanes:
            if lane.frames or not lane.urgent:
                self._dial(lane)
