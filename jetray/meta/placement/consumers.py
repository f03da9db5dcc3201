"""Places and drops consumers, as their stream's log lists them.

The stream decides which consumers exist. Meta applies its placement updates in order, with no gap.
"""

from dataclasses import dataclass

from msgspec import msgpack
from msgspec.structs import replace

from jetray.meta.catalog.catalog import Asset
from jetray.meta.catalog.proposed import ProposedCatalog
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.wire.envelope import Address
from jetray.wire.placement import DesiredConsumer, PlacementUpdate, PlacementVersion


@dataclass
class ConsumerPlacer:
    """Turns each stream's placement updates into consumers in the leader's catalog."""

    proposed: ProposedCatalog
    reconciler: PlacementReconciler

    def apply(self, sender: Address, update: PlacementUpdate) -> PlacementVersion:
        """Apply a stream's update if it is newer and leaves no gap. Return the version now held."""
        catalog, stream = self.proposed.catalog, sender.mailbox
        if stream not in catalog.assets:
            return update.version
        held = catalog.placement_versions.get(stream, (0, 0))
        if update.version <= held or (update.since is not None and update.since > held):
            return held
        removed = update.removed
        if update.since is None:  # it lists every consumer
            kept = {desired.raft_group for desired in update.desired}
            placed = (each.raft_group for each in catalog.consumers(stream))
            removed = [group for group in placed if group not in kept]
        new = sum(desired.raft_group not in catalog.assets for desired in update.desired)
        if catalog.free_bytes <= 0 and new > sum(group in catalog.assets for group in removed):
            return held  # the stream asks again, until there is room or they are deleted
        for desired in update.desired:
            asset = catalog.assets.get(desired.raft_group)
            if asset is None:
                unplaced = self._new_asset(desired, stream, [])
                nodes = self.reconciler.consumer_target(unplaced, first=sender.node)
                self.reconciler.reconcile(self._new_asset(desired, stream, nodes))
            elif asset.replicas != desired.replicas:
                self.reconciler.reconcile(replace(asset, replicas=desired.replicas))
        for group in removed:
            if group in catalog.assets:
                self.reconciler.drop(catalog.assets[group])
        self.proposed.put_placement_version(stream, update.version)
        return update.version

    def _new_asset(self, desired: DesiredConsumer, stream: str, nodes: list[str]) -> Asset:
        group, spec, encoded = desired.raft_group, desired.spec, msgpack.encode(desired.spec)
        asset = self.proposed.new_asset(group, "consumer", nodes, encoded, desired.in_memory)
        asset = replace(asset, account=spec.account, name=spec.name)
        return replace(asset, replicas=desired.replicas, stream=stream)
