"""Leases a group's ready keys to its members, in turn.

A key goes to the member that finished its last message, if that one is asking and has less than
its share; a retry goes to another than the one that failed; and otherwise members take turns.
"""

from collections.abc import Hashable
from itertools import islice

from msgspec import Struct
from pyroaring import BitMap64

from jetray.consumer import limits, steps
from jetray.consumer.groups.lines import Key
from jetray.consumer.groups.loads import next_in_turn
from jetray.consumer.groups.rekeying import Rekeying
from jetray.consumer.groups.verdicts import Verdicts
from jetray.consumer.outbox import Lot
from jetray.consumer.pulls import PullOutlet
from jetray.consumer.recall import Body
from jetray.consumer.source import Source
from jetray.consumer.supply import Outlet, reply_prefix
from jetray.consumer.tenure import Tenure
from jetray.consumer.waiting import Pull
from jetray.protocol import headers
from jetray.protocol.dead_letters import REPLAY
from jetray.protocol.group_api import quoted
from jetray.store.messages import Batch
from jetray.stream.bitmaps import between
from jetray.stream.feed_letters import Form

_SAMPLED_MEMBERS = 64
_OURS = (b"Jetray-Key", b"Jetray-Lease", b"Jetray-Suspect", REPLAY)


class _Hand(Struct, gc=False):
    """What one member's first pull has been dealt so far."""

    pull: Pull
    lot: Lot
    room: int
    member: str


class _Bodies:
    """Those of the staged keys' next messages."""

    form: Form = "bodies"

    def __init__(self) -> None:
        self.by_seq: dict[int, Body] = {}

    def stock(self, batch: Batch) -> None:
        bodies = zip(batch.times, batch.subjects, batch.headers, batch.payloads, strict=True)
        self.by_seq.update(zip(batch.seqs, bodies, strict=True))


class Grants:
    def __init__(self, tenure: Tenure, source: Source, verdicts: Verdicts) -> None:
        self._tenure = tenure
        self._source = source
        self._verdicts = verdicts
        self._holds = tenure.state.holds
        self._reply = reply_prefix(tenure.spec).replace(b"%", b"%%") + b"%d.%d.%d.%d.%d"
        self._replaying = tenure.state.replays.seqs
        self._rekeying = Rekeying(tenure, source, verdicts)
        self._bodies = _Bodies()
        self._fronts: dict[Key, list[int]] = {}  # of the staged keys, as they were then
        self._typical_bytes = 0
        self._dealt = 0  # messages, the last time
        self._run = 1  # the longest that members have lately asked for

    @property
    def count(self) -> int:
        lines = self._verdicts.lines
        return lines.ready + lines.unindexed

    @property
    def deliverable(self) -> int:
        return min(self.count, self._room)

    def dispatch(self, outlet: Outlet) -> None:
        assert isinstance(outlet, PullOutlet), "a group is a pull consumer"
        lines = self._verdicts.lines
        if self._tenure.congested or not outlet.demand:
            return
        if not self._holds.rekeyed and not self._rekeying.advance():
            return
        if self._bodies.by_seq:
            self._deal(outlet)
        replay_source = self._verdicts.replay_source
        wanting = outlet.demand or not lines.staged
        if self._replaying and replay_source.fetching(self._bodies) and not replay_source.problem:
            wanting = False
        if wanting and self._room and not self._source.fetching(self._bodies):
            self._stage(outlet)
        if not self._room or not (lines.staged or lines.queue or lines.unindexed):
            outlet.rest(drained=bool(self._room))

    @property
    def _room(self) -> int:
        most = self._tenure.config.max_ack_pending
        return max(most - self._holds.leased, 0) if most > 0 else limits.TURN_MESSAGES

    def _stage(self, outlet: PullOutlet) -> None:
        """Ask for the bodies that the next keys need. Those that are still staged lack theirs."""
        lines = self._verdicts.lines
        queue, staged, front = lines.queue, lines.staged, lines.front
        queue.extendleft(reversed(staged))
        staged.clear()
        firsts = (
            next(iter(tier)) for tier in islice(outlet.waiting.tiers.values(), _SAMPLED_MEMBERS)
        )
        self._run = max((pull.wish.jetray_run for pull in firsts), default=self._run)
        most = min(
            max(4 * outlet.demand, 4 * self._dealt, limits.LEAST_READ_AHEAD), limits.LOT_MESSAGES
        )
        wanted: list[int] = []
        fronts = self._fronts = {}
        unreadable = self._replaying if self._verdicts.replay_source.problem else ()
        for _ in range(min(len(queue), most)):
            key = queue.popleft()
            run = front(key, self._run)
            if unreadable and run and run[0] in unreadable:
                lines.deferred.append(key)
            elif run:
                staged.append(key)
                fronts[key] = run
                wanted += run
                if len(wanted) >= most:
                    break
        self._bodies.by_seq = {}
        if self._replaying and (replays := list(filter(self._replaying.__contains__, wanted))):
            self._verdicts.replay_source.ask(self._bodies, replays)
            wanted = [seq for seq in wanted if seq not in self._replaying]
            if not wanted:
                return
        if wanted:
            # Only if the bodies fit one answer can they be read in the order that is quickest.
            fit = len(wanted) * self._typical_bytes < limits.FETCH_BYTES // 2
            self._source.ask(self._bodies, sorted(wanted) if fit else wanted)
        elif queue:
            self._tenure.port.wake(self._tenure.port.now.mono_s)

    def _deal(self, outlet: PullOutlet) -> None:
        tenure, state, lines = self._tenure, self._tenure.state, self._verdicts.lines
        staged, bodies, tiers = lines.staged, self._bodies.by_seq, outlet.waiting.tiers
        room, left, delivery = self._room, len(lines.seqs) + lines.replay_count, state.delivery
        hands: dict[Hashable, _Hand] = {}
        seqs: list[int] = []
        keys: list[bytes] = []
        members: list[str] = []
        supervised: list[int] = []
        unread: list[Key] = []
        fronts, busy, waiting, reply = self._fronts, lines.busy, lines.seqs, self._reply
        headers_only, replaying = tenure.config.headers_only, bool(self._replaying)
        loads, counts = self._verdicts.loads, self._verdicts.loads.counts
        share = max((self._holds.leased + min(len(staged), room)) // len(tiers), 1)
        while staged and tiers and room:
            key = staged.popleft()
            run, retry = fronts.pop(key, None), key in busy
            if retry or replaying or not run or len(run) > 1 or run[0] not in waiting:
                run = lines.front(key, self._run)
            if not run or run[0] not in bodies:
                unread += [key] * bool(run)
                continue
            if len(tiers) == 1:
                member = next(iter(tiers))
            elif retry:
                member = next_in_turn(tiers, self._holds.held[run[0]][1])
            else:
                member = loads.choose(tiers, lines.last_member(key), share)
            hand = hands.get(member)
            if hand is None:
                pull = next(iter(tiers[member]))
                lot = Lot([], [], [], [], [], [], True)
                hand = hands[member] = _Hand(pull, lot, pull.left, str(member))
            lot, pull = hand.lot, hand.pull
            wish, start, full = pull.wish, len(lot.seqs), False
            if len(run) > 1:
                run = run[: min(wish.jetray_run, hand.room, room)]
                run = run[: next((n for n, seq in enumerate(run) if seq not in bodies), None)]
            name = key if isinstance(key, bytes) else b""
            marks = b"Jetray-Key: %b\r\n" % quoted(name) if name else b""
            if wish.jetray_run > 1:
                marks += b"Jetray-Lease: %d\r\n" % (delivery + 1)
            if retry and run[0] in self._holds.suspects:
                run, marks = run[:1], marks + b"Jetray-Suspect: true\r\n"
            replay = replaying and run[0] in self._replaying
            if replay:
                marks += b"%b: true\r\n" % REPLAY
            n = 0
            for seq in run:
                n += 1
                time_ns, subject, block, payload = bodies[seq]
                count = state.next_delivery_count(seq) if retry or replay else 1
                rest = left if retry else left - n
                lot.seqs.append(seq)
                lot.subjects.append(subject)
                lot.replies.append(reply % (count, seq, delivery + n, time_ns, rest))
                lot.headers.append(_marked(block, marks))
                lot.payloads.append(payload)
            if headers_only:
                lot.drop_payloads(start)
            if wish.max_bytes:
                n = outlet.fit(pull, lot, start, n)
                full, run = n < len(run) or not pull.left_bytes, run[:n]
                lot.cut(start + n)
            if n:
                left -= n * lines.grant(key, run)
                delivery, room, hand.room = delivery + n, room - n, hand.room - n
                counts[hand.member] = counts.get(hand.member, 0) + n
                seqs += run
                if wish.jetray_supervised:
                    supervised += run
                keys += (name,) * n
                members += (hand.member,) * n
            elif pull.left_bytes < wish.max_bytes:
                staged.appendleft(key)
            else:
                lines.queue.append(key)  # it fits no such pull, and must not block those that do
            if full or not hand.room:
                outlet.hand_out(pull, hands.pop(member).lot, too_large=full)
        staged.extendleft(reversed(unread))
        for hand in hands.values():
            outlet.hand_out(hand.pull, hand.lot, too_large=False)
        if seqs:
            self._record(seqs, keys, members)
        if supervised:
            tenure.record(steps.Supervise(BitMap64(supervised)))

    def _record(self, seqs: list[int], keys: list[bytes], members: list[str]) -> None:
        tenure, state, lines = self._tenure, self._tenure.state, self._verdicts.lines
        granted, bodies = BitMap64(seqs), self._bodies.by_seq
        again = granted & (state.pending | self._replaying if self._replaying else state.pending)
        lines.seqs -= granted
        skipped = between(lines.seqs, state.cursor, granted.max())
        keyless = keys.count(b"")
        if keyless and again:
            keyless = sum(not key and seq not in again for seq, key in zip(seqs, keys, strict=True))
        tenure.record(steps.Grant(seqs, keys, members, tenure.clock_ns, skipped, keyless))
        self._verdicts.leases.retimed(again)
        size_bytes = sum([len(bodies.pop(seq)[3]) for seq in seqs])
        tenure.outbox.size_bytes += size_bytes
        self._typical_bytes, self._dealt = size_bytes // len(seqs), len(seqs)


def _marked(block: bytes, marks: bytes) -> bytes:
    """With the group's headers, which a publisher cannot forge."""
    if not block:
        return marks and b"NATS/1.0\r\n%b\r\n" % marks
    if b"Jetray-" in block:
        block = headers.without(block, _OURS.__contains__)
    if not marks:
        return block
    return b"%b\r\n%b\r\n" % (block.rstrip(b"\r\n") or headers.VERSION, marks)
