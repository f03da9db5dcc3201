"""Moves off a node the streams and consumers whose only replica is in its memory.

Either all of a node's moves start, or none does.
"""

from msgspec.structs import replace

from jetray.meta.api.node_removal import summarize_reasons
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog.catalog import Asset, Catalog
from jetray.meta.placement.reconciler import PlacementReconciler, placement_of
from jetray.protocol.api import errors
from jetray.protocol.api.operator_api import Move


class MemoryMoves:
    """Finds new nodes for a node's single-replica memory assets, before the node restarts."""

    def __init__(
        self, catalog: Catalog, reconciler: PlacementReconciler, streams: StreamApi
    ) -> None:
        self._catalog = catalog
        self._reconciler = reconciler
        self._placer = reconciler.placer
        self._streams = streams

    def start(self, node: str, dry_run: bool) -> list[Move]:
        """Start the moves off a node. If any asset has nowhere to go, raise an error that names it."""
        catalog, name = self._catalog, self._catalog.name_of(node)
        held = (catalog.assets[group] for group in catalog.replicas_on(node))
        alone = {
            asset.raft_group: asset
            for asset in held
            if asset.assignment.in_memory and asset.target == (node,)
        }
        assets = [asset for asset in alone.values() if not self._follows_stream(asset, node)]
        if stuck := sorted(catalog.title(each) for each in assets if not self._candidates(each)):
            raise errors.CLUSTER_NO_PEERS(
                f"no other node can take what only the memory of {name} holds: {summarize_reasons(stuck)}"
            )
        moves = []
        for asset in assets:
            target = self._placer.grow([], 1, self._candidates(asset))
            moves.append(Move(catalog.title(asset), [name], [catalog.name_of(target[0])]))
            if dry_run:
                continue
            if asset.stream:
                self._reconciler.reconcile(replace(asset, target=tuple(target)))
            else:
                self._streams.retarget(asset, target)
        return moves

    def _follows_stream(self, asset: Asset, node: str) -> bool:
        """Whether the asset is a consumer whose stream is leaving the node, or is about to."""
        stream = self._catalog.assets.get(asset.stream)
        return stream is not None and (
            node not in stream.target or (stream.assignment.in_memory and len(stream.target) == 1)
        )

    def _candidates(self, asset: Asset) -> list[str]:
        nodes = self._placer.candidates(placement_of(asset), avoid=asset.target)
        if not asset.stream:
            return nodes
        stream = self._catalog.assets[asset.stream]
        return [node for node in nodes if node in stream.target and node in stream.voters]
