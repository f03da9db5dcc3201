"""Decides whether a node can be removed without endangering a stream, a consumer or meta.

A removed node may be switched off at once, so no group may depend on it even for a moment.
"""

from jetray.meta.catalog import Asset, Catalog
from jetray.meta.limits import NAMED_ASSETS
from jetray.meta.presence import Presence
from jetray.meta.reconciler import Reconciler, placement_of


def summary(reasons: list[str]) -> str:
    """The first few reasons, and how many more there are."""
    more = len(reasons) - NAMED_ASSETS
    return "; ".join(reasons[:NAMED_ASSETS]) + (f"; and {more} more" if more > 0 else "")


class NodeRemoval:
    def __init__(self, catalog: Catalog, presence: Presence, reconciler: Reconciler) -> None:
        self._catalog = catalog
        self._presence = presence
        self._reconciler = reconciler

    def refusal(self, node: str) -> str | None:
        """Why the node must not be removed, and what to do instead."""
        catalog, name = self._catalog, self._catalog.name_of(node)
        assets = [catalog.assets[group] for group in catalog.held_by(node)]
        assets.sort(key=lambda asset: (asset.assignment.kind != "stream", catalog.title(asset)))
        reasons = [
            f"{catalog.title(each)} {why}" for each in assets if (why := self._harm(each, node))
        ]
        if not reasons:
            return None
        instead = (
            f"Move its replicas first, with `jetray node drain {name}`"
            if self._presence.online(node)
            else "Bring it back, or see `jetray recover`"
        )
        return (
            f"{name} cannot be spared: {summary(reasons)}. {instead}."
            f" `jetray node remove --force {name}` removes it anyway"
        )

    def may_have_last_copy_in_memory(self, node: str) -> bool:
        assets = (self._catalog.assets[group] for group in self._catalog.held_by(node))
        return any(
            asset.assignment.volatile and node in asset.voters and not self._others(asset, node)
            for asset in assets
        )

    def _harm(self, asset: Asset, node: str) -> str | None:
        if node in asset.voters:
            others = self._others(asset, node)
            if len(asset.voters) == 1:
                return "has its only copy there"
            if not others:
                return "may have its last copy there"
            if 2 * len(others) <= len(asset.voters):
                return "has no quorum without it"
        if asset.assignment.kind == "stream" and node in asset.target:
            staying = [each for each in asset.target if each != node and not self._removed(each)]
            spare = self._reconciler.placer.candidates(placement_of(asset), avoid=asset.target)
            left = min(asset.replicas, len(staying) + len(spare))
            if left // 2 < asset.replicas // 2:  # a majority of them is fewer than was asked for
                return f"would be left with {left} of its {asset.replicas} replicas"
        return None

    def _others(self, asset: Asset, node: str) -> list[str]:
        """The other voters that work, and have lost nothing."""
        broken = self._reconciler.broken(asset)

        def works(voter: str) -> bool:
            trouble = self._presence.load(voter).troubles.get(asset.group)
            return (
                self._presence.online(voter)
                and not self._removed(voter)
                and voter not in broken
                and (trouble is None or (trouble.whole and not trouble.problem))
            )

        return [voter for voter in asset.voters if voter != node and works(voter)]

    def _removed(self, node: str) -> bool:
        record = self._catalog.nodes.get(node)
        return record is not None and record.state == "removed"
