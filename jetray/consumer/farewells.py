"""Tells clients whose pulls were cut off by a change of leader, once they can ask again.

Clients ask again at once, and some wait a long time if nobody answers. So the word comes from the
new leader, after its route. Only if none appears does it come from whoever has the list.
"""

from collections.abc import Iterable
from math import inf

from jetray.consumer.limits import FAREWELL_WAIT_S
from jetray.consumer.outbox import Outbox
from jetray.protocol.letters import Address
from jetray.replica.machine import Port
from jetray.stream.feed_letters import Bequest

Inbox = tuple[Address, bytes]  # a gateway, and a reply subject

_NEXT_TURN_S = 1e-6


class Farewells:
    def __init__(self, port: Port, account: str) -> None:
        self.due_s = inf
        self._port = port
        self._account = account
        self._inboxes: list[Inbox] = []

    def add(self, inboxes: Iterable[Inbox]) -> None:
        self._inboxes += inboxes
        self._by(self._port.now.mono_s + FAREWELL_WAIT_S)

    def pass_on(self) -> None:
        """To the leader, if it is known and is another replica."""
        port, leader = self._port, self._port.leader
        if self._inboxes and leader is not None and leader != port.address.node:
            port.tell(Address(leader, port.address.box), Bequest(self._inboxes))
            self._inboxes, self.due_s = [], inf

    def hasten(self) -> None:
        """This replica serves, and its route goes out at the end of this loop turn."""
        self._by(self._port.now.mono_s + _NEXT_TURN_S)

    def send(self, status: bytes) -> None:
        outbox = Outbox(self._account)
        for gateway, inbox in self._inboxes:
            outbox.status(gateway, inbox, status)
        outbox.send(self._port)
        self._inboxes, self.due_s = [], inf

    def _by(self, at_s: float) -> None:
        if self._inboxes:
            self.due_s = min(self.due_s, at_s)
            self._port.wake(self.due_s)
