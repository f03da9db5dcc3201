"""A healthy cluster of three nodes with the default limits, for a workload to run on."""

from itertools import cycle

from msgspec import json

from jetray.consumer.machine import Consumer
from jetray.protocol.api.stream_api import decode_create
from jetray.replica.limits import Limits
from jetray.stream.machine import Stream
from jetray.wire.envelope import Address
from jetray.wire.stream_spec import StreamSpec, encode_spec
from tests.sim.fakes.cluster import Cluster
from tests.sim.fakes.gateway import ACCOUNT, GatewayActor
from tests.sim.fakes.meta import FakeMeta
from tests.sim.fakes.process import START_NS
from tests.sim.fakes.world import Overdue
from tests.sim.workload.connection import Connection

# Those of fast disks and a local network. They decide how many operations share a turn.
_TURN_S, _SYNC_S, _NETWORK_S = 0.0001, 0.0004, 0.0001
_SETUP_S = 10
_RUN_S = 20


class Testbed:
    """Connections, and the first replicas of streams, go to the nodes in turn."""

    def __init__(self, world):
        self.world = world
        machines = {"stream": Stream, "consumer": Consumer}
        self.cluster = cluster = Cluster(world, 3, machines, Limits(), checked=False)
        cluster.turn_s, cluster.shares_actor, cluster.network.delay_s = _TURN_S, False, _NETWORK_S
        for node in cluster.storage:
            node.drive.sync_s = _SYNC_S
        self.gateways = [GatewayActor(node) for node in cluster.storage]
        self.unconsumed = 0  # messages that a consumer has yet to get before a run is over
        self._meta = FakeMeta(cluster)
        self._next_gateway = cycle(self.gateways)
        self._groups = {}  # by the stream's name
        self._undone = 0

    def connect(self):
        return Connection(next(self._next_gateway))

    def create_stream(self, name, **fields):
        config = {"name": name, "subjects": [f"{name}.>"], "num_replicas": 3} | fields
        spec = StreamSpec(ACCOUNT, decode_create(name, json.encode(config)), START_NS)
        nodes, first = [node.id for node in self.cluster.storage], len(self._groups) % 3
        self._groups[name] = group = f"S{len(self._groups) + 1}"
        self._meta.create_group(group, "stream", encode_spec(spec), nodes[first:] + nodes[:first])

    def create_consumer(self, stream, name):
        self.settle()
        config = {"durable_name": name, "ack_policy": "explicit", "max_ack_pending": 20_000}
        body, answers = {"stream_name": stream, "config": config}, []
        group, names = self._groups[stream], [stream, name]
        self.gateways[0].request(group, "CONSUMER.CREATE", names, body, answers.append)
        self.world.require("a consumer is created", lambda: not answers and "it is not", _SETUP_S)
        self.settle()

    def settle(self):
        """Wait until each group is led from its first node, and the cluster is idle."""
        self.world.require("every group has its leader", self._move_leaders, _SETUP_S)
        self.world.advance(1.5)

    def run(self, count, start):
        self.settle()
        self.finish(count, start)

    def finish(self, count, start):
        """Start the operations, and run until they are done. Returns how long they took."""
        world, start_s, self._undone = self.world, self.world.now_s, count
        start()
        while self._undone or self.unconsumed:
            if world.now_s - start_s > _RUN_S:
                raise Overdue(f"{self._undone} operations and {self.unconsumed} messages are left")
            world.advance(0.001)
        return world.now_s - start_s

    def done(self):
        self._undone -= 1

    def _move_leaders(self):
        """The counts depend on where the leaders are, so that is not left to the elections."""
        obstacle = None
        for group, placement in self._meta.placements.items():
            wanted, leader = placement.target[0], self.cluster.leader(group)
            if any(each.leader(group) != Address(wanted, group) for each in self.gateways):
                obstacle = f"{group} is not led from {wanted}"
            if leader and leader.id != wanted:
                self.cluster.call(leader, group, lambda each, to=wanted: each.context.step_down(to))
        return obstacle
