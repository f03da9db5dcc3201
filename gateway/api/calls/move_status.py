"""Completes `cluster.desired` with what only meta knows: where a move began, and where it ends.

The info of a Raft group that is where it should be passes through unchanged.
"""

from collections.abc import Awaitable

from msgspec import json, to_builtins

from jetray.meta.catalog.catalog import HELD_BACK, Catalog
from jetray.meta.placement.placer import node_count
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.cluster_api import CLUSTER_NAME
from jetray.wire.api_call import Fields


async def add_move_status_to_json(
    catalog: Catalog, raft_group: str, answer: Awaitable[bytes]
) -> bytes:
    """Await a leader's info, and add the move status. It is decoded only during a move."""
    body, asset = await answer, catalog.assets.get(raft_group)
    if asset is None or not asset.unconverged_since_ns:
        return body
    return json.encode(add_move_status(catalog, raft_group, json.decode(body)))


def add_move_status(catalog: Catalog, raft_group: str, info: Fields) -> Fields:
    """Add `cluster.desired` to an info, if its Raft group is not yet where it should be."""
    asset = catalog.assets.get(raft_group)
    if asset is None or not asset.unconverged_since_ns or "cluster" not in info:
        return info
    if asset.converged and asset.replicas == 1 and node_count(catalog) == 1:
        return info  # a standalone server ignores a placement
    status = info["cluster"].get("desired", {}).get("status")
    if status is None and asset.converged:
        status = {"description": asset.blocked, "type": "blocked"}
    elif status is None and asset.assignment.converged:
        status = {"description": HELD_BACK, "type": "blocked"}
    peers = sorted((catalog.name_of(node), node) for node in asset.target)
    desired = info["cluster"]["desired"] = {
        "created": format_time(asset.unconverged_since_ns),
        "name": CLUSTER_NAME,
        "replicas": [{"name": name, "peer": node} for name, node in peers],
        "status": status or {"description": "waiting for the next step", "type": "meta"},
    }
    if asset.moved_from is not None:
        origin = {"replicas": asset.moved_from.replicas, "placement": asset.moved_from.placement}
        desired["origin"] = {key: to_builtins(value) for key, value in origin.items() if value}
    return info
