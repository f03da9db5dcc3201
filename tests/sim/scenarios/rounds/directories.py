"""A replica's own directory holds all that it has acknowledged, whatever shares its actor."""

from msgspec import msgpack

from jetray.raft.messages import AppendResponse
from jetray.store.store import Store
from jetray.wire.envelope import Channel
from tests.sim.checks.history import History
from tests.sim.fakes.disk import synced_copy
from tests.sim.fakes.network import kind_of
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.replication import StreamUnderTest
from tests.sim.scenarios.rounds.base import Rounds
from tests.sim.workload.crowd import Publisher

_OPENED_SHARE = 0.25  # of the acknowledgements that cover new entries
_decode_response = msgpack.Decoder(AppendResponse).decode


class Directories(Rounds):
    """Three streams share their actors, and are written in the same turns.

    As a follower answers its leader, or a leader its clients, a copy of that one replica's synced
    files is opened. It must have every entry that the replica has counted as durable.
    """

    memory_share = moving_share = 0
    sizes = (1, 2, 3, 3, 3)
    crowd_sizes = (3, 6)

    def start_clients(self):
        self.faulty = []  # a damaged directory holds less
        self._checked = {}  # store: the last index that it has acknowledged
        self._others = [StreamUnderTest(f"S{n}", f"T{n}", History(self.world)) for n in (2, 3)]
        self._publishers = {}
        for stream in self._others:
            self.create_stream(stream, [f"{stream.name}.>"], {})
            self.cluster.network.taps.append(stream.history.on_envelope)
            gateway = self.random.choice(self.gateways)
            self._publishers[stream.name] = Publisher(gateway, stream.history, self.read_bytes)
        super().start_clients()
        self.cluster.network.taps.append(self._on_envelope)

    def operation(self, publisher, done):
        super().operation(publisher, done)
        name = self.random.choice(self._others).name
        other = self._publishers[name]
        other.send([other.new_write(f"{name}.a".encode())])

    def check(self):
        super().check()
        for stream in self._others:
            stream.history.check(self.stored(stream), 0)

    def _on_envelope(self, process, envelope):
        kind = envelope.channel in (Channel.RAFT, Channel.CLIENT) and kind_of(envelope)
        if kind not in ("Ack", "Replies"):
            return
        group = envelope.sender.mailbox
        replica = process.host.replicas.get(group)
        if replica is None or replica.driver is None:
            return
        if kind == "Replies":
            index = replica.store.synced_index
        elif (response := _decode_response(envelope.data)).term == replica.driver.raft.term:
            index = response.match_index
        else:
            return
        if index > self._checked.get(replica.store, 0):
            self._checked[replica.store] = index
            if self.world.chance(_OPENED_SHARE):
                self._check_copy(process.node, group, replica.store, index)
                self.world.reach(f"{'follower' if kind == 'Ack' else 'leader'}'s directory opened")

    def _check_copy(self, node, group, store, index):
        errors = []
        copy = Store(
            synced_copy(node.hosted[group].volume), errors.append, self.cluster.limits.store
        )
        if errors or copy.loss or copy.damaged or copy.last_index < index:
            raise Violation(
                f"{group} on {node.id} acknowledges index {index}, but its directory alone ends at"
                f" {copy.last_index}: {errors or copy.loss or copy.damaged or 'with no damage'}"
            )
        checkpoints = [each.checkpoint.index for each in (store, copy) if each.checkpoint]
        for at in range(max(store.base_index, copy.base_index, *checkpoints) + 1, index + 1):
            if copy.term_at(at) != store.term_at(at) or not copy.entries(at, at + 1, 1):
                raise Violation(
                    f"the directory alone of {group} on {node.id} has another entry {at}"
                )
