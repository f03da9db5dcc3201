"""The real meta: streams and their consumers are scaled, moved and retargeted, a node down."""

from functools import partial

from msgspec.structs import replace

from jetray.meta.limits import Limits
from jetray.meta.machine import MetaMachine
from jetray.raft.entry import EntryKind
from jetray.wire.envelope import META_GROUP
from tests.sim.checks import convergence
from tests.sim.fakes.node_actor import FakeNodeActor
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.queues import Queues

_SETUP_S = 10
_GRACE_S = 6.0
_SIDE_STREAMS = ("T", "U")


class Placement(Queues):
    """Every change of members may be the moment of a new order, or of its leader's death."""

    memory_share = 0.1
    moving_share = 1
    away_share = 0.6
    faults_s = (3, 9)
    retentions = ("limits", "workqueue", "interest")

    def machines(self):
        return super().machines() | {
            "meta": partial(MetaMachine, limits=Limits(node_grace_s=_GRACE_S))
        }

    def begin(self):
        cluster = self.cluster
        self.faulty = self.faulty[:1] if self.world.chance(0.5) else []
        count = 3 if len(cluster.storage) >= 3 and (self.faulty or self.world.chance(0.7)) else 1
        initial_peers = self.pick_nodes(count)
        self.node_actors = {node: FakeNodeActor(node, initial_peers) for node in cluster.storage}
        self._asked = {}  # stream: its config, as last sent
        self._side = {}  # stream: whether it exists, or None if that is not known
        self._side_orders = 0
        self._drained = []
        self.world.require("every node joins", self._missing_nodes, _SETUP_S)
        super().begin()
        cluster.invariants.after_apply.append(self._interrupt)

    def start_meta(self):
        """Meta is running already."""

    def create_stream(self, stream, subjects, fields):
        config = self.config_of(stream.name, subjects, {"num_replicas": self.replicas} | fields)
        self._asked[stream.name], stream.group = config, None

        def answered(answer):
            stream.group = answer.get("group")

        def obstacle():
            if stream.group is None:
                self.ask_meta("STREAM.CREATE", [stream.name], config, answered)
                return "it is not"
            return None

        self.world.require(f"{stream.name} is created", obstacle, _SETUP_S)

    def ask_meta(self, action, names, body, answered=lambda answer: None):
        def noted(answer):
            self.world.log(f"meta answers {action} {names}: {answer}")
            answered(answer)

        self.random.choice(self.gateways).request(META_GROUP, action, names, body, noted)

    def ask_meta_until_answered(self, action, body):
        answers = []

        def obstacle():
            if not answers:
                self.ask_meta(action, [], body, answers.append)
                return "it does not"
            return None

        self.world.require(f"meta answers {action}", obstacle, convergence.RECOVERY_S)
        return answers[0]

    def catalog(self):
        return max(
            (node_actor.catalog for node_actor in self.node_actors.values()),
            key=lambda c: c.revision,
        )

    def assignments(self):
        return [
            asset.assignment if asset.converged else replace(asset.assignment, converged=False)
            for asset in self.catalog().assets.values()
        ]

    def make_nemesis(self):
        cluster = self.cluster
        convergence.require_convergence(cluster, self.assignments)
        robust = min(len(cluster.replicas(group)) for group in self.groups()) >= 3
        if robust and not (self.faulty or self.in_memory) and self.world.chance(self.away_share):
            node = self.random.choice(cluster.storage)
            self.world.reach("node gone for good", node.id)
            cluster.retire(node)
            self.gateways = [each for each in self.gateways if each.node is not node]
            for client in self.clients:
                client.gateway = self.random.choice(self.gateways)
        return super().make_nemesis()

    def extra_faults(self):
        return super().extra_faults() | {self.move: 8, self.create_or_delete: 2}

    def move(self, stream=None):
        random, name = self.random, (stream or self.stream).name
        node = random.choice(list(self.cluster.nodes))
        most = min(5, len(self.cluster.storage))
        scaled = self._asked[name] | {
            "num_replicas": random.randint(2 * len(self.faulty) + 1, most)
        }
        if not self.faulty and self.world.chance(0.15):
            action = random.choice(["NODE.DRAIN", "NODE.RESUME", "CLUSTER.REBALANCE"])
            body = {"node": f"node-{node}"} if action.startswith("NODE") else {}
            if action == "NODE.DRAIN":
                self._drained.append(body["node"])
            self.ask_meta(action, [], body, partial(self._count_order, action))
            return
        action, body = random.choice(
            [
                ("STREAM.UPDATE", scaled),
                ("STREAM.UPDATE", scaled),
                ("STREAM.MOVE", {"server": f"node-{node}"}),
                ("STREAM.PEER.REMOVE", {"peer": f"node-{node}"}),
                ("STREAM.CANCEL_MOVE", None),
            ]
        )
        self.ask_meta(action, [name], body, partial(self._count_order, action))

    def create_or_delete(self):
        name, exists = self.random.choice(_SIDE_STREAMS), self.world.chance(0.6)
        self._side_orders += 1
        # What an order did is certain only if no other can have come after it.
        unanswered = self._side.get(name, False) is None
        self._side[name], order = None, self._side_orders

        def answered(answer):
            if order == self._side_orders and not unanswered and "error" not in answer:
                self._side[name] = exists

        config = self.config_of(name, [name], {"storage": "file", "num_replicas": self.replicas})
        action, body = ("STREAM.CREATE", config) if exists else ("STREAM.DELETE", None)
        self.ask_meta(action, [name], body, answered)

    def require_recovery(self):
        self.require_writes(self.gateways, convergence.RECOVERY_S)
        for name in self._drained:  # or too few nodes may be left
            self.ask_meta_until_answered("NODE.RESUME", {"node": name})

    def state_of(self, machine):
        return (
            machine.catalog.full_update()
            if isinstance(machine, MetaMachine)
            else super().state_of(machine)
        )

    def check(self):
        super().check()
        catalog = self.catalog()
        for name, exists in self._side.items():
            if exists is not None and exists != bool(catalog.stream("$G", name)):
                raise Violation(f"the {'creation' if exists else 'deletion'} of {name} is undone")
        for node in self.cluster.storage:
            if strays := node.hosted.keys() - catalog.assets.keys():
                raise Violation(f"{node.id} keeps {sorted(strays)}, which were deleted")
        stream = catalog.assets[self.stream.group]
        if len(stream.target) != stream.replicas and not stream.blocked:
            raise Violation(
                f"{stream.replicas} replicas are wanted, and it rests on {stream.target}"
            )
        for consumer in catalog.consumers(stream.raft_group):
            if set(consumer.target) != set(stream.target):
                raise Violation(f"{consumer.name} is on {consumer.target}, not {stream.target}")

    def _count_order(self, action, answer):
        if "error" not in answer:
            self.world.reach(action.lower().replace(".", " ").replace("_", " "))

    def _missing_nodes(self):
        for node_actor in self.node_actors.values():
            if len(node_actor.catalog.nodes) < len(self.node_actors):
                return f"{node_actor.node.id} knows only {list(node_actor.catalog.nodes)}"
        return None

    def _interrupt(self, machine, replica, entry):
        nemesis = self.nemesis
        if entry.kind != EntryKind.MEMBERS or not (
            replica.is_leader and nemesis and nemesis.active
        ):
            return
        if self.world.chance(0.15):
            self.world.reach("step retargeted")
            self.world.after(0, self.move)
        if self.world.chance(0.1):
            self.world.reach("step interrupted")
            actor = self.cluster.nodes[replica.address.node].actor_of(replica.address.mailbox)
            self.world.after(
                self.world.spread(1e-6, 0.01),
                nemesis.if_active,
                partial(nemesis.kill_or_isolate, actor),
            )
