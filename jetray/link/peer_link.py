"""The link to one other actor: a data lane and an urgent lane, which break together.

A connection carries envelopes both ways. If both sides dial at once a lane has two connections, and
each side keeps writing to the first that it had, so order holds. A side that breaks the link drops
every connection, and greets with a higher `generation` from then on. That tells the other side,
which may not have noticed yet, to drop the old connections too, so that their envelopes cannot
arrive after newer ones.
"""

import asyncio
from collections.abc import Callable

from jetray.link.connection import LinkConnection
from jetray.link.frames import encode_frame
from jetray.link.limits import REDIAL_MIN_S
from jetray.wire.envelope import Address, Envelope


class Lane:
    """One ordered queue of envelopes to an actor, and the connection that it writes to.

    `LinkTransport.send` adds to `envelopes` and `size_bytes` itself, to save a call per envelope.
    """

    __slots__ = ("envelopes", "frames", "link", "size_bytes", "urgent", "writer")

    def __init__(self, link: "PeerLink", urgent: bool) -> None:
        self.link = link
        self.urgent = urgent
        self.writer: LinkConnection | None = None
        self.envelopes: list[Envelope] = []
        self.size_bytes = 0  # of `envelopes`
        self.frames = bytearray()  # waiting for a connection

    def write(self) -> int:
        """Write the queued envelopes as one frame. Return how many bytes are now unsent."""
        data = encode_frame(self.envelopes)
        self.envelopes, self.size_bytes = [], 0
        if self.writer is None:
            self.frames += data
            return len(self.frames)
        transport = self.writer.transport
        if not transport.is_closing():
            transport.write(data)
        return transport.get_write_buffer_size()

    def attach(self, connection: LinkConnection) -> None:
        """Write to this connection from now on, unless the lane already has one."""
        if self.writer is None:
            self.writer = connection
            if self.frames:
                connection.transport.write(self.frames)
                self.frames = bytearray()

    def detach(self, connection: LinkConnection) -> None:
        if self.writer is connection:
            self.writer = None

    def clear(self) -> None:
        self.writer, self.envelopes, self.size_bytes, self.frames = None, [], 0, bytearray()


class PeerLink:
    """The lanes and connections to one other actor, and the timer that redials it."""

    def __init__(self, actor: Address, generation: int) -> None:
        self.actor = actor
        self.lanes = (Lane(self, False), Lane(self, True))
        self.connections: list[LinkConnection] = []
        self.generation = generation
        self.redial: asyncio.TimerHandle | None = None
        self._redial_s = REDIAL_MIN_S

    @property
    def up(self) -> bool:
        return bool(self.connections)

    def add(self, connection: LinkConnection) -> bool:
        """Add a connection, and drop those of earlier generations. Return whether any were."""
        generation = connection.peer_greeting.generation
        older = [each for each in self.connections if each.peer_greeting.generation < generation]
        for each in older:
            each.abort()
            self.connections.remove(each)
            for lane in self.lanes:
                lane.detach(each)
        self.connections.append(connection)
        self.lanes[connection.urgent].attach(connection)
        self._redial_s = REDIAL_MIN_S
        self.cancel_redial()
        return bool(older)

    def schedule_redial(self, redial: Callable[["PeerLink"], None], max_s: float) -> None:
        """Have `redial` called after a pause, which doubles with each attempt up to `max_s`."""
        self.redial = asyncio.get_running_loop().call_later(self._redial_s, redial, self)
        self._redial_s = min(2 * self._redial_s, max_s)

    def disconnect(self, generation: int) -> None:
        """Drop every connection and all that is queued, and greet with `generation` from now on."""
        self.generation = generation
        for connection in self.connections:
            connection.abort()
        self.connections.clear()
        for lane in self.lanes:
            lane.clear()
        self.cancel_redial()

    def cancel_redial(self) -> None:
        if self.redial is not None:
            self.redial.cancel()
            self.redial = None
