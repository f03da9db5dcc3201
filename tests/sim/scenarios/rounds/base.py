"""The load that these scenarios share: a crowd of connections, and senders in bulk."""

from tests.sim.checks import convergence
from tests.sim.checks.model import ID
from tests.sim.fakes.socket import READ_BYTES
from tests.sim.scenarios.streams import Streams
from tests.sim.workload.crowd import BulkSender, Crowd, Publisher
from tests.sim.workload.stream_clients import SUBJECTS


class Rounds(Streams):
    """Every run has messages with and without ids, retries, and small atomic batches.

    A memory stream has only a minority that dies, so no run may lose anything.
    """

    faults_s = (3, 8)
    moving_share = 0.2
    crowd_sizes = (4, 8, 16)
    read_bytes = READ_BYTES

    def __init__(self, world):
        super().__init__(world)
        self.in_memory = self.in_memory and bool(self.faulty)
        self.publishers = []
        self.forgets_ids = False
        self.id_share = self.random.choice([0, 0.5, 1])
        self.batch_share = self.random.choice([0, 0.2, 0.8])
        self.pause_s = world.spread(0.3, 0.8) / (3 if world.brief else 1)

    def entry_bytes(self):
        return self.random.choice([300, 3000, 1 << 20])

    def pick_config(self):
        return self.random.choice([{}, {"max_msgs": 60}])

    def config_of(self, name, subjects, fields):
        allowed = dict.fromkeys(("allow_atomic", "allow_direct", "allow_rollup_hdrs"), True)
        return super().config_of(name, subjects, allowed | fields)

    def start_clients(self):
        random, gateways = self.random, self.gateways[:3]
        size = random.choice(self.crowd_sizes)
        crowd = [self.connect(random.choice(gateways)) for _ in range(size)]
        self.crowd = Crowd(crowd, self.stream, self.pause_s, self.operation)
        self.clients.append(self.crowd)
        for gateway in random.choices(gateways, k=2):
            sender = self.connect(gateway)
            self.clients.append(BulkSender(sender, self.stream, 3 * self.pause_s, self.new_write))

    def connect(self, gateway):
        self.publishers.append(Publisher(gateway, self.stream.history, self.read_bytes))
        return self.publishers[-1]

    def operation(self, publisher, done):
        """Start what one connection of the crowd does next."""
        if self.world.chance(self.batch_share):
            subjects = self.random.sample(SUBJECTS, self.random.randint(2, 4))
            publisher.send(publisher.new_batch(subjects, [{}] * len(subjects)), done)
        else:
            publisher.send([self.new_write(publisher)], done)

    def new_write(self, publisher):
        return publisher.new_write(fields=self.id_field())

    def id_field(self):
        return {ID: len(self.stream.history.writes)} if self.world.chance(self.id_share) else {}

    def settle(self):
        """Wait until the healed cluster is idle, and every gateway knows the stream's leader.

        A gateway learns of a power loss only after seconds, and keeps the dead claims till then.
        """
        group, network = self.stream.group, self.cluster.network

        def obstacle():
            if reason := convergence.any_unconverged(self.cluster, self.assignments()):
                return reason
            if network.has_dead_link():
                return "a link to a dead process is still up"
            node = self.cluster.leader(group).id
            known = [gateway.leader(group) for gateway in self.gateways]
            return None if all(to and to.node == node for to in known) else f"they know {known}"

        self.world.advance(max(network.stragglers_until_s - self.world.now_s, 0.5))
        self.world.require("gateways find the leader", obstacle, convergence.CONVERGENCE_S)
