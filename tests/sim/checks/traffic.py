"""What one gateway sends a stream's leader, and how much of it the leader has not yet released."""

from msgspec import msgpack

from jetray.gateway.limits import MESSAGE_WEIGHT_BYTES
from jetray.wire.envelope import Channel
from jetray.wire.gateway import FlowAck, FlowProbe, Publishes
from tests.sim.fakes.network import kind_of

_decode = msgpack.Decoder(Publishes | FlowProbe | FlowAck).decode


def weight_bytes(write):
    """The least that a write counts for in a flow window."""
    return len(write.subject) + len(write.header) + len(write.payload) + MESSAGE_WEIGHT_BYTES


class Traffic:
    """Follows the envelopes, and reads nothing of the gateway's own flow window."""

    def __init__(self, gateway, stream):
        self.on_sent = []  # called with this object, and the writes of one envelope
        self.on_released = []  # called with the leader's actor, and the writes that it releases
        self.in_flight = []  # writes, since the leader's claim last changed
        self.gateway = gateway
        self._stream = stream
        self._claim, self._changed_s = None, 0.0
        self._probes = []  # (mark, how many writes came before it), since the same change
        self._earlier_marks = set()
        self._released = 0
        self._deliver, gateway.deliver = gateway.deliver, self._on_arrival
        gateway.cluster.network.taps.append(self._on_send)

    def _on_send(self, process, envelope):
        if envelope.channel != Channel.CLIENT:
            return
        kind, group = kind_of(envelope), self._stream.group
        if process is self.gateway and envelope.to.mailbox == group:
            self._follow_claim()
            if kind == "Publishes":
                writes = [self._stream.history.writes[p] for p in _decode(envelope.data).payloads]
                # In the turn of a change, they may have been taken under the claim before.
                if self.gateway.world.now_s > self._changed_s:
                    self.in_flight += writes
                for listener in self.on_sent:
                    listener(self, writes)
            elif kind == "Probe":
                sent = self._released + len(self.in_flight)
                self._probes.append((_decode(envelope.data).mark, sent))
        elif kind == "Receipt" and envelope.to == self.gateway.address:
            mark = _decode(envelope.data).mark
            sent = 0 if mark in self._earlier_marks else dict(self._probes).get(mark, 0)
            for listener in self.on_released if envelope.sender.mailbox == group else ():
                listener(process, self.in_flight[: max(sent - self._released, 0)])

    def _on_arrival(self, envelope):
        self._follow_claim()
        of_stream = envelope.sender.mailbox == self._stream.group
        if of_stream and envelope.channel == Channel.CLIENT and kind_of(envelope) == "Receipt":
            mark, everything = _decode(envelope.data).mark, self._released + len(self.in_flight)
            sent = next((sent for each, sent in self._probes if each >= mark), everything)
            del self.in_flight[: max(sent - self._released, 0)]
            self._released = max(sent, self._released)
        self._deliver(envelope)
        self._follow_claim()

    def _follow_claim(self):
        """A gateway starts a new window for each claim."""
        claim = self.gateway.gateway.leader_table.get(self._stream.group)
        if claim is not self._claim:
            self._claim, self._changed_s = claim, self.gateway.world.now_s
            self._earlier_marks.update(mark for mark, _ in self._probes)
            self.in_flight, self._probes, self._released = [], [], 0
