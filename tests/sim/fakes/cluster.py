"""Nodes, and the actors on them that hold real replicas."""

from dataclasses import dataclass
from functools import partial
from random import Random

from jetray.meta.catalog.catalog import Catalog
from jetray.replica.assignment import Assignment
from jetray.replica.host import ReplicaHost
from tests.sim.checks.invariants import Invariants
from tests.sim.fakes.disk import Drive, Mount, Volume
from tests.sim.fakes.network import Network
from tests.sim.fakes.process import Process


@dataclass
class HostedReplica:
    """What a node keeps on disk for one replica."""

    assignment: Assignment
    peer: int
    volume: Volume
    fresh: bool = True


class Actor(Process):
    def __init__(self, node, kind):
        super().__init__(node, f"{kind}{len(node.cluster.processes)}")
        cluster, random = self.cluster, Random(self.world.random.getrandbits(64))
        self.kind = kind
        self.started_s = self.world.now_s
        self.host = ReplicaHost(
            self.address, self, cluster.machines, random, self.now, cluster.limits
        )
        self.deliver = self.host.deliver
        self.on_link_changed = self.host.on_link_changed
        self.on_directory_changed = self.host.on_directory_changed
        self.begin_turn = self.host.set_time

    def open(self, hosted_replica):
        def ready():
            hosted_replica.fresh = False

        mount = Mount(hosted_replica.volume, self.node.drive, self)
        self.host.open(
            hosted_replica.assignment, hosted_replica.peer, mount, hosted_replica.fresh, ready
        )

    def end_turn(self):
        self.host.flush()
        if self.cluster.invariants:
            self.cluster.invariants.inspect(self)
        return self.host.deadline_s


class Node:
    """Does what a node actor does: starts actors, gives them replicas and tells the others."""

    def __init__(self, cluster, id_):
        self.cluster = cluster
        self.id = id_
        self.powered = True
        self.clock_error_s = 0.0
        self.drive = Drive(cluster.world.spread(0.0003, 0.01))
        self.catalog = Catalog()  # empty unless the real meta runs
        self.hosted = {}  # by group
        self.actors = {}  # by kind
        self.permanent = {}  # mailbox: a process that stands outside the cluster's faults
        self.directory = {}  # node: {mailbox: actor}, as far as this node has heard
        self._versions = {}
        self._version = 0

    def hold(self, assignment, peer):
        """Start a replica, or pass it a newer assignment."""
        hosted_replica = self.hosted.get(assignment.raft_group)
        if hosted_replica is not None:
            hosted_replica.assignment = assignment
            if actor := self.actor_of(assignment.raft_group):
                actor.call_soon(partial(actor.host.assign, assignment))
            return
        hosted_replica = HostedReplica(assignment, peer, Volume(self.cluster.world))
        self.hosted[assignment.raft_group] = hosted_replica
        if actor := self.actor_of(assignment.raft_group):
            actor.call_soon(partial(actor.open, hosted_replica))
            self.publish()
        else:
            self.revive()

    def drop(self, group):
        if actor := self.actor_of(group):
            actor.call_soon(partial(actor.host.close, group))
        del self.hosted[group]
        self.publish()

    def actor_of(self, group):
        hosted_replica = self.hosted.get(group.partition("/")[0])
        return hosted_replica and self.actors.get(self._kind(hosted_replica))

    def replica(self, group):
        actor = self.actor_of(group)
        return actor and actor.host.replicas.get(group)

    def kill(self, actor, noticed_s=0.001):
        """`kill -9`: what it wrote stays in the page cache."""
        if not actor.alive:
            return
        actor.alive = False
        del self.actors[actor.kind]
        network, world = self.cluster.network, self.cluster.world
        for link in network.links_of(actor):
            world.after(noticed_s * world.random.uniform(0.1, 1), network.break_link, link)
        if self.powered and world.chance(0.5):
            self.publish()

    def cut_power(self):
        self.powered = False
        for actor in list(self.actors.values()):
            self.kill(actor, noticed_s=5)
        for hosted_replica in self.hosted.values():
            hosted_replica.volume.lose_power()

    def power_on(self):
        self.powered = True
        self.revive()

    def revive(self):
        """Start again every actor that has died."""
        if not self.powered:
            return
        missing = [each for each in self.hosted.values() if self._kind(each) not in self.actors]
        for hosted_replica in missing:
            kind = self._kind(hosted_replica)
            actor = self.actors[kind] = self.actors.get(kind) or Actor(self, kind)
            actor.call_soon(partial(actor.open, hosted_replica))
        if missing:
            self.publish()

    def publish(self):
        mailboxes = {mailbox: process.address for mailbox, process in self.permanent.items()}
        for group in self.hosted:
            if actor := self.actor_of(group):
                mailboxes[group] = actor.address
        self._version += 1
        world = self.cluster.world
        for node in self.cluster.nodes.values():
            delay_s = 0 if node is self else world.spread(0.001, 0.1)
            world.after(delay_s, node.on_directory_update, self.id, self._version, mailboxes)

    def on_directory_update(self, node, version, mailboxes):
        if version <= self._versions.get(node, 0):
            return
        if self.cluster.network.is_cut(node, self.id):
            self.cluster.world.after(0.3, self.on_directory_update, node, version, mailboxes)
            return
        self._versions[node], self.directory[node] = version, mailboxes
        for process in (*self.actors.values(), *self.permanent.values()):
            process.call_soon(process.on_directory_changed)

    def _kind(self, hosted_replica):
        return "all" if self.cluster.shares_actor else hosted_replica.assignment.kind


class Cluster:
    def __init__(self, world, nodes, machines, limits, checked=True):
        self.monotonic_origins_s = {}  # by node: its processes share one monotonic clock
        self.world = world
        self.limits = limits
        self.network = Network(world)
        self.invariants = invariants = Invariants(world, self.network) if checked else None
        self.machines = {
            kind: invariants.checked_factory(make) if checked else make
            for kind, make in machines.items()
        }
        self.processes = {}  # by address, the dead too
        self.turn_s = world.spread(0.00002, 0.001)
        self.shares_actor = world.chance(0.2)  # every kind of replica shares one actor
        self.nodes = {id_: Node(self, id_) for id_ in "abcdefghi"[:nodes]}
        self.storage = list(self.nodes.values())

    def add_outside_node(self, id_):
        """A node that holds no replica."""
        self.nodes[id_] = Node(self, id_)
        return self.nodes[id_]

    def retire(self, node):
        """Take a node's power for good."""
        node.cut_power()
        self.storage.remove(node)

    def actors(self):
        return [actor for node in self.storage for actor in node.actors.values()]

    def replicas(self, group):
        """The running ones, by node."""
        return {node: replica for node in self.storage if (replica := node.replica(group))}

    def leader(self, group):
        """The node that leads in the highest term, if any does."""
        terms = {
            node: replica.driver.raft.term
            for node, replica in self.replicas(group).items()
            if replica.driver and replica.driver.context.is_leader
        }
        return max(terms, key=terms.get, default=None)

    def machine(self, group, node=None):
        return (node or self.leader(group)).replica(group).driver.machine.inner

    def call(self, node, group, event):
        """Pass an event to a replica's driver, on its actor's loop."""

        def run():
            if replica := node.replica(group):
                replica.call(event)

        if actor := node.actor_of(group):
            actor.call_soon(run)
