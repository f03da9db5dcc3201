"""Chooses nodes for replicas: over as many zones as there are, and then by load.

A new replica goes only to a node that is active and online, and has room for it.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from jetray.meta.catalog.catalog import Asset, Catalog
from jetray.meta.placement.liveness import NodeLiveness
from jetray.meta.placement.room import NO_NEED, Need, NodeRoom
from jetray.protocol.api.cluster_api import CLUSTER_NAME
from jetray.protocol.api.stream_api import Placement
from jetray.wire.envelope import META_GROUP

NO_ROOM = "insufficient storage"  # nats-server says so of memory too


def node_count(catalog: Catalog) -> int:
    """How many nodes the cluster has, working or not. A founder counts before it has joined."""
    nodes = {*catalog.nodes, *catalog.assets[META_GROUP].target}
    return sum(not catalog.is_removed(node) for node in nodes)


class Placer:
    """Picks the nodes to add to or keep in a Raft group, and explains why there are too few."""

    def __init__(self, catalog: Catalog, liveness: NodeLiveness, room: NodeRoom) -> None:
        self._catalog = catalog
        self._liveness = liveness
        self._room = room

    def suits(self, node: str, placement: Placement | None) -> bool:
        """Whether a replica that is on this node may stay."""
        record = self._catalog.nodes.get(node)
        if record is None:  # a founder that has sent no heartbeat yet
            return True
        return record.state == "active" and not self._unmatched(node, placement)

    def candidates(
        self, placement: Placement | None, avoid: Collection[str] = (), need: Need = NO_NEED
    ) -> list[str]:
        """The nodes that can take a new replica now."""
        nodes = (node for node in self._catalog.nodes if node not in avoid)
        return [node for node in nodes if not self._objection(node, placement, need)]

    def spare_nodes(self, asset: Asset) -> list[str]:
        """The candidates outside an asset's target. A consumer's must hold its stream already."""
        nodes = self.candidates(asset.placement, asset.target, self._room.need_of(asset))
        if not asset.stream:
            return nodes
        stream = self._catalog.assets[asset.stream]
        return [node for node in nodes if node in stream.target and node in stream.voters]

    def grow(self, nodes: Sequence[str], count: int, candidates: Sequence[str]) -> list[str]:
        """Return `nodes` and enough candidates to make `count`, or as many as there are."""
        chosen = list(nodes)
        rest = [node for node in candidates if node not in chosen]
        while rest and len(chosen) < count:
            zones = Counter(map(self.zone, chosen))
            chosen.append(min(rest, key=lambda node: (zones[self.zone(node)], *self._cost(node))))
            rest.remove(chosen[-1])
        return chosen

    def shrink(self, nodes: Sequence[str], count: int, favoured: Sequence[str]) -> list[str]:
        """Choose `count` nodes to keep: online ones first, led by the first `favoured` one."""
        online = [node for node in nodes if self._liveness.online(node)]
        first = [node for node in favoured if node in online][:1]
        return self.grow(self.grow(first, count, online), count, nodes)

    def explain_shortage(
        self, placement: Placement | None, taken: Collection[str] = (), need: Need = NO_NEED
    ) -> str:
        """What is wrong with the nodes that were passed over, in nats-server's words."""
        nodes = [node for node in self._catalog.nodes if node not in taken]
        objections = sorted({self._objection(node, placement, need) for node in nodes} - {""})
        return ", ".join(["no suitable peers for placement", *objections])

    def zone(self, node: str) -> str:
        record = self._catalog.nodes.get(node)
        return record.info.zone if record else ""

    def _cost(self, node: str) -> tuple[bool, int, str]:
        at_capacity = self._liveness.load(node).at_capacity
        return at_capacity, self._catalog.target_load(node), self._catalog.name_of(node)

    def _objection(self, node: str, placement: Placement | None, need: Need) -> str:
        state = self._catalog.nodes[node].state
        if state != "active":
            return f"peer {state}"
        if not self._liveness.online(node):
            return "peer offline"
        if self._liveness.load(node).disk_full:
            return NO_ROOM
        return self._unmatched(node, placement) or (
            "" if self._room.can_take(node, need) else NO_ROOM
        )

    def _unmatched(self, node: str, placement: Placement | None) -> str:
        """Say how a node fails a placement, or return "" if it matches.

        Tags match in any letter case. A tag that starts with `!` must be absent.
        """
        if placement is None:
            return ""
        if placement.cluster not in ("", CLUSTER_NAME):
            return f"cluster not matched ['{placement.cluster}']"
        has = {tag.lower() for tag in self._catalog.nodes[node].info.tags}
        for tag in placement.tags:
            if tag.startswith("!"):
                if tag[1:].lower() in has:
                    return f"tags excluded ['{tag[1:]}']"
            elif tag.lower() not in has:
                return f"tags not matched ['{tag}']"
        return ""
