"""Links between processes, which keep the promises of `jetray.wire.envelope`.

A lane is first-in first-out. It stalls while its way is cut, and if that lasts the link breaks:
what was on it is lost, and both ends are told. Raft messages, transfers and heartbeats fare worse:
any may be silently lost, repeated or overtaken.
"""

from collections import deque
from functools import partial

from msgspec import msgpack

from jetray.wire.envelope import Channel

_LOSSY = (Channel.RAFT, Channel.TRANSFER, Channel.HEARTBEAT)
_TAGGED = (Channel.RAFT, Channel.TRANSFER, Channel.CLIENT)
_RECONNECT_S = 0.2


def kind_of(envelope):
    """The tag of an envelope's struct, without decoding the rest."""
    if envelope.channel in _TAGGED:
        at = 3 if envelope.data[0] == 0xDC else 1  # the header of an array of 16 or more is longer
        assert envelope.data[at] >> 5 == 0b101, "a tag is a short string"
        return envelope.data[at + 1 : at + 1 + (envelope.data[at] & 31)].decode()
    return envelope.channel.name.title()


class _Lane:
    def __init__(self, link, source, target):
        self.link, self.source, self.target = link, source, target
        self.envelopes = deque()  # (arrival, envelope)
        self.last_s = 0.0


class _Link:
    def __init__(self, one, other):
        self.ends = (one, other)
        self.lanes = {
            (source, urgent): _Lane(self, source, target)
            for source, target in ((one, other), (other, one))
            for urgent in (False, True)
        }
        self.up = True
        self.stalled = False
        self.lost = False  # an envelope, since the ends were last told


class Network:
    def __init__(self, world):
        self.taps = []  # called with (process, envelope) for all that is sent
        self.stragglers_until_s = 0.0  # when the last envelope that was overtaken arrives
        self._world = world
        self._links = {}
        self._cuts = set()  # (from node, to node)
        self._healthy_delay_s = world.spread(0.0001, 0.003)
        self.restore()

    def restore(self):
        self.delay_s = self._healthy_delay_s
        self.loss = self.reordering = 0.0
        self.shunned = None  # a process whose Raft messages, transfers and heartbeats are all lost

    def is_cut(self, source, target):
        return (source, target) in self._cuts

    def cut(self, pairs):
        self._cuts.update(pairs)

    def end_partition(self):
        self._cuts.clear()
        for link in self._links.values():
            if link.stalled:
                link.stalled = False
                for lane in link.lanes.values():
                    self._world.after(self._world.spread(0.001, 0.2), self._pump, lane)

    def send(self, source, target, envelope, urgent):
        world = self._world
        world.add_to_digest(envelope.data)
        for tap in self.taps:
            tap(source, envelope)
        link = self._link(source, target)
        if not (link.up and target.alive):
            link.lost = True
            if link.up:
                world.after(self.delay_s, self.break_link, link)
            return
        if self.shunned in (source, target) and envelope.channel in _LOSSY:
            return
        local = source.node is target.node
        delay_s = (0.00005 if local else self.delay_s) * world.random.uniform(0.5, 1.5)
        if (self.loss or self.reordering) and envelope.channel in _LOSSY and not local:
            if world.chance(self.reordering):
                world.reach("envelope overtaken")
                late_s = world.now_s + world.spread(0.001, 3)
                self.stragglers_until_s = max(self.stragglers_until_s, late_s)
                world.at(late_s, self._arrive, source, target, envelope)
                if world.chance(0.5):
                    return
            if world.chance(self.loss):
                world.reach("envelope lost")
                return
        lane = link.lanes[source, urgent]
        lane.last_s = max(lane.last_s, world.now_s + delay_s)
        lane.envelopes.append((lane.last_s, envelope))
        world.at(lane.last_s, self._pump, lane)

    def links_of(self, process):
        return [link for link in self._links.values() if process in link.ends]

    def has_dead_link(self):
        """Tell whether a process has died, and another has yet to notice."""
        links = self._links.values()
        return any(link.up and not (link.ends[0].alive and link.ends[1].alive) for link in links)

    def break_link(self, link):
        if link.up:
            link.up, link.stalled, link.lost = False, False, True
            for lane in link.lanes.values():
                lane.envelopes.clear()
            self._report_loss(link)
            self._world.after(self._world.spread(0.005, _RECONNECT_S), self._reconnect, link)

    def _link(self, source, target):
        key = (source, target) if source.number < target.number else (target, source)
        return self._links.get(key) or self._links.setdefault(key, _Link(*key))

    def _pump(self, lane):
        world, link, envelopes = self._world, lane.link, lane.envelopes
        if envelopes and self._cuts and self.is_cut(lane.source.node.id, lane.target.node.id):
            if not link.stalled:
                link.stalled = True
                world.after(world.spread(0.3, 6), self._time_out, link)
            return
        while envelopes and envelopes[0][0] <= world.now_s:
            self._arrive(lane.source, lane.target, envelopes.popleft()[1])

    def _arrive(self, source, target, envelope):
        if self._cuts and self.is_cut(source.node.id, target.node.id):
            return
        if self._world.trace_envelopes:
            content = repr(msgpack.decode(envelope.data))[:600]
            self._world.log(
                f"{envelope.sender.node} > {envelope.to.node} {envelope.to.mailbox} {content}"
            )
        target.call_soon(partial(target.deliver, envelope))

    def _time_out(self, link):
        if link.stalled:
            self.break_link(link)

    def _report_loss(self, link):
        if link.lost:
            link.lost = False
            self._notify(link, up=False)

    def _notify(self, link, up):
        for end, other in (link.ends, link.ends[::-1]):
            end.call_soon(partial(end.on_link_changed, other.address, up))

    def _reconnect(self, link):
        one, other = link.ends
        self._report_loss(link)
        if not (one.alive and other.alive):
            del self._links[link.ends]
        elif self.is_cut(one.node.id, other.node.id) or self.is_cut(other.node.id, one.node.id):
            self._world.after(_RECONNECT_S, self._reconnect, link)
        else:
            link.up = True
            self._notify(link, up=True)
