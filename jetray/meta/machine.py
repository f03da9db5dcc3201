"""The state machine of meta's Raft group.

Its replicated state is the catalog, and nothing else.
"""

from collections.abc import Mapping

from jetray.meta.api.meta_recovery import first_update_after_recovery, recover_meta
from jetray.meta.catalog import catalog
from jetray.meta.catalog.sync import CatalogSync
from jetray.meta.leader import MetaLeader
from jetray.meta.limits import Limits
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.liveness import NodeLiveness
from jetray.meta.wire import NodeHeartbeat, decode_to_meta
from jetray.protocol.api.operator_api import RecoveryPlan
from jetray.raft.entry import Entry, EntryKind
from jetray.replica.assignment import Assignment, FailureReport, MembershipReport
from jetray.replica.machine import ReplicaContext, Snapshot
from jetray.store.errors import UnknownFormat
from jetray.wire.api_call import ApiCall, Permission, Retry, encode_result
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address
from jetray.wire.gateway import ApiRequest, ApiResponse, LeaderClaim, ToMachine

_DEFAULTS = Limits()


class MetaMachine:
    """Applies catalog updates, tracks the nodes' heartbeats, and runs a leader while it leads."""

    def __init__(
        self, replica: ReplicaContext, assignment: Assignment, limits: Limits = _DEFAULTS
    ) -> None:
        self.catalog = catalog.Catalog(catalog.founding_update(list(assignment.initial_peers)))
        self._replica = replica
        self._assignment = assignment
        self._limits = limits
        self._liveness = NodeLiveness(replica, limits)
        self._catalog_sync = CatalogSync(replica, self.catalog)
        self._leader: MetaLeader | None = None

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> None:
        self.catalog.apply(_decode_stored(state))

    def snapshot(self) -> Snapshot:
        state = catalog.encode_catalog_update(self.catalog.full_update())
        return Snapshot(self._replica.applied_index, state)

    def apply(self, entry: Entry) -> None:
        if entry.kind == EntryKind.COMMAND:
            update = _decode_stored(entry.data)
            # A salvaged log has gaps. The catalog stops at the first, until a forced recovery.
            if self.catalog.apply(update) is not None:
                self._catalog_sync.on_committed(update, len(entry.data))

    def on_assignment(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def has_expiring_data(self) -> bool:
        return False

    def has_sessions(self) -> bool:
        return False

    def on_leader_start(self) -> None:
        start = self.catalog
        if update := first_update_after_recovery(self.catalog, self._assignment):
            self._replica.propose(catalog.encode_catalog_update(update))
            start = catalog.Catalog(update)
        self._leader = MetaLeader(MetaContext(self._replica, start, self._liveness, self._limits))
        self._replica.announce_claim(LeaderClaim(META_GROUP, "meta"))
        for node, heartbeat in self._liveness.heartbeats.items():
            if self._liveness.online(node):
                self._on_heartbeat(self._leader, heartbeat)

    def on_leader_stop(self) -> None:
        leader, self._leader = self._leader, None
        assert leader is not None
        leader.resign()
        self._replica.discard(leader)
        self._catalog_sync.stop()

    def on_gateway_message(self, gateway: Address, message: ToMachine) -> None:
        if not isinstance(message, ApiRequest):
            return
        if message.action == self.recover.action:
            body = encode_result(self.recover.run(self, message))
            self._replica.send_to_gateway(gateway, ApiResponse(message.id, body))
        elif self._leader is None:
            self._replica.send_to_gateway(gateway, ApiResponse(message.id, None))
        else:
            self._leader.handle_request(gateway, message)

    def on_machine_message(self, sender: Address, data: bytes) -> None:
        report = decode_to_meta(data)
        if isinstance(report, NodeHeartbeat):
            if report.node.id not in self._liveness.heartbeats:
                self._replica.watch_link(Address(report.node.id, NODE_MAILBOX))
            self._liveness.on_heartbeat(report)
            if self._leader is not None:
                self._on_heartbeat(self._leader, report)
        elif self._leader is not None:
            self._leader.on_placement_update(sender, report)

    def on_report(self, sender: Address, report: MembershipReport | FailureReport) -> None:
        if self._leader is None:
            return
        if isinstance(report, MembershipReport):
            self._leader.reconciler.on_report(report)
        else:
            self._leader.reconciler.on_broken(report)

    def on_link_changed(self, address: Address, up: bool) -> None:
        self._liveness.on_link_changed(address.node, up)

    def tick(self) -> None:
        """All timed work is in `flush`, which follows."""

    def flush(self) -> None:
        if self._leader is not None:
            self._leader.flush()

    @ApiCall("$JETRAY.META.RECOVER", Permission.OPERATOR, Retry.NEVER, response="recover")
    def recover(self, request: ApiRequest) -> RecoveryPlan:
        """Plan or force meta's recovery. Any replica answers, since meta has no leader."""
        return recover_meta(self._replica, self.catalog, self._liveness, request.body)

    def _on_heartbeat(self, leader: MetaLeader, heartbeat: NodeHeartbeat) -> None:
        leader.on_heartbeat(heartbeat)
        self._catalog_sync.catch_up(heartbeat.node.id, heartbeat.revision)


def _decode_stored(data: bytes) -> catalog.CatalogUpdate:
    update = catalog.decode_catalog_update(data)
    if update.format != catalog.FORMAT:
        raise UnknownFormat(f"meta's catalog has format {update.format}")
    return update
