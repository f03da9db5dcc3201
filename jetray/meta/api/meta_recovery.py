"""Forced recovery of meta itself, which has no leader to order it.

The surviving replica writes its own node a catalog in which it is meta's only peer. That
assignment carries the newest catalog that any working node has, and the replica's first act as
leader is to log it. Revisions and peer ids jump past all that the lost majority can have used.
"""

from msgspec import Struct, msgpack
from msgspec.structs import replace

from jetray.meta.api.stream_recovery import recovery_plan, with_sole_peer
from jetray.meta.catalog.catalog import Catalog, CatalogUpdate, decode_catalog_update
from jetray.meta.limits import RECOVERY_PEER_GAP, RECOVERY_REVISION_GAP
from jetray.meta.placement.liveness import NodeLiveness
from jetray.protocol.api import errors
from jetray.protocol.api.operator_api import LossReport, RecoveryPlan
from jetray.replica.assignment import Assignment
from jetray.replica.machine import ReplicaContext
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address


class MetaRecoveryRequest(Struct, frozen=True):
    """The body of a `META.RECOVER` request, which any replica answers."""

    request: bytes  # the operator's
    catalog: CatalogUpdate  # the gateway's


def recover_meta(
    replica: ReplicaContext, own: Catalog, liveness: NodeLiveness, body: bytes
) -> RecoveryPlan:
    """Plan meta's forced recovery on this replica, and start it if the request confirms it."""
    asked, node = msgpack.decode(body, type=MetaRecoveryRequest), replica.address.node
    if replica.leader_node is not None:
        raise errors.RESCUE_NOT_APPLIED("meta has a leader")
    known = Catalog(max(own.full_update(), asked.catalog, key=lambda update: update.revision))
    meta = known.assets[META_GROUP]
    if not liveness.is_warmed_up(known.nodes):
        raise errors.RESCUE_NOT_APPLIED("this replica has only just started; try again")
    if node not in meta.all_peers:
        raise errors.RESCUE_NOT_APPLIED(f"{known.name_of(node)} is no longer a peer of meta")
    for other, heartbeat in liveness.heartbeats.items():
        if liveness.online(other) and heartbeat.revision > known.revision:
            raise errors.RESCUE_NOT_APPLIED(
                f"{heartbeat.node.name} has a newer catalog; send the request to that node"
            )
    abandoned = sorted(known.name_of(each) for each in meta.all_peers if each != node)
    loss = "streams, configs and moves from the last moments that no working node has heard of"
    report = LossReport(known.title(meta), known.name_of(node), abandoned, loss)
    plan = recovery_plan([report], asked.request)
    if plan.done:
        replica.send_to_machine(Address(node, NODE_MAILBOX), _forced_catalog(known, node))
    return plan


def first_update_after_recovery(committed: Catalog, assignment: Assignment) -> CatalogUpdate | None:
    """Return the update that a new leader must log first, if its forced recovery is unlogged."""
    recovery = assignment.recovery
    if recovery is None or recovery.revision <= committed.revision or not assignment.spec:
        return None
    forced = decode_catalog_update(assignment.spec)
    revision = forced.revision + 1
    assets = [asset.with_assignment(revision=revision, converged=False) for asset in forced.assets]
    assets = [replace(asset, next_peer=asset.next_peer + RECOVERY_PEER_GAP) for asset in assets]
    return replace(forced, revision=revision, assets=assets)


def _forced_catalog(known: Catalog, node: str) -> CatalogUpdate:
    """Return the catalog in which `node` is meta's only peer, with a copy of itself as the spec."""
    known.set_revision(known.revision + RECOVERY_REVISION_GAP)
    meta = known.assets[META_GROUP].with_assignment(spec=b"")
    meta = replace(meta, next_peer=meta.next_peer + RECOVERY_PEER_GAP)
    meta = with_sole_peer(meta, node, known.revision)
    known.put(meta)
    known.put(meta.with_assignment(spec=msgpack.encode(known.full_update())))
    return known.full_update()
