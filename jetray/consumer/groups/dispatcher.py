"""Leases a group's ready keys to its members, in turn.

A key goes to the member that finished its last message, if that member is pulling and has less than
its share. A retry goes to a member other than the one that failed. Otherwise members take turns.
"""

from collections.abc import Hashable
from itertools import islice

from msgspec import Struct
from pyroaring import BitMap64

from jetray.consumer import limits
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.dispatcher import DeliverySink, reply_prefix
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.delivery.waiting import WaitingPull
from jetray.consumer.feed.redelivery_queue import Body
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.groups.key_queues import Key
from jetray.consumer.groups.member_loads import next_in_turn
from jetray.consumer.groups.rekeying import Rekeying
from jetray.consumer.outbox import DeliveryBatch
from jetray.consumer.state import commands
from jetray.protocol import headers
from jetray.protocol.api.dead_letters import REPLAY
from jetray.protocol.api.group_api import quote_key
from jetray.wire.batch import StoredBatch
from jetray.wire.bitmaps import between
from jetray.wire.consumer_feed import BatchForm

_SAMPLED_MEMBERS = 64
_GROUP_HEADERS = (b"Jetray-Key", b"Jetray-Lease", b"Jetray-Suspect", REPLAY)


class _Allocation(Struct, gc=False):
    """The messages that one member's first pull has been given so far in this loop turn."""

    pull: WaitingPull
    batch: DeliveryBatch
    room: int
    member: str


class _Bodies:
    """The fetched bodies of the staged keys' next messages."""

    form: BatchForm = "bodies"

    def __init__(self) -> None:
        self.by_seq: dict[int, Body] = {}

    def on_fetched(self, batch: StoredBatch) -> None:
        bodies = zip(batch.times, batch.subjects, batch.headers, batch.payloads, strict=True)
        self.by_seq.update(zip(batch.seqs, bodies, strict=True))


class GroupDispatcher:
    """A group's dispatcher: stages ready keys, fetches their messages, and grants the leases."""

    def __init__(
        self, context: LeaderContext, session: StreamSession, ack_handler: GroupAckHandler
    ) -> None:
        self._context = context
        self._session = session
        self._ack_handler = ack_handler
        self._group = context.state.group
        self._reply = reply_prefix(context.spec).replace(b"%", b"%%") + b"%d.%d.%d.%d.%d"
        self._replaying = context.state.replays.seqs
        self._rekeying = Rekeying(context, session, ack_handler)
        self._bodies = _Bodies()
        self._fronts: dict[Key, list[int]] = {}  # of the staged keys, as they were then
        self._typical_bytes = 0
        self._last_granted = 0  # messages, the last time
        self._lease_batch = 1  # the longest that members have lately asked for

    @property
    def count(self) -> int:
        queues = self._ack_handler.queues
        return queues.ready_count + queues.unindexed_count

    @property
    def deliverable(self) -> int:
        return min(self.count, self._room)

    def dispatch(self, sink: DeliverySink) -> None:
        """Lease the staged keys whose bodies have come, and stage the next ones."""
        assert isinstance(sink, PullSink), "a group is a pull consumer"
        queues = self._ack_handler.queues
        if self._context.congested or not sink.demand:
            return
        if not self._group.rekeyed and not self._rekeying.advance():
            return
        if self._bodies.by_seq:
            self._grant_staged(sink)
        replay_reader = self._ack_handler.replay_reader
        wanting = sink.demand or not queues.staged_keys
        if (
            self._replaying
            and replay_reader.is_fetching(self._bodies)
            and not replay_reader.problem
        ):
            wanting = False
        if wanting and self._room and not self._session.is_fetching(self._bodies):
            self._stage(sink)
        if not self._room or not (
            queues.staged_keys or queues.ready_keys or queues.unindexed_count
        ):
            sink.on_idle(drained=bool(self._room))

    @property
    def _room(self) -> int:
        """How many more leases `max_ack_pending` allows."""
        most = self._context.config.max_ack_pending
        return max(most - self._group.leased_count, 0) if most > 0 else limits.TURN_MESSAGES

    def _stage(self, sink: PullSink) -> None:
        """Stage the next ready keys, and fetch the messages at their fronts.

        Keys that are still staged did not get their bodies from the last fetch, so they go first.
        """
        queues = self._ack_handler.queues
        queue, staged, front = queues.ready_keys, queues.staged_keys, queues.front
        queue.extendleft(reversed(staged))
        staged.clear()
        firsts = (
            next(iter(tier)) for tier in islice(sink.waiting.tiers.values(), _SAMPLED_MEMBERS)
        )
        self._lease_batch = max(
            (pull.request.jetray_run for pull in firsts), default=self._lease_batch
        )
        most = min(
            max(4 * sink.demand, 4 * self._last_granted, limits.MIN_READ_AHEAD),
            limits.BATCH_MESSAGES,
        )
        wanted: list[int] = []
        fronts = self._fronts = {}
        unreadable = self._replaying if self._ack_handler.replay_reader.problem else ()
        for _ in range(min(len(queue), most)):
            key = queue.popleft()
            run = front(key, self._lease_batch)
            if unreadable and run and run[0] in unreadable:
                queues.deferred_keys.append(key)
            elif run:
                staged.append(key)
                fronts[key] = run
                wanted += run
                if len(wanted) >= most:
                    break
        self._bodies.by_seq = {}
        if self._replaying and (replays := list(filter(self._replaying.__contains__, wanted))):
            self._ack_handler.replay_reader.fetch(self._bodies, replays)
            wanted = [seq for seq in wanted if seq not in self._replaying]
            if not wanted:
                return
        if wanted:
            # Only if the bodies fit one answer can they be read in the order that is quickest.
            fit = len(wanted) * self._typical_bytes < limits.FETCH_BYTES // 2
            self._session.fetch(self._bodies, sorted(wanted) if fit else wanted)
        elif queue:
            self._context.replica.schedule_tick(self._context.replica.now.mono_s)

    def _grant_staged(self, sink: PullSink) -> None:
        """Lease staged keys to members until the keys, the pulls or `max_ack_pending` run out."""
        context, state, queues = self._context, self._context.state, self._ack_handler.queues
        staged, bodies, tiers = queues.staged_keys, self._bodies.by_seq, sink.waiting.tiers
        room, left, delivery = (
            self._room,
            len(queues.seqs) + queues.replay_count,
            state.consumer_seq,
        )
        hands: dict[Hashable, _Allocation] = {}
        seqs: list[int] = []
        keys: list[bytes] = []
        members: list[str] = []
        supervised: list[int] = []
        unread: list[Key] = []
        fronts, busy, waiting, reply = self._fronts, queues.busy_keys, queues.seqs, self._reply
        headers_only, replaying = context.config.headers_only, bool(self._replaying)
        loads, counts = self._ack_handler.loads, self._ack_handler.loads.counts
        share = max((self._group.leased_count + min(len(staged), room)) // len(tiers), 1)
        while staged and tiers and room:
            key = staged.popleft()
            run, retry = fronts.pop(key, None), key in busy
            if retry or replaying or not run or len(run) > 1 or run[0] not in waiting:
                run = queues.front(key, self._lease_batch)
            if not run or run[0] not in bodies:
                unread += [key] * bool(run)
                continue
            if len(tiers) == 1:
                member = next(iter(tiers))
            elif retry:
                member = next_in_turn(tiers, self._group.leases[run[0]][1])
            else:
                member = loads.choose(tiers, queues.last_member(key), share)
            allocation = hands.get(member)
            if allocation is None:
                pull = next(iter(tiers[member]))
                batch = DeliveryBatch([], [], [], [], [], [], True)
                allocation = hands[member] = _Allocation(pull, batch, pull.left, str(member))
            batch, pull = allocation.batch, allocation.pull
            request, start, full = pull.request, len(batch.seqs), False
            if len(run) > 1:
                run = run[: min(request.jetray_run, allocation.room, room)]
                run = run[: next((n for n, seq in enumerate(run) if seq not in bodies), None)]
            name = key if isinstance(key, bytes) else b""
            marks = b"Jetray-Key: %b\r\n" % quote_key(name) if name else b""
            if request.jetray_run > 1:
                marks += b"Jetray-Lease: %d\r\n" % (delivery + 1)
            if retry and run[0] in self._group.suspects:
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
                batch.seqs.append(seq)
                batch.subjects.append(subject)
                batch.replies.append(reply % (count, seq, delivery + n, time_ns, rest))
                batch.headers.append(_with_group_headers(block, marks))
                batch.payloads.append(payload)
            if headers_only:
                batch.drop_payloads(start)
            if request.max_bytes:
                n = sink.reserve_bytes(pull, batch, start, n)
                full, run = n < len(run) or not pull.left_bytes, run[:n]
                batch.truncate(start + n)
            if n:
                left -= n * queues.grant(key, run)
                delivery, room, allocation.room = delivery + n, room - n, allocation.room - n
                counts[allocation.member] = counts.get(allocation.member, 0) + n
                seqs += run
                if request.jetray_supervised:
                    supervised += run
                keys += (name,) * n
                members += (allocation.member,) * n
            elif pull.left_bytes < request.max_bytes:
                staged.appendleft(key)
            else:
                queues.ready_keys.append(
                    key
                )  # it fits no such pull, and must not block those that do
            if full or not allocation.room:
                sink.deliver(pull, hands.pop(member).batch, too_large=full)
        staged.extendleft(reversed(unread))
        for allocation in hands.values():
            sink.deliver(allocation.pull, allocation.batch, too_large=False)
        if seqs:
            self._propose_grant(seqs, keys, members)
        if supervised:
            context.propose(commands.Supervise(BitMap64(supervised)))

    def _propose_grant(self, seqs: list[int], keys: list[bytes], members: list[str]) -> None:
        context, state, queues = self._context, self._context.state, self._ack_handler.queues
        granted, bodies = BitMap64(seqs), self._bodies.by_seq
        again = granted & (state.pending | self._replaying if self._replaying else state.pending)
        queues.seqs -= granted
        skipped = between(queues.seqs, state.cursor, granted.max())
        keyless = keys.count(b"")
        if keyless and again:
            keyless = sum(not key and seq not in again for seq, key in zip(seqs, keys, strict=True))
        context.propose(commands.Grant(seqs, keys, members, context.clock_ns, skipped, keyless))
        self._ack_handler.timers.restart(again)
        size_bytes = sum([len(bodies.pop(seq)[3]) for seq in seqs])
        context.outbox.size_bytes += size_bytes
        self._typical_bytes, self._last_granted = size_bytes // len(seqs), len(seqs)


def _with_group_headers(block: bytes, marks: bytes) -> bytes:
    """Return the header block with the group's own headers, which a publisher cannot forge."""
    if not block:
        return marks and b"NATS/1.0\r\n%b\r\n" % marks
    if b"Jetray-" in block:
        block = headers.without(block, _GROUP_HEADERS.__contains__)
    if not marks:
        return block
    return b"%b\r\n%b\r\n" % (block.rstrip(b"\r\n") or headers.VERSION, marks)
