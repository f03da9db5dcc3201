"""Forced recovery of meta itself, which has no leader to order it.

The surviving replica writes its own node a catalog in which it is meta's only peer. That
assignment carries the newest catalog that any working node has, and the replica's first act as
leader is to log it. Revisions and peer ids jump past all that the lost majority can have used.
"""

from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import asdict, replace

from jetray.meta.catalog import Catalog, Update, decode_update, encode_update
from jetray.meta.limits import RESCUE_PEERS, RESCUE_REVISIONS
from jetray.meta.presence import Presence
from jetray.meta.recovery import alone_on, confirmed
from jetray.protocol import errors
from jetray.protocol.letters import META_GROUP, NODE_BOX, Address
from jetray.protocol.operator_api import Casualty
from jetray.replica.assignment import Assignment
from jetray.replica.machine import Port


class Rescue(Struct, frozen=True):
    """The body of a `META.RECOVER` request, which any replica answers."""

    request: bytes  # the operator's
    catalog: Update  # the gateway's


def rescue(port: Port, own: Catalog, presence: Presence, body: bytes) -> dict[str, Any]:
    asked, node = msgpack.decode(body, type=Rescue), port.address.node
    if port.leader is not None:
        raise errors.RESCUE_NOT_APPLIED("meta has a leader")
    known = Catalog()
    known.apply(max(own.whole(), asked.catalog, key=lambda update: update.revision))
    meta = known.assets[META_GROUP]
    if not presence.informed(known.nodes):
        raise errors.RESCUE_NOT_APPLIED("this replica has only just started; try again")
    if node not in meta.held:
        raise errors.RESCUE_NOT_APPLIED(f"{known.name_of(node)} is no longer a peer of meta")
    for other, hello in presence.hellos.items():
        if presence.online(other) and hello.revision > known.revision:
            raise errors.RESCUE_NOT_APPLIED(
                f"{hello.node.name} has a newer catalog; send the request to that node"
            )
    casualty = Casualty(
        known.title(meta),
        known.name_of(node),
        sorted(known.name_of(each) for each in meta.held if each != node),
        "streams, configs and moves from the last moments that no working node has heard of",
    )
    plan = confirmed([casualty], asked.request)
    if plan.done:
        port.tell(Address(node, NODE_BOX), _seizure(known, node))
    return asdict(plan)


def rescued(committed: Catalog, assignment: Assignment) -> Update | None:
    """What a new leader must log first, if it leads by a rescue that is not yet in the log."""
    recovery = assignment.recovery
    if recovery is None or recovery.revision <= committed.revision or not assignment.spec:
        return None
    seizure = decode_update(assignment.spec)
    revision = seizure.revision + 1
    assets = [
        replace(
            asset,
            assignment=replace(asset.assignment, revision=revision, settled=False),
            next_peer=asset.next_peer + RESCUE_PEERS,
        )
        for asset in seizure.assets
    ]
    return replace(seizure, revision=revision, assets=assets)


def _seizure(known: Catalog, node: str) -> Update:
    known.revision += RESCUE_REVISIONS
    meta = known.assets[META_GROUP]
    meta = replace(
        meta, next_peer=meta.next_peer + RESCUE_PEERS, assignment=replace(meta.assignment, spec=b"")
    )
    meta = alone_on(meta, node, known.revision)
    known.put(meta)
    known.put(replace(meta, assignment=replace(meta.assignment, spec=encode_update(known.whole()))))
    return known.whole()
