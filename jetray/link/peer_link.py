"""The link to one other actor: a data lane and an urgent lane, which break together.

A connection carries envelopes both ways. If both sides dial at once a lane has two connections, and
each side keeps writing to the first that it had, so order holds. A side that breaks the link drops
every connection, and greets with a higher `generation` from then on. That tells the other side,
which may not have noticed yet, to drop the old connections too, so that their envelopes cannot
arrive after newer ones.
"""

import asyncio

from jetray.link.connection import LinkConnection, encode_frame
from jetray.link.limits import REDIAL_MIN_S
from jetray.wire.envelope import Address, Envelope


class Lane:
    """One ordered queue of envelopes to an actor, and the connection that it writes to."""

    __slots__ = ("dial", "envelopes", "frames", "link", "size_bytes", "urgent", "writer")

    def __init__(self, link: "PeerLink", urgent: bool) -> None:
        self.link = link
        self.urgent = urgent
        self.writer: LinkConnection | None = None
        self.dial: asyncio.Task[None] | None = None
        self.envelopes: list[Envelope] = []
        self.size_bytes = 0  # of `letters`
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

    def clear(self) -> None:
        if self.dial is not None:
            self.dial.cancel()
        self.writer = self.dial = None
        self.envelopes, self.size_bytes, self.frames = [], 0, bytearray()


class PeerLink:
    """The lanes and connections to one other actor, and the timer that redials it."""

    def __init__(self, actor: Address) -> None:
        self.actor = actor
        self.lanes = (Lane(self, False), Lane(self, True))
        self.connections: list[LinkConnection] = []
        self.up = False
        self.generation = 0
        self.redial: asyncio.TimerHandle | None = None
        self.redial_s = REDIAL_MIN_S

    def drop_older(self, generation: int) -> bool:
        """Drop the connections of earlier generations. Return whether there were any."""
        older = [each for each in self.connections if each.peer_greeting.generation < generation]
        for connection in older:
            connection.abort()
            self.connections.remove(connection)
            for lane in self.lanes:
                if lane.writer is connection:
                    lane.writer = None
        return bool(older)

    def disconnect(self) -> None:
        self.up = False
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
