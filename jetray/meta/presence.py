"""Which nodes one meta replica hears from. Followers listen too, so a new leader already knows."""

from collections.abc import Iterable
from math import inf
from typing import Literal

from jetray.meta.letters import HELLO_S, Hello, Load
from jetray.meta.limits import Limits
from jetray.replica.machine import Port

Health = Literal["online", "offline", "lost"]


class Presence:
    def __init__(self, port: Port, limits: Limits) -> None:
        self.hellos: dict[str, Hello] = {}
        self._port = port
        self._limits = limits
        self._since_s = port.now.mono_s
        self.informed_s = self._since_s + 1.5 * HELLO_S  # by then, every working node has spoken
        self._heard_s: dict[str, float] = {}
        self._cut: set[str] = set()

    def heard(self, hello: Hello) -> None:
        node = hello.node.id
        self.hellos[node] = hello
        self._heard_s[node] = self._port.now.mono_s
        self._cut.discard(node)

    def link_changed(self, node: str, up: bool) -> None:
        if up:
            self._cut.discard(node)
        else:
            self._cut.add(node)

    def informed(self, nodes: Iterable[str]) -> bool:
        """False while a node may be silent only because this replica has just started."""
        return self._port.now.mono_s >= self.informed_s or all(n in self.hellos for n in nodes)

    def load(self, node: str) -> Load:
        return self.hellos[node].load if node in self.hellos else Load()

    def online(self, node: str) -> bool:
        silent_s = self._port.now.mono_s - self._heard_s.get(node, -inf)
        return silent_s < self._limits.offline_s and node not in self._cut

    def silent_s(self, node: str) -> float:
        """At least so long: a replica knows nothing of the time before it started."""
        return self._port.now.mono_s - self._heard_s.get(node, self._since_s)

    def health(self, node: str, name: str) -> Health:
        """A silent node is lost after the grace period, or once another has taken its name."""
        if self.online(node):
            return "online"
        overdue = self.silent_s(node) >= self._limits.node_grace_s
        return "lost" if overdue or self.replaced(node, name) else "offline"

    def replaced(self, node: str, name: str) -> bool:
        """Whether it is silent, and a working node has its name: its host has a new disk."""
        return self.silent_s(node) >= self._limits.offline_s and any(
            hello.node.name == name and self.online(other) for other, hello in self.hellos.items()
        )
