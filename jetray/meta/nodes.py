"""The leader's answers to operators: the state of the cluster, draining, and evening it out."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import asdict, replace

from jetray.meta import queries
from jetray.meta.catalog import HELD_BACK, Asset, NodeRecord, NodeState
from jetray.meta.draft import Draft
from jetray.meta.limits import LISTED_MOVES, REBALANCE_MOVES, SHORTAGE_S
from jetray.meta.memory_moves import MemoryMoves
from jetray.meta.node_removal import NodeRemoval
from jetray.meta.presence import Presence
from jetray.meta.queries import Fields
from jetray.meta.reconciler import Reconciler, placement_of
from jetray.meta.streams import Streams
from jetray.protocol import errors
from jetray.protocol.api_json import decode_request
from jetray.protocol.cluster_api import PeerRequest
from jetray.protocol.letters import META_GROUP
from jetray.protocol.operator_api import (
    ClusterView,
    Move,
    MoveMemoryRequest,
    NodeRequest,
    NodeView,
    Rebalanced,
    RebalanceRequest,
    RemoveNodeRequest,
)
from jetray.protocol.traffic import Request
from jetray.replica.machine import Port


class Nodes:
    def __init__(
        self, port: Port, draft: Draft, presence: Presence, reconciler: Reconciler, streams: Streams
    ) -> None:
        self._port = port
        self._draft = draft
        self._catalog = draft.catalog
        self._presence = presence
        self._reconciler = reconciler
        self._streams = streams
        self._removal = NodeRemoval(draft.catalog, presence, reconciler)
        self._memory_moves = MemoryMoves(draft.catalog, reconciler, streams)

    def view(self, request: Request) -> Fields:
        catalog, unfinished = self._catalog, self._reconciler.unfinished
        view = ClusterView(
            catalog.name_of(self._port.address.node),
            self._names(catalog.assets[META_GROUP].voters),
            sorted(map(self._node_view, catalog.nodes.values()), key=lambda node: node.name),
            len(unfinished),
            [self._move(asset) for asset in islice(unfinished, LISTED_MOVES)],
            self._wanted_nodes(unfinished),
        )
        return asdict(view)

    def set_state(self, state: NodeState, request: Request) -> Fields:
        return asdict(self._set_state(decode_request(request.body, NodeRequest).node, state))

    def remove(self, request: Request) -> Fields:
        wanted = decode_request(request.body, RemoveNodeRequest)
        return asdict(self._set_state(wanted.node, "removed", wanted.force))

    def move_memory(self, request: Request) -> Fields:
        """Start moving whatever has its only replica in a node's memory, before a restart."""
        wanted = decode_request(request.body, MoveMemoryRequest)
        node = queries.find_node(self._catalog, wanted.node)
        if node is None:
            raise errors.SERVER_NOT_MEMBER()
        return {"moves": self._memory_moves.start(node, wanted.dry_run)}

    def set_server_state(self, state: NodeState, request: Request) -> Fields:
        """Drain or remove a node as JetStream's API asks for it, which cannot force."""
        wanted = decode_request(request.body, PeerRequest)
        self._set_state(wanted.peer_id or wanted.peer, state)
        return {"success": True}

    def rebalance(self, request: Request) -> Fields:
        """Start a few moves, each of which spreads a stream over more zones or evens the load."""
        dry_run = decode_request(request.body, RebalanceRequest).dry_run
        catalog, moves = self._catalog, list[Move]()
        moving = sum(not asset.converged for asset in self._reconciler.unfinished)
        loads = {node: catalog.load(node) for node in catalog.nodes}
        for stream in () if moving else list(catalog.assets.values()):
            better = stream.assignment.kind == "stream" and self._better_node(stream, loads)
            if not better:
                continue
            off, onto, weight = better
            loads[off] -= weight
            loads[onto] += weight
            moves.append(Move(catalog.title(stream), self._names([off]), self._names([onto])))
            if not dry_run:
                self._streams.retarget(stream, [onto if n == off else n for n in stream.target])
            if len(moves) == REBALANCE_MOVES:
                break
        return asdict(Rebalanced(moving, moves))

    def _better_node(self, stream: Asset, loads: dict[str, int]) -> tuple[str, str, int] | None:
        placer = self._reconciler.placer
        if not all(map(self._presence.online, stream.target)):
            return None
        zones, beside = Counter(map(placer.zone, stream.target)), self._catalog.beside(stream.group)
        best, best_gain = None, (0, 0)
        for onto in placer.candidates(placement_of(stream), avoid=stream.target):
            for off in stream.target:
                old, new, weight = placer.zone(off), placer.zone(onto), 1 + beside.get(off, 0)
                spread = 0 if old == new else zones[old] - zones[new] - 1
                gain = spread, loads[off] - loads[onto] - weight
                if gain > best_gain:
                    best, best_gain = (off, onto, weight), gain
        return best

    def _set_state(self, name: str, state: NodeState, force: bool = False) -> NodeView:
        if not name:
            raise errors.BAD_REQUEST()
        # A node with a new disk has the name of the old one, which is the one to give up.
        silent = [n for n in self._catalog.nodes if not self._presence.online(n)]
        node = queries.find_node(self._catalog, name, silent) if state == "removed" else None
        node = node or queries.find_node(self._catalog, name)
        if node is None:
            raise errors.SERVER_NOT_MEMBER()
        others = (record for each, record in self._catalog.nodes.items() if each != node)
        if state != "active" and not any(record.state == "active" for record in others):
            raise errors.CLUSTER_NO_PEERS(f"{name} is the last active node")
        is_removal = state == "removed" and self._catalog.nodes[node].state != "removed"
        if is_removal and not force and (refusal := self._removal.refusal(node)):
            raise errors.CLUSTER_NO_PEERS(refusal)
        record = replace(self._catalog.nodes[node], state=state)
        self._draft.put_node(record)
        self._reconciler.node_changed(node)
        return self._node_view(record)

    def _node_view(self, record: NodeRecord) -> NodeView:
        info, health = record.info, self._reconciler.health(record.info.id)
        replicas = len(self._catalog.held_by(info.id))
        if health == "online":
            replicas += len(self._catalog.orders(info.id))
        state: Any = "drained" if record.state == "draining" and not replicas else record.state
        last = health != "online" and self._removal.may_have_last_copy_in_memory(info.id)
        return NodeView(info.id, info.name, state, health, info.tags, info.zone, replicas, last)

    def _move(self, asset: Asset) -> Move:
        suits, placement = self._reconciler.placer.suits, placement_of(asset)
        off = [n for n in asset.held if n not in asset.target or not suits(n, placement)]
        onto = [node for node in asset.target if node not in asset.voters]
        status = self._reconciler.steps.get(asset.group, "waiting for its leader")
        if asset.assignment.settled:
            status = asset.blocked or HELD_BACK
        title, blocked = self._catalog.title(asset), asset.converged
        return Move(title, self._names(off), self._names(onto), status, blocked)

    def _wanted_nodes(self, unfinished: Iterable[Asset]) -> list[tuple[str, ...]]:
        since_s = self._port.now.mono_s - SHORTAGE_S
        wanted = {tags for tags, at_s in self._streams.refused.items() if at_s > since_s}
        for asset in unfinished:
            if asset.blocked:
                placement = placement_of(asset)
                wanted.add(placement.tags if placement else ())
        if all(self._presence.load(n).spent for n in self._reconciler.placer.candidates(None)):
            wanted.add(())
        return sorted(wanted)

    def _names(self, nodes: Iterable[str]) -> list[str]:
        return sorted(map(self._catalog.name_of, nodes))
