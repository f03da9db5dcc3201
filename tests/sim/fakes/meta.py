"""Stands in for meta: decides where groups are wanted, by the rules of `replica/assignment.py`."""

from itertools import count
from math import inf

from msgspec import msgpack
from msgspec.structs import replace

from jetray.replica.assignment import Assignment, FailureReport, ForcedRecovery, MembershipReport
from jetray.wire.envelope import META_GROUP, Channel
from jetray.wire.placement import PlacementAck, PlacementUpdate
from tests.sim.fakes.process import Process


class Placement:
    def __init__(self, assignment):
        self.assignment = assignment
        self.ids = dict(assignment.peers)  # node: peer, for every replica not yet ordered deleted
        self.dropped = {}  # peer: the revision that stopped wanting it
        self.target = list(assignment.peers)
        self.broken = set()


class FakeMeta(Process):
    def __init__(self, cluster):
        node = cluster.add_outside_node("meta")
        super().__init__(node, META_GROUP)
        node.permanent[META_GROUP] = self
        node.publish()
        self.placements = {}
        self._consumers = {}  # stream: (version, its consumers)
        self._peer_ids = count(1)

    def assignments(self):
        return [placement.assignment for placement in self.placements.values()]

    def create_group(self, group, kind, spec, nodes, in_memory=False):
        peers = {node: next(self._peer_ids) for node in nodes}
        assignment = Assignment(group, kind, 1, peers, peers, spec, in_memory)
        self.placements[group] = Placement(assignment)
        self._issue(self.placements[group])

    def move(self, group, nodes):
        self.placements[group].target = list(nodes)
        self._revise(self.placements[group])

    def configure(self, group, spec):
        self._revise(self.placements[group], spec=spec)

    def delete_group(self, group):
        del self.placements[group]
        self._send_orders(group)

    def abandon(self, group, node):
        placement = self.placements[group]
        placement.assignment = replace(placement.assignment, abandoned_peers=(placement.ids[node],))
        self._issue(placement)

    def force_recovery(self, group, node):
        placement = self.placements[group]
        survivor, revision = placement.ids[node], placement.assignment.revision + 1
        placement.ids, placement.dropped = {node: survivor}, {}
        placement.target = [node, *(each for each in placement.target if each != node)]
        self._revise(placement, recovery=ForcedRecovery(revision, survivor, next(self._peer_ids)))

    def deliver(self, envelope):
        if envelope.channel == Channel.MACHINE:
            held = self._on_placement_update(
                envelope.sender.mailbox, msgpack.decode(envelope.data, type=PlacementUpdate)
            )
            self.send_struct(envelope.sender, Channel.MACHINE, PlacementAck(held))
            return
        report = msgpack.decode(envelope.data, type=MembershipReport | FailureReport)
        placement = self.placements.get(report.raft_group)
        if placement is None:
            return
        if isinstance(report, MembershipReport):
            self._on_report(placement, report)
        elif report.peer in placement.assignment.peers.values():
            self.world.reach("broken peer replaced", f"{report.raft_group} {report.reason}")
            placement.broken.add(report.peer)
            self._revise(placement)

    def _on_placement_update(self, stream, update):
        """Each consumer is put beside every replica of its stream, once and for all."""
        held, groups = self._consumers.get(stream, ((0, 0), []))
        if stream not in self.placements:
            return update.version
        if update.version <= held or (update.since is not None and update.since > held):
            return held
        wanted = {each.raft_group: each for each in update.desired}
        kept = [g for g in groups if g in wanted or (update.since and g not in update.removed)]
        for group in groups:
            if group not in kept:
                self.delete_group(group)
        for group, each in wanted.items():
            if group not in kept:
                kept.append(group)
                nodes = self.placements[stream].target
                self.create_group(
                    group, "consumer", msgpack.encode(each.spec), nodes, each.in_memory
                )
        self._consumers[stream] = update.version, kept
        return update.version

    def _on_report(self, placement, report):
        members = {*report.voters.values(), *report.learners.values()}
        for node, peer in list(placement.ids.items()):
            if placement.dropped.get(peer, inf) <= report.revision and peer not in members:
                del placement.ids[node]
                self._send_orders(report.raft_group)
        assignment = placement.assignment
        if self._wanted(placement) != list(assignment.peers):
            self._revise(placement)
        elif report.pending_step is None and report.revision == assignment.revision:
            placement.assignment = replace(assignment, converged=True)
            self._issue(placement)

    def _wanted(self, placement):
        sound = [
            each for each in placement.target if placement.ids.get(each) not in placement.broken
        ]
        return sound or list(placement.assignment.peers)

    def _revise(self, placement, **changes):
        revision = placement.assignment.revision + 1
        peers = {}
        for node in self._wanted(placement):
            peers[node] = placement.ids[node] = placement.ids.get(node) or next(self._peer_ids)
        placement.dropped = {
            peer: placement.dropped.get(peer, revision)
            for node, peer in placement.ids.items()
            if node not in peers
        }
        placement.assignment = replace(
            placement.assignment, revision=revision, peers=peers, converged=False, **changes
        )
        self._issue(placement)

    def _issue(self, placement):
        assignment = placement.assignment
        state = "converged" if assignment.converged else "wanted"
        self.world.log(
            f"{assignment.raft_group} {state} on {assignment.peers}, r{assignment.revision}"
        )
        self._send_orders(assignment.raft_group)

    def _send_orders(self, group):
        for node in self.cluster.storage:
            self.world.after(self.world.spread(0.001, 0.3), self._order, node, group)

    def _order(self, node, group):
        if not node.powered or self.cluster.network.is_cut(self.node.id, node.id):
            self.world.after(0.5, self._order, node, group)
            return
        placement, hosted_replica = self.placements.get(group), node.hosted.get(group)
        peer = placement and placement.ids.get(node.id)
        if hosted_replica and hosted_replica.peer != peer:
            node.drop(group)
        if peer:
            node.hold(placement.assignment, peer)
