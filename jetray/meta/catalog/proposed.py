"""The leader's catalog: what is committed, what it has proposed, and what it is about to.

Requests are checked against this catalog, so they need not wait for one another's commits.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from jetray.meta.catalog.catalog import (
    FORMAT,
    Asset,
    Catalog,
    CatalogNode,
    CatalogUpdate,
    Tombstone,
)
from jetray.replica.assignment import Assignment, RaftGroupKind
from jetray.wire.placement import PlacementVersion


class ProposedCatalog:
    """Makes every change to the leader's catalog, and collects the changes into the next update."""

    def __init__(self, committed: Catalog) -> None:
        self.catalog = Catalog(committed.full_update())
        self.edits = 0
        self._reserved: dict[tuple[str, bool], Counter[int]] = defaultdict(Counter)
        for asset in self.catalog.assets.values():
            self._count_reserved(asset, 1)
        self._begin()

    def reservations(self, node: str, in_memory: bool) -> Mapping[int, int]:
        """Count the memory streams, or the file streams, that target a node, by `max_bytes`."""
        return self._reserved[node, in_memory]

    def _begin(self) -> None:
        self.revision = self.catalog.revision + 1  # of the next update
        self._update = CatalogUpdate(FORMAT, self.catalog.revision, self.revision)
        self._changed: dict[str, None] = {}
        self._edits_proposed = self.edits

    def pop_update(self) -> CatalogUpdate | None:
        """Return all that has changed since the last call as one update, or None if nothing has."""
        if self.edits == self._edits_proposed:
            return None
        assets = [self.catalog.assets[group] for group in self._changed]
        update = replace(self._update, assets=assets)
        self.catalog.set_revision(self.revision)
        self._begin()
        return update

    def new_stream_group(self) -> str:
        """Return an unused Raft group id. `Catalog.is_deleted` reads the revision back from it."""
        return f"S{self.revision}-{self.edits - self._edits_proposed}"

    def new_asset(
        self, group: str, kind: RaftGroupKind, nodes: Sequence[str], spec: bytes, in_memory: bool
    ) -> Asset:
        """Build an asset for the caller to complete and `put`. The first node leads at first."""
        peers = {node: peer for peer, node in enumerate(nodes, 1)}
        return Asset.new(
            Assignment(group, kind, self.revision, peers, peers, spec, in_memory, True)
        )

    def with_peers(self, asset: Asset, nodes: Sequence[str]) -> Asset:
        """Return the asset with these nodes as its peers, and its other replicas as `leaving`.

        A node keeps its peer id for as long as it holds the replica.
        """
        if asset.assignment.peers.keys() == set(nodes):
            return asset
        held, next_peer = asset.all_peers, asset.next_peer
        for node in nodes:
            if node not in held:
                held[node], next_peer = next_peer, next_peer + 1
        peers = {node: held.pop(node) for node in nodes}
        asset = asset.with_assignment(revision=self.revision, peers=peers, converged=False)
        return replace(asset, next_peer=next_peer, leaving=held)

    def with_spec(self, asset: Asset, spec: bytes) -> Asset:
        if spec == asset.assignment.spec:
            return asset
        return asset.with_assignment(revision=self.revision, spec=spec)

    def put(self, asset: Asset) -> None:
        """Store an asset, and add a tombstone for each replica that it no longer has."""
        before = self.catalog.assets.get(asset.raft_group)
        if asset == before:
            return
        if before is not None:
            self._add_tombstones(before, kept=asset.all_peers)
            self._count_reserved(before, -1)
        self._count_reserved(asset, 1)
        self.catalog.put(asset)
        self._changed[asset.raft_group] = None
        self.edits += 1

    def drop(self, asset: Asset) -> None:
        """Delete an asset and any consumers of it, with a tombstone for each of their replicas."""
        for each in [*self.catalog.consumers(asset.raft_group), asset]:
            self._add_tombstones(each, kept={})
            self._count_reserved(each, -1)
            self.catalog.drop(each.raft_group)
            self._changed.pop(each.raft_group, None)
            self._update.placement_versions.pop(each.raft_group, None)
            self._update.dropped.append(each.raft_group)
        self.edits += 1

    def put_node(self, record: CatalogNode) -> None:
        if self.catalog.nodes.get(record.info.id) != record:
            self.catalog.put_node(record)
            self._update.nodes.append(record)
            self.edits += 1

    def put_placement_version(self, stream: str, version: PlacementVersion) -> None:
        self.catalog.put_placement_version(stream, version)
        self._update.placement_versions[stream] = version
        self.edits += 1

    def clear_tombstones(self, node: str, revision: int) -> None:
        """Drop the tombstones that a node has carried out, which are those up to `revision`."""
        tombstones = self.catalog.tombstones(node)
        if tombstones and tombstones[0].revision <= revision < self.revision:
            self.catalog.clear_tombstones(node, revision)
            self._update.deleted_through[node] = revision
            self.edits += 1

    def _count_reserved(self, asset: Asset, sign: int) -> None:
        if asset.is_stream and (max_bytes := asset.spec.config.max_bytes) > 0:
            for node in asset.target:
                counts = self._reserved[node, asset.assignment.in_memory]
                counts[max_bytes] += sign
                if not counts[max_bytes]:
                    del counts[max_bytes]

    def _add_tombstones(self, asset: Asset, kept: dict[str, int]) -> None:
        for node, peer in asset.all_peers.items():
            if kept.get(node) != peer:
                tombstone = Tombstone(node, asset.raft_group, peer, self.revision)
                self.catalog.add_tombstone(tombstone)
                self._update.tombstones.append(tombstone)
