"""Meta on real drivers, with nodes that do as their catalogs say. Streams are journals."""

from collections import deque
from functools import partial
from itertools import count

from msgspec import json, msgpack

from jetray.meta.catalog import Catalog, NodeInfo, decode_update, founding_update
from jetray.meta.letters import HELLO_S, Hello, Load, troubles_of
from jetray.meta.limits import Limits
from jetray.meta.machine import Meta
from jetray.protocol.letters import META_GROUP, NODE_BOX, Address, Channel, Letter
from jetray.protocol.roster import ConsumerSpec, Roster, Wanted
from jetray.protocol.traffic import Quota, Request, Response
from jetray.replica.limits import Limits as DriverLimits
from jetray.store.memory_disk import MemoryDisk
from tests.replica.harness import World
from tests.replica.journal import TINY, Journal

GRACE_S = 20.0
ACCOUNT = "$G"


class Rig(World):
    def __init__(self, founders="abc", others="", seed=0, **described):
        """`described` gives a node's tags or zone: `a={"zone": "east"}`."""
        meta = partial(Meta, limits=Limits(node_grace_s=GRACE_S))
        limits = DriverLimits(store=TINY, memory_store=TINY, chunk_bytes=2048)
        super().__init__({"meta": meta, "stream": Journal, "consumer": Journal}, seed, limits)
        self.catalogs = {}
        self.described = described
        self.full = set()
        self.quota = Quota()
        self._ids = count(1)
        self._hello_s = 0.0
        for node in founders:
            self.join(node, founding_update(founders))
        for node in others:
            self.join(node)
        self.until(lambda: all(len(c.nodes) == len(self.catalogs) for c in self.catalogs.values()))

    def join(self, node, founding=None):
        self.catalogs[node] = Catalog()
        self._disk_events.setdefault(node, deque())
        self.boxes[Address(node, NODE_BOX)] = self._on_update
        self.restart(node)
        if founding:
            self._keep(node, self.catalogs[node].apply(founding))

    # Asking.

    def send_request(self, action, *names, body=None, node=None):
        body = body if isinstance(body, bytes) else json.encode(body or {})
        request = Request(next(self._ids), action, ACCOUNT, list(names), body, self.quota)
        self.gateway.send(META_GROUP, request, node or self.leader(META_GROUP))
        return request.id

    def ask(self, action, *names, body=None, node=None):
        if node is None:
            self.elect(META_GROUP)
        request = self.send_request(action, *names, body=body, node=node)
        self.until(lambda: any(self._answers(request)))
        (answer,) = self._answers(request)
        self.gateway.take(Response)
        return answer.body and json.decode(answer.body)

    def _answers(self, request):
        answers = (message for _, message in self.gateway.received)
        return [each for each in answers if isinstance(each, Response) and each.id == request]

    def create(self, name="S", replicas=3, **config):
        answer = self.configure("CREATE", name, replicas, **config)
        self.elect(answer["group"])
        return answer["group"]

    def update(self, name="S", replicas=3, **config):
        return self.configure("UPDATE", name, replicas, **config)

    def configure(self, verb, name, replicas, **config):
        body = {"name": name, "num_replicas": replicas, **config}
        return self.ask(f"STREAM.{verb}", name, body=body)

    def roster(self, stream, since, version, wanted=(), removed=(), volatile=False):
        """`wanted` has each consumer's group and its replica count."""
        name = self.catalog.assets[stream].name
        puts = [Wanted(g, ConsumerSpec(ACCOUNT, name, stream, g), n, volatile) for g, n in wanted]
        data = msgpack.encode(Roster(since, version, puts, list(removed)))
        to = Address(self.elect(META_GROUP), META_GROUP)
        self.send(Letter(to, Address(self.elect(stream), stream), Channel.MACHINE, data))
        self.run()

    def add_consumers(self, stream, volatile=False, **replicas):
        held = self.catalog.rosters.get(stream, (0, 0))
        self.roster(stream, held, (0, held[1] + 1), replicas.items(), volatile=volatile)

    def write(self, group, payload):
        """True if the group's leader commits it."""
        node = self.leader(group)
        if node is None:
            return False
        journal = self.machine(group, node)
        self.replica(group, node).call(lambda driver: journal.write(payload))
        self.run()
        return payload in journal.payloads()

    # Looking.

    @property
    def catalog(self):
        return max(self.catalogs.values(), key=lambda catalog: catalog.revision)

    def holders(self, group):
        """The running nodes with a replica on disk, as one word."""
        return "".join(sorted(n for n, each in self.disks if each == group and n in self.hosts))

    def target(self, group):
        return "".join(sorted(self.catalog.assets[group].target))

    def settle(self, timeout_s=60):
        def settled():
            return all(asset.converged for asset in self.catalog.assets.values())

        self.until(settled, timeout_s)
        self.advance(2 * HELLO_S)
        self.until(settled, timeout_s)

    # What a node does.

    def _on_update(self, letter):
        node = letter.to.node
        if node in self.hosts and not self._cut(node, letter.sender.node):
            self._keep(node, self.catalogs[node].apply(decode_update(letter.data)))

    def _keep(self, node, changed):
        catalog, host = self.catalogs[node], self.hosts[node]
        for order in catalog.orders(node):
            if self._peers.get((node, order.group)) == order.peer:
                self.delete(order.group, [node])
        for group in changed or ():
            peer = catalog.held_by(node).get(group)
            if peer is not None and (node, group) in self.disks:
                assert self._peers[node, group] == peer, "the old replica was never ordered away"
                host.assign(catalog.assignment(group))
            elif peer is not None:
                assert (node, group, peer) not in self._started, "a peer id is used again"
                self.disks[node, group] = MemoryDisk(self._disk_events[node].append)
                self._peers[node, group] = peer
                self._open(node, group)
        self._directory_changed()

    def _open(self, node, group):
        self.assignments[group] = self.catalogs[node].assignment(group)
        super()._open(node, group)

    def _cut(self, one, other):
        return one != other and {one, other} & self.isolated

    def _next_s(self):
        return min(super()._next_s(), self._hello_s)

    def run(self):
        if self.now_s >= self._hello_s:
            self._hello_s = self.now_s + HELLO_S
            for node in self.hosts:
                self._say_hello(node)
        super().run()

    def _say_hello(self, node):
        troubles = troubles_of(self.hosts[node].status())
        info = NodeInfo(node, self.name_of(node), **self.described.get(node, {}))
        revision = self.catalogs[node].revision
        data = msgpack.encode(
            Hello(info, revision, revision, Load(node in self.full, False, troubles))
        )
        for meta in self.nodes_of(META_GROUP):
            if not self._cut(node, meta):
                sender = Address(node, NODE_BOX)
                self.send(Letter(Address(meta, META_GROUP), sender, Channel.MACHINE, data))


def code(answer):
    return answer["error"]["err_code"]
