"""The leader's handlers for operators: the cluster's state, draining, removing and rebalancing.

The last active node is never drained or removed.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from jetray.meta.api.node_removal import NodeRemovalCheck, summarize_reasons
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog import queries
from jetray.meta.catalog.catalog import HELD_BACK, Asset, CatalogNode, NodeState
from jetray.meta.limits import LISTED_MOVES, REBALANCE_MOVES, SHORTAGE_S
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.protocol.api import errors, operator_api
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.cluster_api import PeerRequest
from jetray.protocol.api.operator_api import ClusterView, Move, NodeRequest, NodeView
from jetray.wire.api_call import ApiCall, Fields, Permission, Retry
from jetray.wire.envelope import META_GROUP
from jetray.wire.gateway import ApiRequest


class NodeApi:
    """Handles the requests about nodes and about the cluster as a whole."""

    def __init__(
        self, context: MetaContext, reconciler: PlacementReconciler, streams: StreamApi
    ) -> None:
        self._context = context
        self._catalog = context.catalog
        self._liveness = context.liveness
        self._placer = context.placer
        self._reconciler = reconciler
        self._streams = streams
        self._removal = NodeRemovalCheck(context, reconciler)

    @ApiCall("$JETRAY.CLUSTER.INFO", Permission.OPERATOR, Retry.READ_ONLY)
    def view(self, request: ApiRequest) -> ClusterView:
        catalog, unfinished = self._catalog, self._reconciler.unfinished
        return ClusterView(
            catalog.name_of(self._context.replica.address.node),
            self._names(catalog.assets[META_GROUP].voters),
            sorted(map(self._node_view, catalog.nodes.values()), key=lambda node: node.name),
            len(unfinished),
            [self._move_view(asset) for asset in islice(unfinished, LISTED_MOVES)],
            self._wanted_nodes(unfinished),
        )

    @ApiCall("$JETRAY.NODE.DRAIN", Permission.OPERATOR, Retry.NEVER, response="node")
    def drain(self, request: ApiRequest) -> NodeView:
        return self._set_state(decode_request(request.body, NodeRequest).node, "draining")

    @ApiCall("$JETRAY.NODE.RESUME", Permission.OPERATOR, Retry.NEVER, response="node")
    def resume(self, request: ApiRequest) -> NodeView:
        return self._set_state(decode_request(request.body, NodeRequest).node, "active")

    @ApiCall("$JETRAY.NODE.REMOVE", Permission.OPERATOR, Retry.NEVER, response="node")
    def remove(self, request: ApiRequest) -> NodeView:
        wanted = decode_request(request.body, operator_api.RemoveNodeRequest)
        return self._set_state(wanted.node, "removed", wanted.force)

    @ApiCall("NODE.MOVE_MEMORY", Permission.INTERNAL, Retry.NEVER)
    def move_memory(self, request: ApiRequest) -> Fields:
        """Start moving whatever has its only replica in a node's memory, before a restart."""
        wanted = decode_request(request.body, operator_api.MoveMemoryRequest)
        node = queries.find_node(self._catalog, wanted.node)
        if node is None:
            raise errors.SERVER_NOT_MEMBER()
        return {"moves": self._start_memory_moves(node, wanted.dry_run)}

    @ApiCall(
        "$JS.API.SERVER.EVACUATE", Permission.OPERATOR, Retry.NEVER, response="meta_server_evacuate"
    )
    def evacuate_server(self, request: ApiRequest) -> Fields:
        return self._set_server_state("draining", request)

    @ApiCall(
        "$JS.API.SERVER.REMOVE", Permission.OPERATOR, Retry.NEVER, response="meta_server_remove"
    )
    def remove_server(self, request: ApiRequest) -> Fields:
        return self._set_server_state("removed", request)

    def _set_server_state(self, state: NodeState, request: ApiRequest) -> Fields:
        """Drain or remove a node as JetStream's API asks for it, which cannot force."""
        wanted = decode_request(request.body, PeerRequest)
        self._set_state(wanted.peer_id or wanted.peer, state)
        return {"success": True}

    @ApiCall("$JETRAY.CLUSTER.REBALANCE", Permission.OPERATOR, Retry.NEVER)
    def rebalance(self, request: ApiRequest) -> operator_api.RebalanceResponse:
        """Start a few moves, each of which spreads a stream over more zones or evens the load."""
        dry_run = decode_request(request.body, operator_api.RebalanceRequest).dry_run
        catalog, moves = self._catalog, list[Move]()
        moving = sum(not asset.converged for asset in self._reconciler.unfinished)
        loads = {node: catalog.target_load(node) for node in catalog.nodes}
        for stream in () if moving else list(catalog.assets.values()):
            better = stream.is_stream and self._better_node(stream, loads)
            if not better:
                continue
            off, onto, moved = better
            loads[off] -= moved
            loads[onto] += moved
            moves.append(Move(catalog.title(stream), self._names([off]), self._names([onto])))
            if not dry_run:
                self._streams.retarget(stream, [onto if n == off else n for n in stream.target])
            if len(moves) == REBALANCE_MOVES:
                break
        return operator_api.RebalanceResponse(moving, moves)

    def _start_memory_moves(self, node: str, dry_run: bool) -> list[Move]:
        """Start all the moves or none. An error names each asset that has nowhere to go."""
        catalog, placer, name = self._catalog, self._placer, self._catalog.name_of(node)
        assets = [each for each in catalog.assets_on(node) if self._needs_memory_move(each, node)]
        if stuck := sorted(catalog.title(each) for each in assets if not placer.spare_nodes(each)):
            reason = f"no other node can take what only the memory of {name} holds"
            raise errors.CLUSTER_NO_PEERS(f"{reason}: {summarize_reasons(stuck)}")
        moves = []
        for asset in assets:
            target = placer.grow([], 1, placer.spare_nodes(asset))
            moves.append(Move(catalog.title(asset), [name], self._names(target)))
            if dry_run:
                continue
            if asset.stream:
                self._reconciler.reconcile(replace(asset, target=tuple(target)))
            else:
                self._streams.retarget(asset, target)
        return moves

    def _needs_memory_move(self, asset: Asset, node: str) -> bool:
        """Whether an asset is only in this node's memory, and will not just follow its stream."""
        stream = self._catalog.assets.get(asset.stream)
        follows_stream = stream is not None and (
            node not in stream.target or (stream.assignment.in_memory and len(stream.target) == 1)
        )
        return asset.assignment.in_memory and asset.target == (node,) and not follows_stream

    def _better_node(self, stream: Asset, loads: dict[str, int]) -> tuple[str, str, int] | None:
        """Find a stream's best move: the node to leave, the one to join, and the replicas moved."""
        placer = self._placer
        if not all(map(self._liveness.online, stream.target)):
            return None
        zones = Counter(map(placer.zone, stream.target))
        consumers = self._catalog.consumer_nodes(stream.raft_group)
        best, best_gain = None, (0, 0)
        for onto in placer.spare_nodes(stream):
            for off in stream.target:
                old, new, moved = placer.zone(off), placer.zone(onto), 1 + consumers.get(off, 0)
                spread = 0 if old == new else zones[old] - zones[new] - 1
                gain = spread, loads[off] - loads[onto] - moved
                if gain > best_gain:
                    best, best_gain = (off, onto, moved), gain
        return best

    def _set_state(self, name: str, state: NodeState, force: bool = False) -> NodeView:
        if not name:
            raise errors.BAD_REQUEST()
        # A node with a new disk has the name of the old one, which is the one to give up.
        silent = [n for n in self._catalog.nodes if not self._liveness.online(n)]
        node = queries.find_node(self._catalog, name, silent) if state == "removed" else None
        node = node or queries.find_node(self._catalog, name)
        if node is None:
            raise errors.SERVER_NOT_MEMBER()
        others = (record for each, record in self._catalog.nodes.items() if each != node)
        if state != "active" and not any(record.state == "active" for record in others):
            raise errors.CLUSTER_NO_PEERS(f"{name} is the last active node")
        is_removal = state == "removed" and not self._catalog.is_removed(node)
        if is_removal and not force and (refusal := self._removal.refusal(node)):
            raise errors.CLUSTER_NO_PEERS(refusal)
        record = replace(self._catalog.nodes[node], state=state)
        self._context.proposed.put_node(record)
        self._reconciler.on_node_changed(node)
        return self._node_view(record)

    def _node_view(self, record: CatalogNode) -> NodeView:
        info, health = record.info, self._reconciler.health(record.info.id)
        replicas = len(self._catalog.replicas_on(info.id))
        if health == "online":
            replicas += len(self._catalog.tombstones(info.id))
        state: Any = "drained" if record.state == "draining" and not replicas else record.state
        last = health != "online" and self._removal.may_have_last_copy_in_memory(info.id)
        return NodeView(info.id, info.name, state, health, info.tags, info.zone, replicas, last)

    def _move_view(self, asset: Asset) -> Move:
        suits, placement = self._placer.suits, asset.placement
        off = [n for n in asset.all_peers if n not in asset.target or not suits(n, placement)]
        onto = [node for node in asset.target if node not in asset.voters]
        status = self._reconciler.move_status.get(asset.raft_group, "waiting for its leader")
        if asset.assignment.converged:
            status = asset.blocked or HELD_BACK
        title, blocked = self._catalog.title(asset), asset.converged
        return Move(title, self._names(off), self._names(onto), status, blocked)

    def _wanted_nodes(self, unfinished: Iterable[Asset]) -> list[tuple[str, ...]]:
        """Return the tags of each kind of node that the cluster is short of, for the autoscaler."""
        since_s = self._context.replica.now.mono_s - SHORTAGE_S
        wanted = {tags for tags, at_s in self._streams.refused_placements.items() if at_s > since_s}
        placements = (asset.placement for asset in unfinished if asset.blocked)
        wanted.update(placement.tags if placement else () for placement in placements)
        if all(self._liveness.load(n).at_capacity for n in self._placer.candidates(None)):
            wanted.add(())
        return sorted(wanted)

    def _names(self, nodes: Iterable[str]) -> list[str]:
        return sorted(map(self._catalog.name_of, nodes))
