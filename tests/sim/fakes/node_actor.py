"""What a node actor does for the real meta: says hello, keeps a catalog, and obeys it."""

from jetray.meta.catalog.catalog import Catalog, NodeInfo, founding_update
from jetray.meta.wire import (
    NODE_HEARTBEAT_S,
    NodeHeartbeat,
    NodeLoad,
    decode_to_node,
    unhealthy_replicas,
)
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address, Channel
from tests.sim.fakes.process import Process


class FakeNodeActor(Process):
    """Its catalog is on disk, so it only falls silent while its node has no power."""

    def __init__(self, node, founders):
        super().__init__(node, NODE_MAILBOX)
        node.fixtures[NODE_MAILBOX] = self
        node.publish()
        self.catalog = Catalog()
        self._info = NodeInfo(node.id, self.node_name(node.id), tags=(f"on-{node.id}",))
        self._hello_s = 0.0
        if node.id in founders:
            self._take(founding_update(founders))
        self.call_soon(lambda: None)

    def deliver(self, envelope):
        if self.node.powered:
            self._take(decode_to_node(envelope.data))

    def end_turn(self):
        now_s = self.now.mono_s
        if now_s >= self._hello_s:
            self._hello_s = now_s + NODE_HEARTBEAT_S
            if self.node.powered:
                self._say_hello()
        return self._hello_s

    def _take(self, update):
        catalog, node = self.catalog, self.node
        if catalog.apply(update) is None:
            return
        for order in catalog.tombstones(node.id):
            if (
                order.raft_group in node.holdings
                and node.holdings[order.raft_group].peer == order.peer
            ):
                self.world.reach("replica deleted", f"{order.raft_group} on {node.id}")
                node.drop(order.raft_group)
        for group, peer in catalog.replicas_on(node.id).items():
            holding, assignment = node.holdings.get(group), catalog.assignment(group)
            if holding is None or (holding.peer == peer and holding.assignment != assignment):
                node.hold(assignment, peer)

    def _say_hello(self):
        statuses = [status for actor in self.node.actors.values() for status in actor.host.status()]
        troubles = unhealthy_replicas(statuses)
        revision = self.catalog.revision
        hello = NodeHeartbeat(self._info, revision, revision, NodeLoad(unhealthy=troubles))
        for node in self.nodes_of(META_GROUP):
            self.mail(Address(node, META_GROUP), Channel.MACHINE, hello)
