"""Places and drops consumers, as their stream's log lists them.

The stream decides which consumers exist. Meta applies its placement updates in order, with no gap.
"""

from msgspec import msgpack
from msgspec.structs import replace

from jetray.meta.catalog.catalog import Asset
from jetray.meta.catalog.proposed import ProposedCatalog
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.wire.envelope import Address
from jetray.wire.placement import DesiredConsumer, PlacementUpdate, PlacementVersion


def apply_placement_update(
    proposed: ProposedCatalog,
    reconciler: PlacementReconciler,
    sender: Address,
    update: PlacementUpdate,
) -> PlacementVersion:
    """Apply a stream's update if it is newer and leaves no gap. Returns the version now held."""
    catalog, stream = proposed.catalog, sender.mailbox
    if stream not in catalog.assets:
        return update.version
    held = catalog.placement_versions.get(stream, (0, 0))
    if update.version <= held or (update.since is not None and update.since > held):
        return held
    removed = update.removed
    if update.since is None:
        kept = {desired.raft_group for desired in update.desired}
        removed = [
            each.raft_group for each in catalog.consumers(stream) if each.raft_group not in kept
        ]
    new = sum(desired.raft_group not in catalog.assets for desired in update.desired)
    if catalog.free_bytes <= 0 and new > sum(group in catalog.assets for group in removed):
        return held  # the stream asks again, until there is room or they are deleted
    for desired in update.desired:
        asset = catalog.assets.get(desired.raft_group)
        if asset is None:
            _place_new(proposed, reconciler, sender, desired)
        elif asset.replicas != desired.replicas:
            reconciler.reconcile(replace(asset, replicas=desired.replicas))
    for group in removed:
        if group in catalog.assets:
            reconciler.drop(catalog.assets[group])
    proposed.put_placement_version(stream, update.version)
    return update.version


def _place_new(
    proposed: ProposedCatalog,
    reconciler: PlacementReconciler,
    stream: Address,
    desired: DesiredConsumer,
) -> None:
    def placed(nodes: list[str]) -> Asset:
        spec = desired.spec
        asset = proposed.new_asset(
            desired.raft_group, "consumer", nodes, msgpack.encode(spec), desired.in_memory
        )
        return replace(
            asset,
            replicas=desired.replicas,
            account=spec.account,
            name=spec.name,
            stream=stream.mailbox,
        )

    reconciler.reconcile(placed(reconciler.consumer_target(placed([]), first=stream.node)))
