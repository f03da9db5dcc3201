"""The nemesis, as in Jepsen: seeded faults, of a few kinds in each run, aimed mostly at leaders."""

from functools import partial
from itertools import permutations

from tests.sim.fakes.cluster import Actor
from tests.sim.fakes.network import kind_of

_ISOLATED_S = 3
_BRIEF_LENGTH, _BRIEF_PAUSE = 0.15, 0.3  # against those of a full run
_TRIGGER_TAGS = (
    "Vote",
    "AskVote",
    "TakeOver",
    "Chunk",
    "Taken",
    "Replies",
    "Ack",
    "Append",
    "Report",
)


class Nemesis:
    """`killable` nodes may die. `damageable` ones may also have their files damaged."""

    def __init__(self, cluster, groups, killable, damageable=(), extra=None, sets_clocks=True):
        self.active = False
        self._cluster = cluster
        self._world = world = cluster.world
        self._random = world.random
        self._groups = groups  # a function, as groups come and go
        self._killable = list(killable)
        self._damageable = list(damageable)
        self._trigger = None
        self._partitions = 0
        self._isolated_until_s = 0.0
        faults = {
            self.kill: 3,
            self.cut_power: 3,
            self.blackout: 1,
            self.crash_while_writing: 3,
            self.fail_next_sender: 3,
            self.blackout_at_an_ack: 2,
            self.isolate_leader: 2,
            self.pause: 2,
            self.jump_clock: 1,
            self.partition: 4,
            self.break_links: 1,
            self.degrade_network: 2,
            self.slow_disk: 2,
            self.fill_disk: 1,
            self.transfer_leadership: 2,
        }
        if not sets_clocks:
            del faults[self.jump_clock]
        # A run with a few kinds of fault goes deeper into each than a run with all of them.
        share = self._random.uniform(0.2, 1)
        self._faults = {fault: weight for fault, weight in faults.items() if world.chance(share)}
        if damageable:
            self._faults |= {self.damage: 6, self.fail_disk: 0.5}
        self._faults |= extra or {}
        self._faults.setdefault(self.transfer_leadership, 1)
        self._pause_s = world.spread(0.15, 1.2) * (_BRIEF_PAUSE if world.brief else 1)
        cluster.network.taps.append(self._check_trigger)
        if damageable:
            cluster.invariants.after_turn.append(self._record_sync)

    def run(self, seconds):
        self.active = True
        self._world.after(self._random.uniform(0, self._pause_s), self._inject)
        self._world.advance(seconds * (_BRIEF_LENGTH if self._world.brief else 1))
        self.active = False
        self._heal()

    def _inject(self):
        if self.active:
            self._random.choices(list(self._faults), list(self._faults.values()))[0]()
            self._world.after(self._random.expovariate(1 / self._pause_s), self._inject)

    def _heal(self):
        self._world.log("the faults end")
        self._trigger = None
        self._cluster.network.restore()
        self._cluster.network.end_partition()
        for actor in self._cluster.actors():
            actor.crash_point, actor.paused_until_s = None, 0.0
            actor.call_soon(lambda: None)
        for node in self._cluster.storage:
            node.drive.heal()
            node.power_on()

    # Deaths.

    def kill(self, actor=None):
        actor = actor or self._pick_actor(self._killable)
        if actor is not None and actor.alive:
            self._world.reach("kill", actor.address)
            actor.node.kill(actor)
            self._world.after(self._world.spread(0.01, 3), self.if_active, actor.node.revive)

    def cut_power(self, node=None, away_s=None):
        node = node or self._pick_node(self._killable)
        if node is not None and node.powered:
            self._world.reach("power loss", node.id)
            node.cut_power()
            self._world.after(away_s or self._world.spread(0.01, 3), self.if_active, node.power_on)

    def blackout(self):
        self._world.reach("blackout")
        for node in self._killable:
            self.cut_power(node)

    def crash_while_writing(self):
        if actor := self._pick_actor(self._killable):
            actor.crash_point = (self._random.randrange(12), self._crash_of(actor))

    def fail_next_sender(self):
        """The next to send a certain kind of envelope dies or is cut off, just after."""
        self._trigger = self._random.choice(_TRIGGER_TAGS), self.kill_or_isolate

    def blackout_at_an_ack(self):
        """With some disks slow, all power goes as a client is answered. One side returns late."""
        slow = self._random.sample(self._killable, self._random.randint(0, len(self._killable)))
        for node in slow:
            self._degrade_drive([node], "slow disk", sync_s=0.1)

        def inject(actor):
            for node in self._killable:
                self.cut_power(node, away_s=0.05 if node in slow else 2.5)

        def arm():
            self._trigger = "Replies", inject

        self._world.after(0.02, arm)

    def _check_trigger(self, process, envelope):
        if self._trigger and kind_of(envelope) == self._trigger[0] and isinstance(process, Actor):
            inject, self._trigger = partial(self._trigger[1], process), None
            self._world.after(self._world.spread(1e-6, 0.003), self.if_active, inject)

    def kill_or_isolate(self, actor):
        if actor.node in self._killable and self._world.chance(0.7):
            self._crash_of(actor, blackout=0.2)()
        else:
            self.partition(actor.node)

    def if_active(self, fault):
        if self.active:
            fault()

    def _crash_of(self, actor, blackout=0.1):
        if self._world.chance(blackout):
            return self.blackout
        return self._random.choice([partial(self.kill, actor), partial(self.cut_power, actor.node)])

    # Time.

    def pause(self):
        if actor := self._pick_actor(self._cluster.storage):
            seconds = self._world.spread(0.05, 4)
            self._world.reach("pause", f"{actor.address} for {seconds:.2f} s")
            actor.paused_until_s = max(actor.paused_until_s, self._world.now_s + seconds)

    def jump_clock(self):
        node = self._pick_node(self._cluster.storage)
        node.clock_error_s = self._random.choice([-1, 1]) * self._world.spread(0.01, 100_000)
        self._world.reach("clock jump", f"{node.id} to {node.clock_error_s:+.2f} s")

    # The network.

    def isolate_leader(self):
        """Cut a leader off, with its node's clients, for long enough that another takes over."""
        leaders = [node for node in map(self._cluster.leader, self._groups()) if node]
        if leaders and self._world.now_s >= self._isolated_until_s:
            node = self._random.choice(leaders)
            self._world.reach("leader isolated", node.id)
            out = [(node.id, other) for other in self._cluster.nodes if other != node.id]
            self._cut(out + [pair[::-1] for pair in out], _ISOLATED_S)
            self._isolated_until_s = self._world.now_s + _ISOLATED_S

    def partition(self, node=None):
        if self._world.now_s < self._isolated_until_s:
            return
        random, nodes = self._random, list(self._cluster.nodes)
        inside = {(node or self._pick_node(self._cluster.storage)).id}
        inside.update(random.sample(nodes, random.choice([0, 0, 1, len(nodes) // 2])))
        out = [(a, b) for a, b in permutations(nodes, 2) if a in inside and b not in inside]
        back = [(other, one) for one, other in out]
        scattered = [pair for pair in permutations(nodes, 2) if self._world.chance(0.3)]
        shape, pairs = random.choice(
            [("both ways", out + back)] * 3 + [("out", out), ("in", back), ("any", scattered)]
        )
        self._world.reach("partition", pairs if shape == "any" else f"{sorted(inside)} {shape}")
        self._cut(pairs, self._world.spread(0.2, 6))

    def _cut(self, pairs, seconds):
        self._cluster.network.end_partition()
        self._cluster.network.cut(pairs)
        self._partitions += 1
        self._world.after(seconds, self._end_partition, self._partitions)

    def _end_partition(self, partition):
        if partition == self._partitions and self.active:
            self._world.log("the partition ends")
            self._cluster.network.end_partition()

    def break_links(self):
        if actor := self._pick_actor(self._cluster.storage):
            self._world.reach("links broken", actor.address)
            for link in self._cluster.network.links_of(actor):
                if self._world.chance(0.6):
                    self._cluster.network.break_link(link)

    def degrade_network(self):
        network, random = self._cluster.network, self._random
        network.loss = random.choice([0, 0.02, 0.1, 0.4])
        network.reordering = random.choice([0, 0.05, 0.3])
        network.delay_s = self._world.spread(0.0005, 0.1)
        self._world.log(
            f"loss {network.loss}, reordering {network.reordering}, {network.delay_s:.3f} s"
        )
        self._world.after(self._world.spread(0.5, 6), network.restore)

    # Disks.

    def slow_disk(self):
        self._degrade_drive(
            self._cluster.storage, "slow disk", sync_s=self._world.spread(0.02, 0.4)
        )

    def fill_disk(self):
        reserve_bytes = self._cluster.limits.store.reserve_bytes
        free_bytes = self._random.choice([0, 300, reserve_bytes // 2, reserve_bytes + 2000])
        self._degrade_drive(self._cluster.storage, "full disk", free_bytes=free_bytes)

    def fail_disk(self):
        kind = self._random.choice(["failing_syncs", "failing_writes", "failing_writes"])
        self._degrade_drive(
            self._damageable, "failing disk", **{kind: self._random.choice([1, 1, 8])}
        )

    def _degrade_drive(self, nodes, fault, **state):
        node = self._pick_node(nodes)
        self._world.reach(fault, f"{node.id} {state}")
        vars(node.drive).update(state)
        self._world.after(self._world.spread(0.3, 4), node.drive.heal)

    def damage(self, only_group=None):
        node = self._random.choice(self._damageable)
        groups = [g for g, each in node.hosted.items() if each.volume.synced_since_power_loss]
        groups = [group for group in groups if only_group in (None, group)]
        if not groups:
            return
        group = self._random.choice(groups)
        volume = node.hosted[group].volume
        names = [name for name in sorted(volume.files) if volume.files[name].data]
        for name in self._random.sample(names, min(len(names), self._random.choice([1, 1, 1, 4]))):
            kind, at = volume.damage(name)
            self._world.reach(f"file {kind}", f"{name} of {group} on {node.id}, at {at}")
        if (actor := node.actor_of(group)) and self._world.chance(0.5):
            self._crash_of(actor)()

    @staticmethod
    def _record_sync(node, replica):
        """Damage to the last sync before a power loss looks like a torn write, to any log."""
        hosted_replica = node.hosted.get(replica.assignment.raft_group)
        if hosted_replica and replica.store.synced_index == replica.store.last_index:
            hosted_replica.volume.synced_since_power_loss = True

    # Leadership.

    def transfer_leadership(self):
        groups = self._groups()
        group = groups and self._random.choice(groups)
        if group and (node := self._cluster.leader(group)):
            self._cluster.call(node, group, lambda driver: driver.context.step_down())

    def _pick_node(self, nodes):
        leaders = [node for node in map(self._cluster.leader, self._groups()) if node in nodes]
        choices = leaders if leaders and self._world.chance(0.5) else nodes
        return self._random.choice(choices) if choices else None

    def _pick_actor(self, nodes):
        node = self._pick_node(nodes)
        return self._random.choice(list(node.actors.values())) if node and node.actors else None
