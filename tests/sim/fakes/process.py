"""A simulated process: an event loop with its own clock, and the transport of its cores."""

from collections import deque
from math import inf

from msgspec import msgpack

from jetray.replica.machine import Now
from jetray.wire.envelope import Address, Envelope
from tests.sim.fakes.disk import Interrupted
from tests.sim.fakes.world import Violation

START_NS = 1_800_000_000 * 10**9
GATEWAY_MAILBOX = "gateway"
_SPIN_TURNS = 3000


class Process:
    """Subclasses override the events that they care for."""

    def __init__(self, node, mailbox):
        self.node = node
        self.cluster = cluster = node.cluster
        self.world = cluster.world
        self.number = len(cluster.processes)
        self.address = Address(node.id, mailbox)
        self.alive = True
        self.paused_until_s = 0.0
        self.clock_jump_s = 0.0  # of its wall clock, beside its node's error
        self.crash_point = None  # (changes to the disk that it still makes, how it then dies)
        self._inbox = deque()
        self._turn_s = inf
        self._busy_turns = 0
        origin_s = self.world.random.uniform(0, 1000)
        self._origin_s = cluster.monotonic_origins_s.setdefault(node.id, origin_s)
        cluster.processes[self.address] = self

    # Events.

    def deliver(self, envelope):
        pass

    def on_link_changed(self, actor, up):
        pass

    def on_directory_changed(self):
        pass

    def begin_turn(self, now):
        pass

    def end_turn(self):
        """Returns when the next turn is needed, by this process's clock."""
        return inf

    # The loop.

    @property
    def now(self):
        now_s, error_s = self.world.now_s, self.node.clock_error_s + self.clock_jump_s
        return Now(self._origin_s + now_s, START_NS + round((now_s + error_s) * 1e9))

    def call_soon(self, event):
        if self.alive:
            self._inbox.append(event)
            if (at_s := self.world.now_s + self.cluster.turn_s) < self._turn_s:
                self._wake(at_s)

    def maybe_crash(self):
        """Called before each change to the disk."""
        if self.crash_point is not None:
            changes, die = self.crash_point
            self.crash_point = (changes - 1, die)
            if changes <= 0:
                raise Interrupted

    def run_turn(self):
        """Handle the events that have come. Returns how long until the next turn is needed."""
        inbox, now = self._inbox, self.now
        self.begin_turn(now)
        for _ in range(len(inbox)):
            inbox.popleft()()
        return self.end_turn() - now.mono_s

    def _wake(self, at_s):
        if at_s < self._turn_s:
            self._turn_s = at_s = max(at_s, self.paused_until_s)
            self.world.at(at_s, self._turn, at_s)

    def _turn(self, at_s):
        if at_s != self._turn_s or not self.alive:
            return
        self._turn_s = inf
        if at_s < self.paused_until_s:
            self._wake(at_s)
            return
        self._busy_turns = 0 if self._inbox else self._busy_turns + 1
        self.world.running = self
        try:
            wait_s = self.run_turn()
        except Interrupted:
            self.world.reach("death within a turn")
            self.crash_point[1]()
            return
        finally:
            self.world.running = None
        if wait_s > 0:
            self._busy_turns = 0
        elif self._busy_turns > _SPIN_TURNS:
            raise Violation(f"{self.address} spins: it always wants another turn at once")
        self._wake(at_s + max(wait_s + 1e-7, self.cluster.turn_s))

    # The `Transport` protocol.

    def send(self, envelope, urgent=False):
        target = self.cluster.processes.get(self.locate(envelope.to))
        if target is self:
            self.call_soon(lambda: self.deliver(envelope))
        elif target is not None:
            self.cluster.network.send(self, target, envelope, urgent)

    def send_struct(self, to, channel, message):
        self.send(Envelope(to, self.address, channel, msgpack.encode(message)))

    def send_queued(self):
        """Envelopes leave as they are sent."""

    def locate(self, address):
        if address in self.cluster.processes:
            return address
        return self.node.directory.get(address.node, {}).get(address.mailbox.partition("/")[0])

    def nodes_of(self, mailbox):
        return [node for node, mailboxes in self.node.directory.items() if mailbox in mailboxes]

    def gateways(self):
        directory = self.node.directory
        return [
            mailboxes[GATEWAY_MAILBOX]
            for mailboxes in directory.values()
            if GATEWAY_MAILBOX in mailboxes
        ]

    def node_name(self, node):
        return f"node-{node}"
