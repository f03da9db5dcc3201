"""What a node actor does for the real meta: says hello, keeps a catalog, and obeys it."""

from jetray.meta.catalog import Catalog, NodeInfo, founding_update
from jetray.meta.letters import HELLO_S, Hello, Load, decode_to_node, troubles_of
from jetray.protocol.letters import META_GROUP, NODE_BOX, Address, Channel
from tests.sim.process import Process


class Agent(Process):
    """Its catalog is on disk, so it only falls silent while its node has no power."""

    def __init__(self, node, founders):
        super().__init__(node, NODE_BOX)
        node.fixtures[NODE_BOX] = self
        node.publish()
        self.catalog = Catalog()
        self._info = NodeInfo(node.id, self.name_of(node.id), tags=(f"on-{node.id}",))
        self._hello_s = 0.0
        if node.id in founders:
            self._take(founding_update(founders))
        self.post(lambda: None)

    def deliver(self, letter):
        if self.node.powered:
            self._take(decode_to_node(letter.data))

    def end_turn(self):
        now_s = self.now.mono_s
        if now_s >= self._hello_s:
            self._hello_s = now_s + HELLO_S
            if self.node.powered:
                self._say_hello()
        return self._hello_s

    def _take(self, update):
        catalog, node = self.catalog, self.node
        if catalog.apply(update) is None:
            return
        for order in catalog.orders(node.id):
            if order.group in node.holdings and node.holdings[order.group].peer == order.peer:
                self.world.reach("replica deleted", f"{order.group} on {node.id}")
                node.drop(order.group)
        for group, peer in catalog.held_by(node.id).items():
            holding, assignment = node.holdings.get(group), catalog.assignment(group)
            if holding is None or (holding.peer == peer and holding.assignment != assignment):
                node.hold(assignment, peer)

    def _say_hello(self):
        statuses = [status for actor in self.node.actors.values() for status in actor.host.status()]
        troubles = troubles_of(statuses)
        revision = self.catalog.revision
        hello = Hello(self._info, revision, revision, Load(troubles=troubles))
        for node in self.nodes_of(META_GROUP):
            self.mail(Address(node, META_GROUP), Channel.MACHINE, hello)
