"""Decides whether a node can be removed without endangering a stream, a consumer or meta.

A removed node may be switched off at once, so no group may depend on it even for a moment.
"""

from jetray.meta.catalog.catalog import Asset
from jetray.meta.limits import NAMED_ASSETS
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.reconciler import PlacementReconciler


def summarize_reasons(reasons: list[str]) -> str:
    """Join the first few reasons, and say how many more there are."""
    more = len(reasons) - NAMED_ASSETS
    return "; ".join(reasons[:NAMED_ASSETS]) + (f"; and {more} more" if more > 0 else "")


class NodeRemovalCheck:
    """Finds the assets that would lose their quorum or their last copy with a node."""

    def __init__(self, context: MetaContext, reconciler: PlacementReconciler) -> None:
        self._catalog = context.catalog
        self._liveness = context.liveness
        self._placer = context.placer
        self._reconciler = reconciler

    def refusal(self, node: str) -> str | None:
        """Why the node must not be removed, and what to do instead."""
        catalog, name = self._catalog, self._catalog.name_of(node)
        assets = catalog.assets_on(node)
        assets.sort(key=lambda asset: (not asset.is_stream, catalog.title(asset)))
        risks = ((catalog.title(asset), self._risk(asset, node)) for asset in assets)
        reasons = [f"{title} {risk}" for title, risk in risks if risk]
        if not reasons:
            return None
        instead = (
            f"Move its replicas first, with `jetray node drain {name}`"
            if self._liveness.online(node)
            else "Bring it back, or see `jetray recover`"
        )
        return (
            f"{name} cannot be spared: {summarize_reasons(reasons)}. {instead}."
            f" `jetray node remove --force {name}` removes it anyway"
        )

    def may_have_last_copy_in_memory(self, node: str) -> bool:
        assets = (asset for asset in self._catalog.assets_on(node) if asset.assignment.in_memory)
        return any(node in each.voters and not self._other_voters(each, node) for each in assets)

    def _risk(self, asset: Asset, node: str) -> str | None:
        if node in asset.voters:
            others = self._other_voters(asset, node)
            if len(asset.voters) == 1:
                return "has its only copy there"
            if not others:
                return "may have its last copy there"
            if 2 * len(others) <= len(asset.voters):
                return "has no quorum without it"
        if asset.is_stream and node in asset.target:
            staying = [n for n in asset.target if n != node and not self._catalog.is_removed(n)]
            left = min(asset.replicas, len(staying) + len(self._placer.spare_nodes(asset)))
            if left // 2 < asset.replicas // 2:  # a majority of them is fewer than was asked for
                return f"would be left with {left} of its {asset.replicas} replicas"
        return None

    def _other_voters(self, asset: Asset, node: str) -> list[str]:
        """The other voters that work, and have lost nothing."""
        broken = self._reconciler.broken_nodes(asset)

        def works(voter: str) -> bool:
            status = self._liveness.load(voter).unhealthy.get(asset.raft_group)
            return (
                self._liveness.online(voter)
                and not self._catalog.is_removed(voter)
                and voter not in broken
                and (status is None or (status.log_intact and not status.problem))
            )

        return [voter for voter in asset.voters if voter != node and works(voter)]
