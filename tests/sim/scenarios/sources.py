"""Streams that mirror or source another, while both lose leaders, logs and links."""

from jetray.consumer.machine import Consumer
from jetray.protocol.subjects import matches
from jetray.wire.envelope import Channel
from tests.sim.checks import convergence
from tests.sim.checks.history import History
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.replication import StreamUnderTest
from tests.sim.scenarios.streams import Streams
from tests.sim.workload.stream_clients import Writer

_CATCH_UP_S = 30


class Sources(Streams):
    """A copy gets each matching message once and in order, and a mirror keeps its sequence.

    A WorkQueue or interest origin holds a message until the copy has it, and no longer.
    """

    memory_share = 0
    busy_channels = (Channel.CLIENT, Channel.MACHINE)  # a copy always has a fetch waiting

    def machines(self):
        return super().machines() | {"consumer": Consumer}

    def pick_config(self):
        self.retention = self.random.choice(["limits", "limits", "workqueue", "interest"])
        return {"retention": self.retention}

    def start_clients(self):
        self.copy = StreamUnderTest("C", "C", History(self.world))
        self.mirrors = self.world.chance(0.5)
        self.filter = self.random.choice([">", "s.a.>"])
        origin = {
            "name": self.stream.name,
            "filter_subject": self.filter.strip(">") and self.filter,
        }
        fields = {"mirror": origin} if self.mirrors else {"sources": [origin]}
        self.create_stream(self.copy, [], fields)
        if self.retention == "interest":  # or it drops what comes before the copy's first fetch
            self.world.require("the copy finds its origin", self._unheld, 10)
        for gateway in self.gateways[:2]:
            with_ids = self.world.chance(0.5)
            self.clients.append(Writer(gateway, self.stream, self.pause_s, with_ids, with_ids))

    def update(self):
        """Its retention stays as it is."""

    def move(self):
        stream = self.random.choice([self.stream, self.copy])
        if stream is self.copy or self.retention == "limits":
            self.meta.move(stream.group, self.pick_nodes(self.pick_size()))

    def drain(self):
        def obstacle():
            if reason := convergence.any_unconverged(self.cluster, self.assignments()):
                return reason
            wanted, copied = self._wanted(), self.stored(self.copy).payloads
            if len(copied) < len(wanted):
                return f"it has {len(copied)} of {len(wanted)}"
            if self.retention != "limits" and (kept := wanted.keys() & set(self.stored().seqs)):
                return f"the origin keeps {sorted(kept)}, which the copy has"
            return None

        self.world.require("the copy catches up", obstacle, _CATCH_UP_S)
        if self.world.chance(0.3):
            self.world.reach("restart at rest")
            self.world.advance(2)
            for node in self.cluster.storage:
                node.cut_power()
                node.power_on()
            self.require_writes(self.gateways, convergence.RECOVERY_S)
            self.world.require("the copy catches up", obstacle, _CATCH_UP_S)

    def state_of(self, machine):
        return machine.state if isinstance(machine, Consumer) else super().state_of(machine)

    def check(self):
        self.stream.history.check(self.shown(), 0, removals=False)
        wanted, copied = self._wanted(), self.stored(self.copy)
        self.world.reached["mirrored" if self.mirrors else "sourced"] += len(wanted)
        if copied.payloads != list(wanted.values()):
            numbers = [int(payload.split()[0]) for payload in copied.payloads]
            raise Violation(
                f"the copy has other writes than its origin, or another order: {numbers}"
            )
        if self.mirrors and copied.seqs != list(wanted):
            raise Violation(f"the mirror has sequences {copied.seqs}, not {list(wanted)}")

    def _wanted(self):
        shown = self.shown()
        rows = zip(shown.seqs, shown.subjects, shown.payloads, strict=True)
        return {seq: body for seq, subject, body in rows if matches(self.filter.encode(), subject)}

    def _unheld(self):
        group = self.stream.group
        held = self.cluster.leader(group) and self.cluster.machine(group).consumers.consumer_count
        return None if held else "nothing holds the origin's messages"
