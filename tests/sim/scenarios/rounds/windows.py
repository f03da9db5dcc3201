"""Flow windows bound what is in flight, and share it among connections."""

from jetray.gateway.limits import MESSAGE_WEIGHT_BYTES
from jetray.raft.entry import EntryKind
from jetray.store.format.run import decode_run
from tests.sim.checks.traffic import Traffic, weight_bytes
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.rounds.base import Rounds

_LARGEST_BYTES, _SMALLEST_BYTES = 850, 28  # of one message on a socket
_FLOOD_MESSAGES = 150
_FLOOD_S = 60
_ROUNDS = 2  # of a window and a read, that one connection may send while another's message waits


class Windows(Rounds):
    """A gateway has at most a window and one read in flight, however many it reads in a turn.

    Envelopes and entries exceed their sizes by one message at most.
    """

    crowd_sizes = (16, 32)
    read_bytes = 200
    window_sizes = (1000, 2000, 6000, 6000)

    def entry_bytes(self):
        return self.random.choice([300, 1000])

    def start_clients(self):
        self.pause_s *= 2
        super().start_clients()
        for gateway in self.gateways:
            Traffic(gateway, self.stream).on_sent.append(self.on_sent)
        self.cluster.invariants.after_apply.append(self._check_entry)
        self.crowd.on_wave.append(self._maybe_slow_disks)

    @property
    def read_weight_bytes(self):
        """The most that one read counts for: the rest of a large message, and then small ones."""
        count = 1 + self.read_bytes // _SMALLEST_BYTES
        return _LARGEST_BYTES + self.read_bytes + count * MESSAGE_WEIGHT_BYTES

    def on_sent(self, traffic, writes):
        own = {publisher.connection for publisher in self.publishers}  # others have larger reads
        size_bytes = sum(
            weight_bytes(each) for each in traffic.in_flight if each.attempts[0] in own
        )
        window_bytes = traffic.gateway.limits.window_bytes
        if size_bytes > window_bytes + self.read_weight_bytes:
            raise Violation(f"{size_bytes} bytes are in flight, in a window of {window_bytes}")
        if size_bytes >= window_bytes:
            self.world.reach("window full")
        self._check_envelope(writes, traffic.gateway.limits.envelope_bytes)

    def _check_envelope(self, writes, most):
        sizes = [len(write.subject + write.header + write.payload) for write in writes]
        if sum(sizes[:-1]) >= most:
            raise Violation(f"an envelope has {sum(sizes)} bytes, and should close at {most}")
        if sum(sizes) >= most and len(sizes) > 1:
            self.world.reach("envelope filled")

    def _maybe_slow_disks(self):
        if self.nemesis.active and self.world.chance(0.3):
            self.nemesis.slow_disk()

    def _check_entry(self, machine, replica, entry):
        if entry.kind == EntryKind.MESSAGES and replica.is_leader:
            run, most = decode_run(entry.data), self.stream_limits.entry_bytes
            size_bytes = sum(map(len, run.headers + run.payloads))
            if size_bytes > most + _LARGEST_BYTES:
                raise Violation(f"an entry has {size_bytes} bytes, and should close at {most}")
            if size_bytes >= most // 2 and len(run.subjects) > 1:
                self.world.reach("entry filled")


class Fairness(Windows):
    """While one connection floods the stream, the others get their turns.

    Like every scenario here, it also checks each connection's order, of writes and of answers.
    """

    crowd_sizes = (3, 8)
    read_bytes = 600
    window_sizes = (1000, 2000)

    def start_clients(self):
        super().start_clients()
        self._flooder = self.connect(self.publishers[0].gateway)
        self._flooded_bytes = 0
        self._waiting = {}  # write: `_flooded_bytes` when it was sent

    def extra_faults(self):
        return super().extra_faults() | {self._flood: 1}

    def operation(self, publisher, done):
        idle = all(each.answer is not None for each in publisher.attempts[-1:])
        super().operation(publisher, done)
        if idle and publisher.gateway is self._flooder.gateway:
            self._waiting[publisher.attempts[-1].writes[0]] = self._flooded_bytes

    def on_sent(self, traffic, writes):
        super().on_sent(traffic, writes)
        most_bytes = _ROUNDS * (traffic.gateway.limits.window_bytes + self.read_weight_bytes)
        for write in writes:
            if write.attempts[0] is self._flooder.connection:
                self._flooded_bytes += weight_bytes(write)
            elif write in self._waiting:
                ahead_bytes = self._flooded_bytes - self._waiting.pop(write)
                if ahead_bytes > most_bytes:
                    raise Violation(
                        f"{write} starves while another connection sends {ahead_bytes} bytes"
                    )
                if ahead_bytes and self._flooder.connection.socket.unread:
                    self.world.reach("served during a flood")

    def drain(self):
        self.settle()
        self._flood()
        self.world.advance(self.world.spread(0.001, 0.02))
        self.crowd.act()

        def obstacle():
            left = sum(len(each.connection.socket.unread) for each in self.publishers)
            return f"{left} bytes are not" if left else None

        self.world.require("a flood is read to its end", obstacle, _FLOOD_S)
        self.settle()

    def _flood(self):
        if not self._flooder.connection.socket.unread:
            for _ in range(_FLOOD_MESSAGES):
                self._flooder.send([self.new_write(self._flooder)])
