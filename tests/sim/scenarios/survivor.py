"""A memory stream loses every replica but one, which is silent for a while or for good."""

from tests.sim.checks import convergence
from tests.sim.fakes.world import Violation
from tests.sim.nemesis import Nemesis
from tests.sim.scenarios.streams import Streams
from tests.sim.workload.stream_clients import Writer


class Survivor(Streams):
    """The emptied replicas wait for the survivor, and keep all that it had.

    They go on without it only once they are told to abandon it.
    """

    memory_share = 1
    faults_s = (0.5, 4)
    sizes = (2, 3, 3, 3, 4, 5)

    def __init__(self, world):
        super().__init__(world)
        self.faulty = []

    def pick_config(self):
        return {}

    def require_failover(self):
        cluster, group = self.cluster, self.stream.group
        convergence.require_convergence(cluster, self.assignments)
        others = list(cluster.replicas(group))
        self.random.shuffle(others)
        survivor = others.pop()
        if not others:
            return
        writer = Writer(self.gateways[0], self.stream, 0.05)
        self.world.advance(self.random.uniform(0, 0.5))
        kept = convergence.stored(survivor.replica(group)).payloads
        epochs = len(cluster.invariants.groups[group].epochs)
        self.silence(survivor)
        if self.world.chance(0.4):  # the others log a membership that the survivor misses
            self.update()
            self.world.advance(self.random.uniform(0, 3))
        for node in others:
            self.restart(node)
        self.world.advance(self.world.spread(0.5, 8))
        writer.stopped = True
        if len(cluster.invariants.groups[group].epochs) > epochs:
            raise Violation(f"{group} went on without its survivor, {survivor.id}")
        if len(others) > 1 and self.world.chance(0.2):
            self.abandon(survivor)
        else:
            self.bring_back(survivor, kept)

    def silence(self, node):
        if self.world.chance(0.5):
            self.world.reach("survivor paused", node.id)
            node.actor_of(self.stream.group).paused_until_s = self.world.now_s + 60
        else:
            self.world.reach("survivor cut off", node.id)
            out = [(node.id, other) for other in self.cluster.nodes if other != node.id]
            self.cluster.network.cut(out + [pair[::-1] for pair in out])

    def restart(self, node):
        if self.world.chance(0.5):
            node.kill(node.actor_of(self.stream.group))
        else:
            node.cut_power()
        self.world.after(self.world.spread(0.01, 0.4), node.power_on)
        self.world.advance(self.random.choice([0, 0, self.world.spread(0.01, 2)]))

    def abandon(self, survivor):
        self.world.reach("survivor abandoned", survivor.id)
        self.meta.abandon(self.stream.group, survivor.id)
        near = [gateway for gateway in self.gateways if gateway.node is not survivor]
        self.require_writes(near, convergence.RECOVERY_S)
        self.end_silence(survivor)

    def bring_back(self, survivor, kept):
        self.end_silence(survivor)
        if self.world.chance(0.5):
            Nemesis(self.cluster, self.groups, killable=[]).run(self.random.uniform(0, 4))
        self.require_writes(self.gateways, convergence.RECOVERY_S)
        convergence.require_convergence(self.cluster, self.assignments)
        history, stored = self.stream.history, set(self.stored().payloads)
        for write in map(history.writes.get, kept):
            if write.payload not in stored and not history.may_have_removed(write):
                raise Violation(f"{write} was on the survivor, and is lost")
        if kept:
            self.world.reach("survivor's messages kept")

    def end_silence(self, node):
        self.cluster.network.end_partition()
        actor = node.actor_of(self.stream.group)
        actor.paused_until_s = 0.0
        actor.call_soon(lambda: None)
