"""Meta on real drivers, with nodes that do as their catalogs say. Streams are toy machines."""

from collections import deque
from functools import partial
from itertools import count

from msgspec import json, msgpack

from jetray.meta.catalog.catalog import Catalog, NodeInfo, decode_catalog_update, founding_update
from jetray.meta.limits import Limits
from jetray.meta.machine import MetaMachine
from jetray.meta.wire import NODE_HEARTBEAT_S, NodeHeartbeat, NodeLoad, unhealthy_replicas
from jetray.replica.limits import Limits as DriverLimits
from jetray.store.disk.memory import MemoryDisk
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address, Channel, Envelope
from jetray.wire.gateway import ApiRequest, ApiResponse, Quota
from jetray.wire.placement import ConsumerSpec, DesiredConsumer, PlacementUpdate
from tests.replica.harness import World
from tests.replica.toy_machine import TINY, ToyMachine

GRACE_S = 20.0
ACCOUNT = "$G"


class Rig(World):
    def __init__(self, founders="abc", others="", seed=0, **described):
        """`described` gives a node's tags or zone: `a={"zone": "east"}`."""
        meta = partial(MetaMachine, limits=Limits(node_grace_s=GRACE_S))
        limits = DriverLimits(store=TINY, memory_store=TINY, chunk_bytes=2048)
        super().__init__({"meta": meta, "stream": ToyMachine, "consumer": ToyMachine}, seed, limits)
        self.catalogs = {}
        self.described = described
        self.full = set()
        self.loads = {}  # further fields of a node's `NodeLoad`
        self.quota = Quota()
        self._ids = count(1)
        self._heartbeat_s = 0.0
        for node in founders:
            self.join(node, founding_update(founders))
        for node in others:
            self.join(node)
        self.until(lambda: all(len(c.nodes) == len(self.catalogs) for c in self.catalogs.values()))

    def join(self, node, founding=None):
        self.catalogs[node] = Catalog()
        self._disk_events.setdefault(node, deque())
        self.mailboxes[Address(node, NODE_MAILBOX)] = self._on_update
        self.restart(node)
        if founding:
            self._reconcile(node, self.catalogs[node].apply(founding))

    # Requests.

    def send_request(self, action, *names, body=None, node=None):
        body = body if isinstance(body, bytes) else json.encode(body or {})
        request = ApiRequest(next(self._ids), action, ACCOUNT, list(names), body, self.quota)
        self.gateway.send(META_GROUP, request, node or self.leader(META_GROUP))
        return request.id

    def request(self, action, *names, body=None, node=None):
        if node is None:
            self.elect(META_GROUP)
        request = self.send_request(action, *names, body=body, node=node)
        self.until(lambda: any(self._answers(request)))
        (answer,) = self._answers(request)
        self.gateway.pop_received(ApiResponse)
        return answer.body and json.decode(answer.body)

    def _answers(self, request):
        answers = (message for _, message in self.gateway.received)
        return [each for each in answers if isinstance(each, ApiResponse) and each.id == request]

    def create(self, name="S", replicas=3, **config):
        answer = self.configure("CREATE", name, replicas, **config)
        self.elect(answer["group"])
        return answer["group"]

    def update(self, name="S", replicas=3, **config):
        return self.configure("UPDATE", name, replicas, **config)

    def configure(self, verb, name, replicas, **config):
        body = {"name": name, "num_replicas": replicas, **config}
        return self.request(f"STREAM.{verb}", name, body=body)

    def send_placement_update(self, stream, since, version, wanted=(), removed=(), volatile=False):
        """`wanted` has each consumer's group and its replica count."""
        name = self.catalog.assets[stream].name
        puts = [
            DesiredConsumer(g, ConsumerSpec(ACCOUNT, name, stream, g), n, volatile)
            for g, n in wanted
        ]
        data = msgpack.encode(PlacementUpdate(since, version, puts, list(removed)))
        to = Address(self.elect(META_GROUP), META_GROUP)
        self.send(Envelope(to, Address(self.elect(stream), stream), Channel.MACHINE, data))
        self.run()

    def add_consumers(self, stream, volatile=False, **replicas):
        held = self.catalog.placement_versions.get(stream, (0, 0))
        self.send_placement_update(
            stream, held, (0, held[1] + 1), replicas.items(), volatile=volatile
        )

    def write(self, group, payload):
        """True if the group's leader commits it."""
        node = self.leader(group)
        if node is None:
            return False
        machine = self.machine(group, node)
        self.replica(group, node).call(lambda driver: machine.write(payload))
        self.run()
        return payload in machine.payloads()

    # Looking.

    @property
    def catalog(self):
        return max(self.catalogs.values(), key=lambda catalog: catalog.revision)

    def holders(self, group):
        """The running nodes with a replica on disk, as one word."""
        return "".join(sorted(n for n, each in self.disks if each == group and n in self.hosts))

    def target(self, group):
        return "".join(sorted(self.catalog.assets[group].target))

    def converge(self, timeout_s=60):
        def converged():
            return all(asset.converged for asset in self.catalog.assets.values())

        self.until(converged, timeout_s)
        self.advance(2 * NODE_HEARTBEAT_S)
        self.until(converged, timeout_s)

    # What a node does.

    def _on_update(self, envelope):
        node = envelope.to.node
        if node in self.hosts and not self._cut(node, envelope.sender.node):
            self._reconcile(node, self.catalogs[node].apply(decode_catalog_update(envelope.data)))

    def _reconcile(self, node, changed):
        catalog, host = self.catalogs[node], self.hosts[node]
        for tombstone in catalog.tombstones(node):
            if self._peers.get((node, tombstone.raft_group)) == tombstone.peer:
                self.delete(tombstone.raft_group, [node])
        for group in changed or ():
            peer = catalog.replicas_on(node).get(group)
            if peer is not None and (node, group) in self.disks:
                assert self._peers[node, group] == peer, "the old replica was never deleted"
                host.assign(catalog.assignment(group))
            elif peer is not None:
                assert (node, group, peer) not in self._started, "a peer id is used again"
                self.disks[node, group] = MemoryDisk(self._disk_events[node].append)
                self._peers[node, group] = peer
                self._open(node, group)
        self._on_directory_changed()

    def _open(self, node, group):
        self.assignments[group] = self.catalogs[node].assignment(group)
        super()._open(node, group)

    def _cut(self, one, other):
        return one != other and {one, other} & self.isolated

    def _next_s(self):
        return min(super()._next_s(), self._heartbeat_s)

    def run(self):
        if self.now_s >= self._heartbeat_s:
            self._heartbeat_s = self.now_s + NODE_HEARTBEAT_S
            for node in self.hosts:
                self._send_heartbeat(node)
        super().run()

    def _send_heartbeat(self, node):
        unhealthy = unhealthy_replicas(self.hosts[node].status())
        info = NodeInfo(node, self.node_name(node), **self.described.get(node, {}))
        revision = self.catalogs[node].revision
        load = NodeLoad(node in self.full, False, unhealthy, **self.loads.get(node, {}))
        data = msgpack.encode(NodeHeartbeat(info, revision, revision, load))
        for meta in self.nodes_of(META_GROUP):
            if not self._cut(node, meta):
                sender = Address(node, NODE_MAILBOX)
                self.send(Envelope(Address(meta, META_GROUP), sender, Channel.MACHINE, data))


def code(answer):
    return answer["error"]["err_code"]
