"""Placing the consumers that a stream's log says it has."""

from msgspec import msgpack
from msgspec.structs import replace

from jetray.meta.catalog import Asset
from jetray.meta.draft import Draft
from jetray.meta.reconciler import Reconciler
from jetray.protocol.letters import Address
from jetray.protocol.roster import Roster, Version, Wanted


def take_roster(draft: Draft, reconciler: Reconciler, sender: Address, roster: Roster) -> Version:
    """Act on a roster if it is newer and leaves no gap. Returns the version now held."""
    catalog, stream = draft.catalog, sender.box
    if stream not in catalog.assets:
        return roster.version
    held = catalog.rosters.get(stream, (0, 0))
    if roster.version <= held or (roster.since is not None and roster.since > held):
        return held
    removed = roster.removed
    if roster.since is None:
        kept = {wanted.group for wanted in roster.wanted}
        removed = [each.group for each in catalog.consumers(stream) if each.group not in kept]
    new = sum(wanted.group not in catalog.assets for wanted in roster.wanted)
    if catalog.room_bytes <= 0 and new > sum(group in catalog.assets for group in removed):
        return held  # the stream asks again, until there is room or they are deleted
    for wanted in roster.wanted:
        asset = catalog.assets.get(wanted.group)
        if asset is None:
            _found(draft, reconciler, sender, wanted)
        elif asset.replicas != wanted.replicas:
            reconciler.review(replace(asset, replicas=wanted.replicas))
    for group in removed:
        if group in catalog.assets:
            reconciler.drop(catalog.assets[group])
    draft.put_roster(stream, roster.version)
    return roster.version


def _found(draft: Draft, reconciler: Reconciler, stream: Address, wanted: Wanted) -> None:
    def placed(nodes: list[str]) -> Asset:
        spec = wanted.spec
        asset = draft.found(wanted.group, "consumer", nodes, msgpack.encode(spec), wanted.volatile)
        return replace(
            asset, replicas=wanted.replicas, account=spec.account, name=spec.name, stream=stream.box
        )

    reconciler.review(placed(reconciler.consumer_target(placed([]), first=stream.node)))
