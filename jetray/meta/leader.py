"""All that a meta replica keeps only while it leads.

A turn's decisions become one update, and are answered once that has committed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import json

from jetray.meta.api.nodes import NodeApi
from jetray.meta.api.restores import RestoreApi
from jetray.meta.api.stream_recovery import StreamRecovery
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog.catalog import NodeRecord, encode_catalog_update
from jetray.meta.catalog.queries import QUERIES
from jetray.meta.placement.consumers import ConsumerPlacer
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.meta.wire import NODE_HEARTBEAT_S, NodeHeartbeat
from jetray.protocol.api import errors
from jetray.protocol.api.cluster_api import cluster_info
from jetray.protocol.api.errors import ApiError
from jetray.replica.step_down import step_down
from jetray.wire.envelope import META_GROUP, Address
from jetray.wire.gateway import ApiRequest, ApiResponse
from jetray.wire.placement import PlacementAck, PlacementUpdate

Handler = Callable[[ApiRequest], dict[str, Any]]
Outcome = Callable[[], None]


class MetaLeader:
    def __init__(self, context: MetaContext) -> None:
        self._replica = replica = context.replica
        self._liveness = context.liveness
        self._proposed = proposed = context.proposed
        self.reconciler = PlacementReconciler(context)
        self._consumers = ConsumerPlacer(proposed, self.reconciler)
        self._streams = streams = StreamApi(context, self.reconciler)
        nodes = NodeApi(context, self.reconciler, streams)
        self._restores = RestoreApi(context, self.reconciler, streams)
        self._handlers: dict[str, Handler] = {
            **{action: partial(query, proposed.catalog) for action, query in QUERIES.items()},
            **self._restores.handlers,
            "STREAM.CREATE": streams.create,
            "STREAM.UPDATE": streams.update,
            "STREAM.DELETE": streams.delete,
            "STREAM.CANCEL_MOVE": streams.cancel_move,
            "STREAM.PEER.REMOVE": streams.remove_peer,
            "STREAM.MOVE": streams.move,
            "STREAM.RECOVER": StreamRecovery(context, self.reconciler).recover,
            "CONSUMER.PEER.REMOVE": streams.remove_consumer_peer,
            "META.INFO": lambda _: cluster_info(replica.raft_group_view()),
            "META.LEADER.STEPDOWN": self._step_down,
            "SERVER.EVACUATE": partial(nodes.set_server_state, "draining"),
            "SERVER.REMOVE": partial(nodes.set_server_state, "removed"),
            "NODE.DRAIN": partial(nodes.set_state, "draining"),
            "NODE.REMOVE": nodes.remove,
            "NODE.MOVE_MEMORY": nodes.move_memory,
            "NODE.RESUME": partial(nodes.set_state, "active"),
            "CLUSTER.INFO": nodes.view,
            "CLUSTER.REBALANCE": nodes.rebalance,
        }
        self._waiting: list[tuple[Outcome, Outcome | None]] = []  # if committed, and if unsure
        self._early: list[tuple[Address, ApiRequest]] = []  # came before it knew which nodes work
        self._next_node_check_s = replica.now.mono_s

    def on_heartbeat(self, heartbeat: NodeHeartbeat) -> None:
        node, proposed = heartbeat.node, self._proposed
        known = proposed.catalog.nodes.get(node.id)
        if known is None or known.info != node:
            proposed.put_node(NodeRecord(node, known.state if known else "active"))
            self.reconciler.on_node_changed(node.id)
            self._streams.forget_refused_placement()
        proposed.clear_tombstones(node.id, heartbeat.deleted_through)

    def on_placement_update(self, sender: Address, update: PlacementUpdate) -> None:
        ack = PlacementAck(self._consumers.apply(sender, update))
        self._waiting.append((partial(self._replica.send_to_machine, sender, ack), None))

    def handle_request(self, gateway: Address, request: ApiRequest) -> None:
        if request.action not in QUERIES and not self._knows_live_nodes:
            self._early.append((gateway, request))
            return
        edits = self._proposed.edits
        try:
            if request.action not in self._handlers:
                raise errors.BAD_REQUEST()
            fields = self._handlers[request.action](request)
        except ApiError as error:
            fields = {"error": error.body}
        # A change that may yet commit must not be asked of the next leader as well.
        unsure = json.encode({"error": errors.CLUSTER_UNAVAILABLE().body})
        lost = ApiResponse(request.id, unsure if self._proposed.edits > edits else None)
        answer = partial(self._replica.send_to_gateway, gateway)
        done = ApiResponse(request.id, json.encode(fields))
        self._waiting.append((partial(answer, done), partial(answer, lost)))

    def flush(self) -> None:
        replica, now_s = self._replica, self._replica.now.mono_s
        if self._knows_live_nodes:
            self._reconcile(now_s)
        else:
            replica.schedule_tick(self._liveness.warmed_up_s)
        update = self._proposed.pop_update()
        if update is not None:
            replica.propose(encode_catalog_update(update))
        waiting, self._waiting = self._waiting, []
        for done, lost in waiting:
            replica.read_index(done, lost)

    def resign(self) -> None:
        for _, lost in self._waiting:
            if lost is not None:
                lost()
        for gateway, request in self._early:
            self._replica.send_to_gateway(gateway, ApiResponse(request.id, None))

    @property
    def _knows_live_nodes(self) -> bool:
        catalog = self._proposed.catalog
        return self._liveness.is_warmed_up([*catalog.nodes, *catalog.nodes_of(META_GROUP)])

    def _reconcile(self, now_s: float) -> None:
        early, self._early = self._early, []
        for gateway, request in early:
            self.handle_request(gateway, request)
        if now_s >= self._next_node_check_s:
            self._next_node_check_s = now_s + NODE_HEARTBEAT_S
            self.reconciler.check_nodes()
            self._restores.expire()
        self.reconciler.run()
        self._replica.schedule_tick(now_s if self.reconciler.busy else self._next_node_check_s)

    def _step_down(self, request: ApiRequest) -> dict[str, Any]:
        step_down(self._replica, request.body)
        return {"success": True}
