"""Steps each asset's assignment towards where it should be, as reports and nodes come and go.

An asset's `target` is where it should end up. Its peers are that target, except that a stream also
stays on every node where one of its consumers is, and a consumer moves only to a node where its
stream already votes. A review looks at one asset, and may be repeated at any time.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from jetray.meta.catalog import Asset
from jetray.meta.draft import Draft
from jetray.meta.limits import TURN_REVIEWS, Limits
from jetray.meta.placement import Placer
from jetray.meta.presence import Health, Presence
from jetray.protocol.letters import META_GROUP
from jetray.protocol.stream_api import Placement, decode_spec
from jetray.replica.assignment import Broken, Recovery, Report
from jetray.replica.machine import Port


def placement_of(asset: Asset) -> Placement | None:
    if asset.assignment.kind != "stream":
        return None
    return decode_spec(asset.assignment.spec).config.placement


def _shunned(recovery: Recovery, peer: int) -> bool:
    return peer != recovery.survivor and peer < recovery.first_new_peer


def _has_quorum_without(asset: Asset, nodes: Sequence[str]) -> bool:
    """If not, nothing can be rebuilt until they are back, and then nothing needs to be."""
    return 2 * sum(node in nodes for node in asset.voters) < len(asset.voters)


class Reconciler:
    def __init__(self, port: Port, draft: Draft, presence: Presence, limits: Limits) -> None:
        self.placer = Placer(draft.catalog, presence)
        self.steps: dict[str, str] = {}  # what each moving group last said that it waits for
        self._port = port
        self._draft = draft
        self._catalog = draft.catalog
        self._presence = presence
        self._limits = limits
        self._due = dict.fromkeys(self._catalog.assets)
        self._unfinished: dict[str, None] = {}
        self._broken: dict[tuple[str, int], float] = {}  # group and peer: when it last said so
        self._repairing: dict[str, None] = {}
        self._seen: dict[str, tuple[Health, bool]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._due)

    @property
    def unfinished(self) -> list[Asset]:
        """Those that are moving, or wait for a node to take a replica."""
        assets = self._catalog.assets
        return [assets[group] for group in self._unfinished if group in assets]

    def health(self, node: str) -> Health:
        return self._presence.health(node, self._catalog.name_of(node))

    def look_at_nodes(self) -> None:
        for node in self._catalog.nodes:
            seen = self.health(node), self._presence.load(node).full
            if self._seen.setdefault(node, seen) != seen:
                self._seen[node] = seen
                self.node_changed(node)
        self.mark(self._repairing)
        self._repairing = {}
        # A broken replica keeps saying so, and may work again after a restart.
        since_s = self._port.now.mono_s - self._limits.offline_s
        self.mark(group for (group, _), at_s in self._broken.items() if at_s < since_s)
        self._broken = {key: at_s for key, at_s in self._broken.items() if at_s >= since_s}

    def node_changed(self, node: str) -> None:
        self.mark([META_GROUP, *self._unfinished, *self._catalog.held_by(node)])

    def reported(self, report: Report) -> None:
        asset = self._catalog.assets.get(report.group)
        if asset is None or asset.assignment.settled:
            return
        if report.revision != asset.assignment.revision:
            return  # only the present revision is sure to bind every later leader
        recovery = asset.assignment.recovery
        if recovery and any(_shunned(recovery, peer) for peer in report.voters.values()):
            return
        if report.step is not None:
            self.steps[asset.group] = report.step.description
        members = {*report.voters.values(), *report.learners.values()}
        leaving = {node: peer for node, peer in asset.leaving.items() if peer in members}
        assignment = replace(asset.assignment, settled=report.step is None)
        voters = tuple(sorted(report.voters))
        self.review(replace(asset, assignment=assignment, leaving=leaving, voters=voters))

    def broke(self, broken: Broken) -> None:
        asset = self._catalog.assets.get(broken.group)
        if asset is not None and broken.peer in asset.held.values():
            self._broken[broken.group, broken.peer] = self._port.now.mono_s
            self.mark([broken.group])

    def run(self) -> None:
        for group in list(islice(self._due, TURN_REVIEWS)):
            del self._due[group]
            if group in self._catalog.assets:
                self.review(self._catalog.assets[group])
            else:
                self._unfinished.pop(group, None)
                self.steps.pop(group, None)

    def drop(self, asset: Asset) -> None:
        gone = [asset.group, *(each.group for each in self._catalog.consumers(asset.group))]
        self._draft.drop(asset)
        self.mark([*gone, asset.stream or asset.group])

    def review(self, asset: Asset) -> Asset:
        """Store an asset, changed or not, with the target and peers that it should have now."""
        before = self._catalog.assets.get(asset.group)
        unusable = self.unusable(asset)
        if asset.stream:
            asset = replace(asset, target=tuple(self.consumer_target(asset)))
        else:
            asset = self._aim(asset, unusable)
        needed = [*self._needed_by_consumers(asset), *self._needed_for_repair(asset)]
        nodes = dict.fromkeys([*asset.target, *needed])
        asset = self._draft.with_peers(asset, self._runnable(asset, nodes, unusable))
        if asset.assignment.volatile:
            assignment = replace(asset.assignment, given_up=self._without_memory(asset))
            asset = replace(asset, assignment=assignment)
        unfinished = asset.blocked or not asset.converged
        since_ns = (asset.since_ns or self._port.now.wall_ns) if unfinished else 0
        asset = replace(asset, origin=None if asset.converged else asset.origin, since_ns=since_ns)
        self._draft.put(asset)

        if unfinished:
            self._unfinished[asset.group] = None
        else:
            self._unfinished.pop(asset.group, None)
            self.steps.pop(asset.group, None)
        if asset.stream:
            self.mark([asset.stream])
        elif before is None or (before.target, before.voters) != (asset.target, asset.voters):
            self.mark(consumer.group for consumer in self._catalog.consumers(asset.group))
        return asset

    def unusable(self, asset: Asset) -> list[str]:
        """The nodes whose replica can never serve the group again."""
        recovery = asset.assignment.recovery
        shunned = [n for n, peer in asset.held.items() if recovery and _shunned(recovery, peer)]
        broken = self.broken(asset)
        if not _has_quorum_without(asset, broken):
            broken = [node for node in broken if node not in asset.voters]
        return shunned + broken

    def broken(self, asset: Asset) -> list[str]:
        return [node for node, peer in asset.held.items() if (asset.group, peer) in self._broken]

    def consumer_target(self, consumer: Asset, first: str = "") -> list[str]:
        """`first` is the node to prefer for a new consumer."""
        stream = self._catalog.assets[consumer.stream]
        count = min(consumer.replicas or stream.replicas, len(stream.target))
        beside, online = self._catalog.beside(stream.group), self._presence.online
        ready = [node for node in stream.target if node in stream.voters]
        current = sorted(consumer.target, key=lambda node: not online(node))
        if count >= len(stream.target):
            ready.sort(key=lambda node: node != first)
        else:
            ready.sort(key=lambda node: (not online(node), beside.get(node, 0), node != first))
        staying = [node for node in current if node in stream.target]
        meanwhile = current or [node for node in stream.voters if node in stream.held]
        return list(dict.fromkeys([*staying, *ready, *meanwhile]))[:count]

    def _aim(self, asset: Asset, unusable: Sequence[str]) -> Asset:
        """Replace each node that should not hold a replica, as far as others can."""
        placer, placement, nodes = self.placer, placement_of(asset), self._catalog.nodes
        count = self._meta_size(asset) if asset.group == META_GROUP else asset.replicas
        lost = [node for node in asset.target if self.health(node) == "lost"]
        if not _has_quorum_without(asset, lost):
            lost = []
        good = [
            node
            for node in asset.target
            if placer.suits(node, placement) and node not in lost and node not in unusable
        ]
        if len(good) > count:
            good = placer.shrink(good, count, asset.voters)
        elif len(good) < count:
            good = placer.grow(good, count, placer.candidates(placement, avoid=asset.target))
        blocked = placer.why_not(placement, good) if len(good) < count else ""
        others = [node for node in asset.target if node not in good]
        if good:  # a removed node is given up even without a replacement
            others = [n for n in others if n not in nodes or nodes[n].state != "removed"]
        target = (*good, *others)[:count]
        same = set(target) == set(asset.target)
        return replace(asset, target=asset.target if same else target, blocked=blocked)

    def _meta_size(self, meta: Asset) -> int:
        """Meta grows only to an odd size, and shrinks only as nodes are taken away."""
        nodes = dict.fromkeys([*self._catalog.nodes, *meta.target])
        active = sum(self.placer.suits(node, None) for node in nodes)
        most = max(min(active, max(meta.replicas, self._limits.meta_replicas)), 1)
        return max(most - 1 + most % 2, min(len(meta.target), most))

    def _needed_by_consumers(self, stream: Asset) -> list[str]:
        nodes = self._catalog.beside(stream.group)
        peers = stream.assignment.peers
        return [
            node
            for node in sorted(nodes)
            if self._presence.online(node) or (node in peers and not self._given_up(node))
        ]

    def _needed_for_repair(self, asset: Asset) -> list[str]:
        """While a replica that stays is damaged, one that goes may have the only good copy."""
        online, broken = self._presence.online, self.broken(asset)
        going = [n for n in asset.assignment.peers if n not in asset.target and online(n)]
        staying = [node for node in asset.target if online(node) and node not in broken]
        troubles = (self._presence.load(node).troubles.get(asset.group) for node in staying)
        if going and any(trouble and trouble.problem for trouble in troubles):
            self._repairing[asset.group] = None
            return going
        return []

    def _without_memory(self, asset: Asset) -> tuple[int, ...]:
        """The peers that a memory group need not wait for. Silence alone never makes one."""
        presence, nodes, broken = self._presence, self._catalog.nodes, self.broken(asset)

        def is_gone(node: str) -> bool:
            if presence.online(node) or node not in nodes:
                return False
            return nodes[node].state == "removed" or presence.replaced(node, nodes[node].info.name)

        return tuple(sorted(p for node, p in asset.held.items() if node in broken or is_gone(node)))

    def _given_up(self, node: str) -> bool:
        record = self._catalog.nodes.get(node)
        return self.health(node) == "lost" or (record is not None and record.state == "removed")

    def _runnable(self, asset: Asset, nodes: Iterable[str], unusable: Sequence[str]) -> list[str]:
        """An unusable replica must be gone before its node can have a new one."""
        usable = [node for node in nodes if node not in unusable]
        return usable or list(asset.assignment.peers)

    def mark(self, groups: Iterable[str]) -> None:
        """Have these reviewed soon."""
        self._due.update(dict.fromkeys(groups))
