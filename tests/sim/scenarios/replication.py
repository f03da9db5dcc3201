"""Raft, the driver and the store, under a trivial machine. The other scenarios build on this."""

from dataclasses import dataclass

from jetray.gateway.limits import Limits as GatewayLimits
from jetray.raft.limits import Limits as RaftLimits
from jetray.replica.limits import Limits
from jetray.store.limits import Limits as StoreLimits
from tests.sim.checks import convergence
from tests.sim.checks.history import History
from tests.sim.fakes.cluster import Cluster
from tests.sim.fakes.gateway import GatewayActor
from tests.sim.fakes.meta import FakeMeta
from tests.sim.fakes.stream import FakeStream
from tests.sim.nemesis import Nemesis
from tests.sim.workload.stream_clients import Reader, Remover, Writer

_NONSTOP_READS_S = 0.015


@dataclass
class StreamUnderTest:
    group: str
    name: str
    history: History


def tiny_limits(random):
    """Small enough that a few hundred messages bring every kind of checkpoint and compaction."""

    def store(reserve_bytes):
        return StoreLimits(
            segment_bytes=random.choice([600, 2000, 8000]),
            checkpoint_bytes=random.choice([1500, 5000, 20_000]),
            checkpoint_entries=random.choice([8, 40, 200]),
            reserve_bytes=reserve_bytes,
            keep_log_bytes=random.choice([0, 0, 10_000]),
            cache_bytes=random.choice([0, 2000, 100_000]),
            zero_ahead_bytes=random.choice([0, 1000]),
        )

    return Limits(
        raft=RaftLimits(
            linger_s=random.choice([0, 0.004, 0.03]),
            append_bytes=random.choice([1, 1000, 1 << 20]),
            in_flight_bytes=random.choice([2000, 20_000, 8 << 20]),
        ),
        store=store(reserve_bytes=20_000),
        memory_store=store(reserve_bytes=0),
        chunk_bytes=random.choice([1000, 5000, 1 << 20]),
        turn_work=random.choice([1, 50, 4096]),
        scrub_s=random.choice([0.3, 2.0]),
        scrub_bytes=random.choice([2000, 1 << 20]),
    )


class Replication:
    """One group, of 1 to 5 replicas, on file or in memory, that may be moved and scaled.

    The faults stay within what the design must survive:

    - Only a fixed minority of nodes has its files damaged.
    - Of a memory group, either only such a minority dies, and nothing may be lost; or any node
      dies, and the promises hold from the start of the last epoch.
    """

    sizes = (1, 2, 3, 3, 3, 3, 4, 5)
    faults_s = (4, 14)
    memory_share = 0.25
    moving_share = 0.4
    reading_share = 0.15
    window_sizes = (4000, 50_000, 8 << 20)
    busy_channels = ()  # channels that need not fall silent

    def __init__(self, world):
        self.world = world
        self.random = random = world.random
        self.replicas = random.choice(self.sizes)
        self.in_memory = world.chance(self.memory_share)
        self.moving = world.chance(self.moving_share)
        nodes = self.replicas + (random.choice([1, 2]) if self.moving else 0)
        self.cluster = cluster = Cluster(world, nodes, self.machines(), tiny_limits(random))
        minority = random.sample(cluster.storage, (self.replicas - 1) // 2)
        self.faulty = minority if world.chance(0.5) else []
        limits, cut_share = self.gateway_limits(), random.choice([0, 0.1, 0.5])
        self.gateways = [
            GatewayActor(node, limits, cut_share) for node in random.sample(cluster.storage, nodes)
        ]
        self.stream = StreamUnderTest("S1", "S", History(world))
        cluster.network.taps.append(self.stream.history.on_envelope)
        self.configs = [{}]  # every one that the stream has been given
        self.clients = []
        self.nemesis = None
        self.pause_s = world.spread(0.05, 0.4)
        world.log(
            f"{self.replicas} replicas on {nodes} nodes, {'memory' if self.in_memory else 'file'},"
            f" faulty {[node.id for node in self.faulty]}, {cluster.limits}"
        )

    def run(self):
        self.begin()
        self.cluster.invariants.memory_may_be_lost = not self.faulty
        self.nemesis = self.make_nemesis()
        self.nemesis.run(self.random.uniform(*self.faults_s))
        for client in self.clients:
            client.stopped = True
        self.require_convergence_under_reads()
        self.require_recovery()
        self.require_failover()
        self.drain()
        convergence.require_convergence(self.cluster, self.assignments)
        if self.world.has_time():
            convergence.require_silence(self.cluster, self.busy_channels)
            convergence.require_convergence(self.cluster, self.assignments)
        for assignment in self.assignments():
            convergence.check_equal(self.cluster, assignment.raft_group, self.state_of)
        self.check()

    # What scenarios vary.

    def machines(self):
        return {"stream": FakeStream}

    def gateway_limits(self):
        return GatewayLimits(
            window_bytes=self.random.choice(self.window_sizes),
            envelope_bytes=self.random.choice([300, 1000, 1 << 20]),
        )

    def begin(self):
        self.start_meta()
        self.create_stream(self.stream, ["s.>"], self.configs[-1])
        self.start_clients()

    def start_meta(self):
        self.meta = FakeMeta(self.cluster)

    def create_stream(self, stream, subjects, fields):
        spec, nodes = self.spec_of(stream.name, subjects, fields), self.pick_nodes(self.replicas)
        self.meta.create_group(stream.group, "stream", spec, nodes, self.in_memory)

    def spec_of(self, name, subjects, fields):
        return b""

    def start_clients(self):
        for gateway in self.gateways[:2]:
            self.clients.append(Writer(gateway, self.stream, self.pause_s))
        for gateway in self.gateways:
            self.clients.append(Reader(gateway, self.stream, 0.3))
        if self.world.chance(0.7):
            self.clients.append(Remover(self.gateways[0], self.stream, 3 * self.pause_s))

    def assignments(self):
        return self.meta.assignments()

    def extra_faults(self):
        return {self.move: 4} if self.moving else {}

    def drain(self):
        """Finish the work that the faults left undone."""

    def state_of(self, machine):
        return machine.snapshot().state

    def check(self):
        self.stream.history.check(self.stored(), self.epoch_began_s())

    # What they share.

    def pick_nodes(self, count):
        return [node.id for node in self.random.sample(self.cluster.storage, count)]

    def pick_size(self):
        return self.random.randint(2 * len(self.faulty) + 1, min(5, len(self.cluster.storage)))

    def move(self):
        self.world.reach("move ordered")
        self.meta.move(self.stream.group, self.pick_nodes(self.pick_size()))

    def make_nemesis(self):
        killable = self.faulty if self.in_memory and self.faulty else self.cluster.storage
        return Nemesis(self.cluster, self.groups, killable, self.faulty, self.extra_faults())

    def groups(self):
        return [assignment.raft_group for assignment in self.assignments()]

    def require_convergence_under_reads(self):
        """Reads that never pause keep every peer answering, and must not hide one that lags."""
        if not self.reading_share or not self.world.chance(self.reading_share):
            return
        reader, nonstop = Reader(self.gateways[0], self.stream, 1), True
        reader.stopped = True

        def read():
            if nonstop:
                reader.act()
                self.world.after(_NONSTOP_READS_S, read)

        read()
        convergence.require_convergence(self.cluster, self.assignments)
        nonstop = False
        self.world.reach("converged under reads")

    def require_recovery(self):
        """Writes resume once the faults stop, even if a minority stays away."""
        spare = 0 if self.moving or self.faulty or self.in_memory else (self.replicas - 1) // 2
        away = self.random.sample(self.cluster.storage, self.random.randint(0, spare))
        for node in away:
            self.world.reach("recovery without a node", node.id)
            node.cut_power()
        self.require_writes(self.gateways, convergence.RECOVERY_S)
        for node in away:
            node.power_on()

    def require_failover(self):
        """However a healthy group's leader goes, another takes over while it is away."""
        cluster, group = self.cluster, self.stream.group
        convergence.require_convergence(cluster, self.assignments)
        if self.faulty or len(cluster.replicas(group)) < 3 or not self.world.has_time():
            return
        self.world.advance(self.random.choice([0, 2]))
        node = cluster.leader(group)
        actor = node.actor_of(group)
        way = self.random.choice(["kill", "power", "pause", "deaf", "mute"])
        self.world.reach("failover", f"from {node.id}, by {way}")
        others = [each for each in cluster.nodes if each != node.id]
        if way == "kill":
            node.kill(actor)
        elif way == "power":
            node.cut_power()
        elif way == "pause":
            actor.paused_until_s = self.world.now_s + convergence.FAILOVER_S
        else:
            cluster.network.cut((node.id, n) if way == "mute" else (n, node.id) for n in others)
        # A leader that only cannot hear is obeyed until it has noticed.
        within_s = convergence.FAILOVER_S * (2 if way == "deaf" else 1)
        if any(each.clock_error_s for each in cluster.storage):
            within_s += convergence.COMPARE_CLOCKS_S
        # And any leader while the envelopes that the faults held up still arrive.
        within_s += max(0, cluster.network.stragglers_until_s - self.world.now_s)
        self.require_writes([each for each in self.gateways if each.node is not node], within_s)
        cluster.network.end_partition()
        node.power_on()

    def require_writes(self, gateways, within_s):
        writers = [Writer(gateway, self.stream, 1) for gateway in gateways]
        writes = {writer: [] for writer in writers}

        def obstacle():
            waiting = [each for each in writers if not any(write.seq for write in writes[each])]
            for writer in waiting:
                if writer.gateway.leader(self.stream.group):
                    writes[writer].append(writer.new_write())
                    writer.send(writes[writer][-1:])
            if waiting:
                state = convergence.describe(self.cluster, self.stream.group)
                return f"none is acknowledged through {waiting[0].gateway.node.id}{state}"

        for writer in writers:
            writer.stopped = True
        self.world.require("writes resume", obstacle, within_s)

    def stored(self, stream=None):
        group = (stream or self.stream).group
        return convergence.stored(self.cluster.leader(group).replica(group))

    def epoch_began_s(self):
        return self.cluster.invariants.groups[self.stream.group].epoch_began_s
