"""Forced recovery of a stream: one replica of a group that has lost its majority goes on alone.

A request without `confirm` only makes a plan. A request that confirms that very plan carries it
out.
"""

from msgspec import json
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from jetray.meta.catalog import queries
from jetray.meta.catalog.catalog import Asset
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.meta.wire import UnhealthyReplica
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.operator_api import LossReport, RecoverRequest, RecoveryPlan
from jetray.replica.assignment import ForcedRecovery
from jetray.wire.api_call import ApiCall, Permission, Retry
from jetray.wire.gateway import ApiRequest

_NOTHING_KNOWN = UnhealthyReplica(0)


def with_sole_peer(asset: Asset, node: str, revision: int, afresh: bool = False) -> Asset:
    """Return the asset with one peer, on `node`. The others are deleted once that peer reports.

    With `afresh`, the peer is a new, empty replica.
    """
    leaving, next_peer = asset.all_peers, asset.next_peer
    peer = leaving.pop(node, 0)
    if afresh:
        peer, next_peer = next_peer, next_peer + 1
    alone = asset.with_assignment(revision=revision, peers={node: peer}, converged=False)
    alone = alone.with_assignment(recovery=ForcedRecovery(revision, peer, next_peer))
    alone = replace(alone, next_peer=next_peer, leaving=leaving)
    return replace(alone, target=(node,), voters=(node,), moved_from=None)


def recovery_plan(losses: list[LossReport], body: bytes) -> RecoveryPlan:
    """Build the plan for these losses, marked as done if the request confirms that plan."""
    confirm = decode_request(body, RecoverRequest).confirm
    plan_id = xxh3_64_hexdigest(json.encode(losses))
    if confirm not in ("", plan_id):
        raise errors.RESCUE_NOT_APPLIED("the cluster has changed since that plan was made")
    return RecoveryPlan(plan_id, losses, done=bool(confirm))


class StreamRecovery:
    """Handles an operator's request to recover a stream and its consumers."""

    def __init__(self, context: MetaContext, reconciler: PlacementReconciler) -> None:
        self._proposed = context.proposed
        self._catalog = context.catalog
        self._liveness = context.liveness
        self._reconciler = reconciler

    @ApiCall(
        "$JETRAY.STREAM.RECOVER.<stream>", Permission.OPERATOR, Retry.NEVER, response="recover"
    )
    def recover(self, request: ApiRequest) -> RecoveryPlan:
        """Recover a stream and its consumers, as far as they need it."""
        stream = queries.find_stream(self._catalog, request.account, request.names[0])
        assets = [stream, *self._catalog.consumers(stream.raft_group)]
        stranded = list(filter(self._has_lost_quorum, assets))
        if not stranded:
            raise errors.RESCUE_NOT_APPLIED(f"{stream.name} and its consumers have their quorums")
        home = self._survivor(stream)
        if home is None:
            raise errors.RESCUE_NOT_APPLIED(
                f"no working node has a replica of {stream.name}; bring one back, or delete it"
            )
        for asset in stranded:
            self._require_reports_from_all(asset)
        survivors = [(asset, self._survivor(asset)) for asset in stranded]
        plan = recovery_plan([self._loss_report(*each, home) for each in survivors], request.body)
        for asset, node in survivors if plan.done else ():
            alone = with_sole_peer(asset, node or home, self._proposed.revision, afresh=not node)
            self._proposed.put(alone)
            self._reconciler.enqueue([asset.raft_group])
        return plan

    def _has_lost_quorum(self, asset: Asset) -> bool:
        working = [node for node in self._working_nodes(asset) if node in asset.voters]
        all_unhealthy = all(
            asset.raft_group in self._liveness.load(node).unhealthy for node in working
        )
        return all_unhealthy or 2 * len(working) <= len(asset.voters)

    def _require_reports_from_all(self, asset: Asset) -> None:
        for node in self._working_nodes(asset):
            status = self._liveness.load(node).unhealthy.get(asset.raft_group)
            if status is None or status.opening:
                raise errors.RESCUE_NOT_APPLIED(
                    f"{self._catalog.name_of(node)} has not yet reported on its replica of"
                    f" {self._catalog.title(asset)}; try again, or stop that node"
                )

    def _working_nodes(self, asset: Asset) -> list[str]:
        bad = [*self._reconciler.unusable_nodes(asset), *self._reconciler.broken_nodes(asset)]
        return [node for node in asset.all_peers if self._liveness.online(node) and node not in bad]

    def _report_of(self, asset: Asset, node: str) -> UnhealthyReplica:
        return self._liveness.load(node).unhealthy.get(asset.raft_group, _NOTHING_KNOWN)

    def _survivor(self, asset: Asset) -> str | None:
        """Choose the working node whose log is most up to date, by term and then by index.

        A deposed leader's log may be longer, and still lack committed entries.
        """

        def merit(node: str) -> tuple[int, int, bool, bool]:
            status = self._report_of(asset, node)
            return status.last_term, status.last_index, not status.problem, node in asset.voters

        return max(self._working_nodes(asset), key=merit, default=None)

    def _loss_report(self, asset: Asset, node: str | None, home: str) -> LossReport:
        name_of = self._catalog.name_of
        if node is None:
            loss = "its whole position: it starts again where it was first told to"
        else:
            status = self._report_of(asset, node)
            what = "deliveries and acks" if asset.stream else "acknowledged messages and changes"
            loss = f"{what} that never reached {name_of(node)}"
            if status.last_index:
                loss += f", whose log ends at index {status.last_index}"
            elif asset.assignment.in_memory or not status.problem:
                loss = f"everything: the replica on {name_of(node)} is empty"
            if status.problem:
                loss += f"; it reports: {status.problem}"
        abandoned = sorted(name_of(each) for each in asset.all_peers if each != node)
        return LossReport(self._catalog.title(asset), name_of(node or home), abandoned, loss)
