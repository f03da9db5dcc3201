"""Steps each asset's assignment towards where it should be, as reports and nodes come and go.

An asset's `target` is where it should end up. Its peers are that target, except that a stream also
stays on every node where one of its consumers is, and a consumer moves only to a node where its
stream already votes. `reconcile` looks at one asset, and may be repeated at any time.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from jetray.meta.catalog.catalog import Asset
from jetray.meta.limits import ASSETS_PER_TURN
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.liveness import Health
from jetray.meta.placement.placer import NO_ROOM
from jetray.replica.assignment import FailureReport, MembershipReport
from jetray.wire.envelope import META_GROUP


def _is_excluded(asset: Asset, peer: int) -> bool:
    """Whether a forced recovery has cut this peer out of the asset's Raft group."""
    recovery = asset.assignment.recovery
    return recovery is not None and peer != recovery.survivor and peer < recovery.first_new_peer


def _has_quorum_without(asset: Asset, nodes: Sequence[str]) -> bool:
    """Whether a majority of the asset's voters is on other nodes than these.

    If not, nothing can be rebuilt until those nodes are back, and then nothing needs to be.
    """
    return 2 * sum(node in nodes for node in asset.voters) < len(asset.voters)


class PlacementReconciler:
    """Keeps a queue of the assets that may need another target or other peers, and updates them."""

    def __init__(self, context: MetaContext) -> None:
        self.move_status: dict[str, str] = {}  # what each moving group last said that it waits for
        self._context = context
        self._catalog = context.catalog
        self._liveness = context.liveness
        self._queue = dict.fromkeys(self._catalog.assets)
        self._unfinished: dict[str, None] = {}
        self._broken: dict[tuple[str, int], float] = {}  # group and peer: when it last said so
        self._repairing: dict[str, None] = {}
        self._node_health: dict[str, tuple[Health, bool]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def unfinished(self) -> list[Asset]:
        """The assets that are moving, or that wait for a node to take a replica."""
        assets = self._catalog.assets
        return [assets[group] for group in self._unfinished if group in assets]

    def health(self, node: str) -> Health:
        return self._liveness.health(node, self._catalog.name_of(node))

    def check_nodes(self) -> None:
        """Queue the assets that a node's health or room, or a replica's health, may affect."""
        for node in self._catalog.nodes:
            seen = self.health(node), self._liveness.load(node).disk_full
            if self._node_health.setdefault(node, seen) != seen:
                self._node_health[node] = seen
                self.on_node_changed(node)
        self.enqueue(each.raft_group for each in self.unfinished if NO_ROOM in each.blocked)
        self.enqueue(self._repairing)
        self._repairing = {}
        # A broken replica keeps saying so, and may work again after a restart.
        since_s = self._context.replica.now.mono_s - self._context.limits.offline_s
        self.enqueue(group for (group, _), at_s in self._broken.items() if at_s < since_s)
        self._broken = {key: at_s for key, at_s in self._broken.items() if at_s >= since_s}

    def on_node_changed(self, node: str) -> None:
        self.enqueue([META_GROUP, *self._unfinished, *self._catalog.replicas_on(node)])

    def on_report(self, report: MembershipReport) -> None:
        """Record a Raft group's membership, as its leader reports it, and take the next step."""
        asset = self._catalog.assets.get(report.raft_group)
        if asset is None or asset.assignment.converged:
            return
        if report.revision != asset.assignment.revision:
            return  # only the present revision is sure to bind every later leader
        if any(_is_excluded(asset, peer) for peer in report.voters.values()):
            return
        if report.pending_step is not None:
            self.move_status[asset.raft_group] = report.pending_step.description
        members = {*report.voters.values(), *report.learners.values()}
        leaving = {node: peer for node, peer in asset.leaving.items() if peer in members}
        asset = asset.with_assignment(converged=report.pending_step is None)
        self.reconcile(replace(asset, leaving=leaving, voters=tuple(sorted(report.voters))))

    def on_broken(self, broken: FailureReport) -> None:
        """Record that a replica has failed, so that it is replaced."""
        asset = self._catalog.assets.get(broken.raft_group)
        if asset is not None and broken.peer in asset.all_peers.values():
            self._broken[broken.raft_group, broken.peer] = self._context.replica.now.mono_s
            self.enqueue([broken.raft_group])

    def run(self) -> None:
        """Reconcile the next few queued assets."""
        for group in list(islice(self._queue, ASSETS_PER_TURN)):
            del self._queue[group]
            if group in self._catalog.assets:
                self.reconcile(self._catalog.assets[group])
            else:
                self._unfinished.pop(group, None)
                self.move_status.pop(group, None)

    def drop(self, asset: Asset) -> None:
        """Delete an asset and any consumers of it. A consumer's stream may then leave its nodes."""
        gone = [each.raft_group for each in (asset, *self._catalog.consumers(asset.raft_group))]
        self._context.proposed.drop(asset)
        self.enqueue([*gone, asset.stream or asset.raft_group])

    def reconcile(self, asset: Asset) -> Asset:
        """Store an asset, changed or not, with the target and peers that it should have now."""
        group, unusable = asset.raft_group, self.unusable_nodes(asset)
        before = self._catalog.assets.get(group)
        if asset.stream:
            asset = replace(asset, target=tuple(self.consumer_target(asset)))
        else:
            asset = self._with_target(asset, unusable)
        needed = [*self._needed_by_consumers(asset), *self._needed_for_repair(asset)]
        # An unusable replica must be gone before its node can have a new one.
        nodes = [node for node in dict.fromkeys([*asset.target, *needed]) if node not in unusable]
        asset = self._context.proposed.with_peers(asset, nodes or list(asset.assignment.peers))
        if asset.assignment.in_memory:
            asset = asset.with_assignment(abandoned_peers=self._peers_with_lost_memory(asset))
        if asset.converged:
            asset = replace(asset, moved_from=None)
        unfinished = asset.blocked or not asset.converged
        since_ns = asset.unconverged_since_ns or self._context.replica.now.wall_ns
        asset = replace(asset, unconverged_since_ns=since_ns if unfinished else 0)
        self._context.proposed.put(asset)

        if unfinished:
            self._unfinished[group] = None
        else:
            self._unfinished.pop(group, None)
            self.move_status.pop(group, None)
        if asset.stream:
            self.enqueue([asset.stream])
        elif before is None or (before.target, before.voters) != (asset.target, asset.voters):
            self.enqueue(consumer.raft_group for consumer in self._catalog.consumers(group))
        return asset

    def unusable_nodes(self, asset: Asset) -> list[str]:
        """The nodes whose replica can never serve the group again."""
        excluded = [node for node, peer in asset.all_peers.items() if _is_excluded(asset, peer)]
        broken = self.broken_nodes(asset)
        if not _has_quorum_without(asset, broken):
            broken = [node for node in broken if node not in asset.voters]
        return excluded + broken

    def broken_nodes(self, asset: Asset) -> list[str]:
        """The nodes whose replica has lately reported that it has failed."""
        group = asset.raft_group
        return [node for node, peer in asset.all_peers.items() if (group, peer) in self._broken]

    def consumer_target(self, consumer: Asset, first: str = "") -> list[str]:
        """Choose a consumer's nodes from its stream's. A new consumer prefers `first`."""
        stream = self._catalog.assets[consumer.stream]
        count = min(consumer.replicas or stream.replicas, len(stream.target))
        counts, online = self._catalog.consumer_nodes(stream.raft_group), self._liveness.online
        ready = [node for node in stream.target if node in stream.voters]
        current = sorted(consumer.target, key=lambda node: not online(node))
        if count >= len(stream.target):
            ready.sort(key=lambda node: node != first)
        else:
            ready.sort(key=lambda node: (not online(node), counts.get(node, 0), node != first))
        staying = [node for node in current if node in stream.target]
        meanwhile = current or [node for node in stream.voters if node in stream.all_peers]
        return list(dict.fromkeys([*staying, *ready, *meanwhile]))[:count]

    def _with_target(self, asset: Asset, unusable: Sequence[str]) -> Asset:
        """Replace each node that should not hold a replica, as far as others can."""
        placer, placement = self._context.placer, asset.placement
        count = self._meta_size(asset) if asset.raft_group == META_GROUP else asset.replicas
        lost = [node for node in asset.target if self.health(node) == "lost"]
        if not _has_quorum_without(asset, lost):
            lost = []
        bad = {*lost, *unusable}
        good = [node for node in asset.target if placer.suits(node, placement) and node not in bad]
        blocked = ""
        if len(good) > count:
            good = placer.shrink(good, count, asset.voters)
        elif len(good) < count:
            need = self._context.room.need_of(asset)
            good = placer.grow(good, count, placer.candidates(placement, asset.target, need))
            blocked = placer.explain_shortage(placement, good, need) if len(good) < count else ""
        others = [node for node in asset.target if node not in good]
        if good:  # a removed node is given up even without a replacement
            others = [node for node in others if not self._catalog.is_removed(node)]
        target = (*good, *others)[:count]
        same = set(target) == set(asset.target)
        return replace(asset, target=asset.target if same else target, blocked=blocked)

    def _meta_size(self, meta: Asset) -> int:
        """Choose meta's size, which grows only to odd numbers and shrinks only as nodes go."""
        nodes = dict.fromkeys([*self._catalog.nodes, *meta.target])
        active = sum(self._context.placer.suits(node, None) for node in nodes)
        most = max(min(active, max(meta.replicas, self._context.limits.meta_replicas)), 1)
        return max(most - 1 + most % 2, min(len(meta.target), most))

    def _needed_by_consumers(self, stream: Asset) -> list[str]:
        """Return the nodes on which a stream must stay, since a consumer reads from it there."""

        def is_needed(node: str) -> bool:
            is_gone = self._catalog.is_removed(node) or self.health(node) == "lost"
            return self._liveness.online(node) or (node in stream.assignment.peers and not is_gone)

        return sorted(filter(is_needed, self._catalog.consumer_nodes(stream.raft_group)))

    def _needed_for_repair(self, asset: Asset) -> list[str]:
        """Return the leaving nodes to keep while a replica that stays is damaged.

        One of them may have the only good copy.
        """
        online, broken = self._liveness.online, self.broken_nodes(asset)
        going = [n for n in asset.assignment.peers if n not in asset.target and online(n)]
        staying = [node for node in asset.target if online(node) and node not in broken]
        statuses = (self._liveness.load(node).unhealthy.get(asset.raft_group) for node in staying)
        if going and any(status and (status.problem or status.opening) for status in statuses):
            self._repairing[asset.raft_group] = None
            return going
        return []

    def _peers_with_lost_memory(self, asset: Asset) -> tuple[int, ...]:
        """Return the peers that a memory group need not wait for, since their data is surely gone.

        Silence alone never puts a peer here.
        """
        liveness, catalog, peers = self._liveness, self._catalog, asset.all_peers

        def is_gone(node: str) -> bool:
            if liveness.online(node) or node not in catalog.nodes:
                return False
            return catalog.is_removed(node) or liveness.replaced(node, catalog.name_of(node))

        nodes = {*self.broken_nodes(asset), *filter(is_gone, peers)}
        return tuple(sorted(peers[node] for node in nodes))

    def enqueue(self, groups: Iterable[str]) -> None:
        """Queue these Raft groups' assets, to be reconciled soon."""
        self._queue.update(dict.fromkeys(groups))
