"""Tracks which nodes are alive, from their heartbeats.

None of this is replicated. Followers get the heartbeats too, so a new leader already knows.
"""

from collections.abc import Iterable
from math import inf
from typing import Literal

from jetray.meta.limits import Limits
from jetray.meta.wire import NODE_HEARTBEAT_S, NodeHeartbeat, NodeLoad
from jetray.replica.machine import ReplicaContext

Health = Literal["online", "offline", "lost"]


class NodeLiveness:
    """One meta replica's view of each node: its last heartbeat, and whether it is online."""

    def __init__(self, replica: ReplicaContext, limits: Limits) -> None:
        self.heartbeats: dict[str, NodeHeartbeat] = {}
        self._replica = replica
        self._limits = limits
        self._started_s = replica.now.mono_s
        # By this time, every working node has sent a heartbeat.
        self.warmed_up_s = self._started_s + 1.5 * NODE_HEARTBEAT_S
        self._last_heartbeat_s: dict[str, float] = {}
        self._disconnected: set[str] = set()

    def on_heartbeat(self, heartbeat: NodeHeartbeat) -> None:
        node = heartbeat.node.id
        self.heartbeats[node] = heartbeat
        self._last_heartbeat_s[node] = self._replica.now.mono_s
        self._disconnected.discard(node)

    def on_link_changed(self, node: str, up: bool) -> None:
        if up:
            self._disconnected.discard(node)
        else:
            self._disconnected.add(node)

    def is_warmed_up(self, nodes: Iterable[str]) -> bool:
        """Whether silence can be trusted: these nodes have all reported, or have had time to."""
        return self._replica.now.mono_s >= self.warmed_up_s or self.heartbeats.keys() >= set(nodes)

    def load(self, node: str) -> NodeLoad:
        return self.heartbeats[node].load if node in self.heartbeats else NodeLoad()

    def online(self, node: str) -> bool:
        silent_s = self._replica.now.mono_s - self._last_heartbeat_s.get(node, -inf)
        return silent_s < self._limits.offline_s and node not in self._disconnected

    def silent_s(self, node: str) -> float:
        """Return the time since a node's last heartbeat, or else since this replica started."""
        return self._replica.now.mono_s - self._last_heartbeat_s.get(node, self._started_s)

    def health(self, node: str, name: str) -> Health:
        """A silent node is lost after the grace period, or once another has taken its name."""
        if self.online(node):
            return "online"
        overdue = self.silent_s(node) >= self._limits.node_grace_s
        return "lost" if overdue or self.replaced(node, name) else "offline"

    def replaced(self, node: str, name: str) -> bool:
        """Whether a node is silent and a working node has its name, as after a change of disk."""
        return self.silent_s(node) >= self._limits.offline_s and any(
            heartbeat.node.name == name and self.online(other)
            for other, heartbeat in self.heartbeats.items()
        )
