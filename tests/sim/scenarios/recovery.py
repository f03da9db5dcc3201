"""More damage than a group can survive, and then an operator's forced recovery."""

from jetray.store.checkpoint.manifest import part_file
from tests.sim.checks import convergence
from tests.sim.fakes.world import Overdue, Violation
from tests.sim.nemesis import Nemesis
from tests.sim.scenarios.streams import Streams


class Recovery(Streams):
    """Any node's files may be damaged.

    A group that comes back by itself must have lost nothing. One that does not is forced to go on
    from one survivor, under more crashes. It may then lack writes, but none that the survivor had.
    """

    memory_share = 0.1

    def __init__(self, world):
        super().__init__(world)
        self.faulty = []
        self.damageable = self.random.sample(
            self.cluster.storage, self.random.randint(1, self.replicas)
        )
        self.kept = []

    def pick_config(self):
        return {}

    def make_nemesis(self):
        storage = self.cluster.storage
        return Nemesis(self.cluster, self.groups, storage, self.damageable, self.extra_faults())

    def require_recovery(self):
        cluster, group = self.cluster, self.stream.group
        try:
            self.require_writes(self.gateways, convergence.RECOVERY_S)
            convergence.require_convergence(cluster, self.assignments, convergence.RECOVERY_S)
            stuck = False
        except Overdue:
            stuck = True
        if not stuck and self.world.chance(0.5):
            self.world.reach("survived heavy damage")
            return
        members = self.meta.placements[group].assignment.peers
        able = [n for n, each in cluster.replicas(group).items() if each.driver and n.id in members]
        if not able:
            self.world.reach("no peer left to force")
            self.meta.delete_group(group)
            return
        survivor = self.random.choice(able)
        self.world.reach(
            "forced recovery", f"from {survivor.id}{convergence.describe(cluster, group)}"
        )
        if survivor not in self.damageable and not self.in_memory:
            self.kept = convergence.stored(survivor.replica(group)).payloads
            self.await_sync(survivor, group)
        elif not self.in_memory and self.world.chance(0.5):
            self.damage_a_part(survivor, group)
        cluster.invariants.forced = True
        self.meta.force_recovery(group, survivor.id)
        if self.world.chance(0.5):
            Nemesis(cluster, self.groups, cluster.storage).run(self.random.uniform(0, 3))
        convergence.require_convergence(cluster, self.assignments)
        self.require_writes(self.gateways, convergence.RECOVERY_S)

    def await_sync(self, survivor, group):
        """A replica may apply what only the others have on disk so far."""
        applied = survivor.replica(group).driver.context.applied_index

        def obstacle():
            synced = survivor.replica(group).store.synced_index
            return None if synced >= applied else f"it has synced {synced} of {applied}"

        self.world.require("the survivor syncs", obstacle, convergence.RECOVERY_S)

    def damage_a_part(self, survivor, group):
        """Both copies of it, which random damage seldom hits."""
        cut, volume = (
            survivor.replica(group).store._checkpointer.durable,
            survivor.hosted[group].volume,
        )
        if cut and cut.parts:
            part = self.random.choice(sorted(cut.parts))
            self.world.reach("part of a checkpoint lost", part)
            for name in part_file(None, cut.parts[part]).names:
                if name in volume.files and volume.files[name].data:
                    volume.damage(name)

    def require_failover(self):
        pass

    def check(self):
        if not self.assignments():
            return
        self.stream.history.check(self.stored(), self.epoch_began_s())
        history, stored = self.stream.history, set(self.stored().payloads)
        for payload in self.kept:
            write = history.writes[payload]
            if payload not in stored and write.seq and not history.may_have_removed(write):
                raise Violation(f"{write} was on the survivor, and is lost")
