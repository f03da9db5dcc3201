"""What a node actor does for the real meta: sends heartbeats, keeps a catalog, and obeys it."""

from jetray.meta.catalog.catalog import NodeInfo, founding_update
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

    def __init__(self, node, initial_peers):
        super().__init__(node, NODE_MAILBOX)
        node.permanent[NODE_MAILBOX] = self
        node.publish()
        self.catalog = node.catalog
        self._info = NodeInfo(node.id, self.node_name(node.id), tags=(f"on-{node.id}",))
        self._heartbeat_s = 0.0
        if node.id in initial_peers:
            self._apply_update(founding_update(initial_peers))
        self.call_soon(lambda: None)

    def deliver(self, envelope):
        if self.node.powered:
            self._apply_update(decode_to_node(envelope.data))

    def end_turn(self):
        now_s = self.now.mono_s
        if now_s >= self._heartbeat_s:
            self._heartbeat_s = now_s + NODE_HEARTBEAT_S
            if self.node.powered:
                self._send_heartbeat()
        return self._heartbeat_s

    def _apply_update(self, update):
        catalog, node = self.catalog, self.node
        if catalog.apply(update) is None:
            return
        for order in catalog.tombstones(node.id):
            if order.raft_group in node.hosted and node.hosted[order.raft_group].peer == order.peer:
                self.world.reach("replica deleted", f"{order.raft_group} on {node.id}")
                node.drop(order.raft_group)
        for group, hosted in list(node.hosted.items()):
            if catalog.is_stray(node.id, hosted.peer, hosted.assignment):
                self.world.reach("stray replica stopped", f"{group} on {node.id}")
                node.drop(group)
        for group, peer in catalog.replicas_on(node.id).items():
            hosted, assignment = node.hosted.get(group), catalog.assignment(group)
            if hosted is None or (hosted.peer == peer and hosted.assignment != assignment):
                node.hold(assignment, peer)

    def _send_heartbeat(self):
        statuses = [status for actor in self.node.actors.values() for status in actor.host.status()]
        troubles = unhealthy_replicas(statuses)
        revision = self.catalog.revision
        heartbeat = NodeHeartbeat(self._info, revision, revision, NodeLoad(unhealthy=troubles))
        for node in self.nodes_of(META_GROUP):
            self.send_struct(Address(node, META_GROUP), Channel.MACHINE, heartbeat)
