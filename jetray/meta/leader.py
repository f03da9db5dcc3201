"""Meta's leader: runs API requests against the proposed catalog, and drives the reconciler.

The decisions of one loop turn become one catalog update, and are answered once it has committed.
"""

from collections.abc import Callable
from functools import partial

from jetray.meta.api.nodes import NodeApi
from jetray.meta.api.restores import RestoreApi
from jetray.meta.api.stream_recovery import StreamRecovery
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog.catalog import CatalogNode, encode_catalog_update
from jetray.meta.catalog.queries import CatalogQueries
from jetray.meta.placement.consumers import ConsumerPlacer
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.meta.wire import NODE_HEARTBEAT_S, NodeHeartbeat
from jetray.protocol.api import errors
from jetray.replica.cluster_info import cluster_info
from jetray.replica.step_down import step_down
from jetray.wire.api_call import (
    UNKNOWN_CALL,
    ApiCall,
    Fields,
    Permission,
    Retry,
    bound_calls,
    encode_result,
)
from jetray.wire.envelope import META_GROUP, Address
from jetray.wire.gateway import ApiRequest, ApiResponse
from jetray.wire.placement import PlacementAck, PlacementUpdate

Outcome = Callable[[], None]

_OUTCOME_UNKNOWN = encode_result(errors.OUTCOME_UNKNOWN())


class MetaLeader:
    """Leads meta for one term."""

    def __init__(self, context: MetaContext) -> None:
        self._replica = replica = context.replica
        self._liveness = context.liveness
        self._proposed = proposed = context.proposed
        self.reconciler = PlacementReconciler(context)
        self._consumers = ConsumerPlacer(proposed, self.reconciler)
        self._streams = streams = StreamApi(context, self.reconciler)
        nodes = NodeApi(context, self.reconciler, streams)
        self._restores = RestoreApi(context, self.reconciler, streams)
        recovery = StreamRecovery(context, self.reconciler)
        self._queries = bound_calls(CatalogQueries(proposed.catalog))
        self._calls = self._queries | bound_calls(self, streams, nodes, self._restores, recovery)
        # What to do once this turn's update has committed, and what if the leadership is lost.
        self._waiting: list[tuple[Outcome, Outcome | None]] = []
        self._early: list[tuple[Address, ApiRequest]] = []  # wait until node health is known
        self._next_node_check_s = replica.now.mono_s

    def on_heartbeat(self, heartbeat: NodeHeartbeat) -> None:
        node, proposed = heartbeat.node, self._proposed
        known = proposed.catalog.nodes.get(node.id)
        if known is None or known.info != node:
            proposed.put_node(CatalogNode(node, known.state if known else "active"))
            self.reconciler.on_node_changed(node.id)
            self._streams.forget_refused_placement()
        proposed.clear_tombstones(node.id, heartbeat.deleted_through)

    def on_placement_update(self, sender: Address, update: PlacementUpdate) -> None:
        ack = PlacementAck(self._consumers.apply(sender, update))
        self._waiting.append((partial(self._replica.send_to_machine, sender, ack), None))

    def handle_request(self, gateway: Address, request: ApiRequest) -> None:
        if request.action not in self._queries and not self._knows_live_nodes:
            self._early.append((gateway, request))
            return
        edits = self._proposed.edits
        body = encode_result(self._calls.get(request.action, UNKNOWN_CALL).run(request))
        # A change that may yet commit must not be sent to the next leader as well.
        if_lost = _OUTCOME_UNKNOWN if self._proposed.edits > edits else None
        respond = partial(self._respond, gateway, request)
        self._waiting.append((partial(respond, body), partial(respond, if_lost)))

    @ApiCall("META.INFO", Permission.INTERNAL, Retry.READ_ONLY)
    def info(self, request: ApiRequest) -> Fields:
        return cluster_info(self._replica.raft_group_view())

    @ApiCall("$JS.API.META.LEADER.STEPDOWN", Permission.OPERATOR, Retry.NEVER)
    def step_down(self, request: ApiRequest) -> Fields:
        step_down(self._replica, request.body)
        return {"success": True}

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
            self._respond(gateway, request, None)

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

    def _respond(self, gateway: Address, request: ApiRequest, body: bytes | None) -> None:
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, body))
