"""Leases a group's ready keys to its members, in turn.

A key goes to the member that finished its last message, if that member is pulling and has less than
its share. A retry goes to a member other than the one that failed. Otherwise members take turns.
"""

from collections.abc import Hashable
from itertools import islice, takewhile
from typing import Final

from msgspec import Struct

from jetray.consumer import limits
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.dispatcher import DeliverySink
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.delivery.waiting import WaitingPull
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.groups.commit_handler import CommitHandler
from jetray.consumer.groups.group_headers import (
    key_line,
    well_formed,
    with_group_headers,
    with_key_headers,
)
from jetray.consumer.groups.key_queues import KeyQueues
from jetray.consumer.groups.rekeying import Rekeying
from jetray.consumer.groups.staged_bodies import StagedBodies
from jetray.consumer.outbox import DeliveryBatch
from jetray.consumer.state import commands
from jetray.consumer.state.group_state import Key
from jetray.protocol.api.dead_letters import REPLAY
from jetray.protocol.number_columns import rows
from jetray.roaring import BitMap64
from jetray.store.errors import Damaged
from jetray.wire.bitmaps import between

_SAMPLED_MEMBERS: Final = 64


class _Allocation(Struct, gc=False):
    """The messages that one member's first pull has been given so far in this loop turn."""

    pull: WaitingPull
    batch: DeliveryBatch
    room: int
    member: str


class GroupDispatcher:
    """A group's dispatcher: stages ready keys, fetches their messages, and grants the leases."""

    def __init__(self, context: LeaderContext, session: StreamSession, acks: GroupAckHandler):
        self._context = context
        self._session = session
        self._acks = acks
        self._commits = acks if isinstance(acks, CommitHandler) else None  # if the group has state
        self._group = context.state.group
        self._replaying = context.state.replays.seqs
        self._rekeying = Rekeying(context, session, acks)
        self._bodies = StagedBodies()
        self._typical_bytes = 0  # of a payload in the last grant
        self._last_granted = 0  # how many messages that had
        self._lease_batch = 1  # the longest run that members have lately asked for

    @property
    def backlog(self) -> KeyQueues:
        return self._acks.queues

    def reset_backlog(self) -> None:
        self._acks.reset_queues()

    @property
    def count(self) -> int:
        queues = self._acks.queues
        return queues.ready_count + queues.unindexed_count

    @property
    def deliverable(self) -> int:
        return min(self.count, self._room)

    def dispatch(self, sink: DeliverySink) -> None:
        """Lease the staged keys whose bodies have come, and stage the next ones."""
        assert isinstance(sink, PullSink), "a group is a pull consumer"
        queues, reader = self._acks.queues, self._acks.replay_reader
        if self._context.congested or not sink.demand:
            return
        if not self._group.rekeyed and not self._rekeying.advance():
            return
        bodies = self._bodies
        fetching = self._session.is_fetching(bodies.target)
        awaited = bodies.last_keys if fetching else 0
        fetched = bodies.by_seq and len(queues.staged_keys) > awaited
        if fetched and not self._grant_first_deliveries(sink, awaited):
            self._grant_staged(sink, awaited)
        if self._commits is not None and self._commits.values.over_turn_budget:
            self._context.schedule_next_turn()
            return
        if self._replaying and reader.is_fetching(bodies.target) and not reader.problem:
            fetching = True
        if (room := self._room) and not fetching:
            if sink.demand or not queues.staged_keys:
                queues.unstage()  # any that are left got no bodies from the last fetch
                bodies.by_seq.clear()
                self._stage(sink)
            elif self._should_read_ahead():
                self._stage(sink)
        if not room or not (queues.staged_keys or queues.ready_keys or queues.unindexed_count):
            sink.on_idle(drained=bool(room))

    @property
    def _room(self) -> int:
        """How many more leases `max_ack_pending` allows."""
        most = self._context.config.max_ack_pending
        return max(most - self._group.leased_count, 0) if most > 0 else limits.TURN_MESSAGES

    def _should_read_ahead(self) -> bool:
        """Whether to stage more keys now, so that the next pulls need not wait for a fetch."""
        queues = self._acks.queues
        if self._replaying or self._lease_batch > 1 or not queues.ready_keys:
            return False
        running_low = len(queues.staged_keys) <= 2 * self._last_granted
        return running_low and self._bodies.can_add_to(queues.staged_seqs)

    def _stage(self, sink: PullSink) -> None:
        """Stage the next ready keys, and fetch the messages at their fronts."""
        queues, reader, replaying = self._acks.queues, self._acks.replay_reader, self._replaying
        tiers = islice(sink.waiting.tiers.values(), _SAMPLED_MEMBERS)
        run_lengths = (next(iter(tier)).request.jetray_run for tier in tiers)
        self._lease_batch = max(run_lengths, default=self._lease_batch)
        most = max(4 * sink.demand, 4 * self._last_granted, limits.MIN_READ_AHEAD)
        unreadable = replaying if reader.problem else None
        fitting = limits.FETCH_BYTES // 2 // (self._typical_bytes + 1)
        most = min(most, limits.MAX_READ_AHEAD, max(fitting, limits.BATCH_MESSAGES))
        staged = len(queues.staged_keys)
        seqs = queues.stage(most, self._lease_batch, unreadable)
        if seqs:
            self._bodies.begin_fetch(len(queues.staged_keys) - staged)
        elif queues.ready_keys:
            self._context.schedule_next_turn()
        if replaying and (replays := list(filter(replaying.__contains__, seqs))):
            reader.fetch(self._bodies.target, replays)
            seqs = [seq for seq in seqs if seq not in replaying]
        if seqs:
            # Only if the bodies fit one reply can they be read in the order that is quickest.
            fit = len(seqs) * self._typical_bytes < limits.FETCH_BYTES // 2
            self._session.fetch(self._bodies.target, sorted(seqs) if fit else seqs)

    def _grant_first_deliveries(self, sink: PullSink, awaited: int) -> bool:
        """Do as `_grant_staged` does, if each lease is of one message that was never delivered.

        This avoids building the deliveries one by one. It returns False, having done nothing, for
        state, retries, replays, runs and `max_bytes`, and with more pulls than keys to lease.
        """
        context, queues, waiting = self._context, self._acks.queues, sink.waiting
        count = min(len(queues.staged_keys) - awaited, self._room, sink.demand)
        if count < waiting.count or self._lease_batch > 1 or self._replaying or self._commits:
            return False
        if any(pull.request.max_bytes or pull.request.jetray_run > 1 for pull in waiting):
            return False
        seqs = queues.staged_first_deliveries(count)
        bodies = list(filter(None, map(self._bodies.by_seq.get, seqs)))
        if len(bodies) < count:
            return False
        keys = queues.staged_keys[:count]
        names = [key if isinstance(key, bytes) else b"" for key in keys]
        times, subjects, blocks, payloads = map(list, zip(*bodies, strict=True))
        first, left = context.state.consumer_seq + 1, queues.waiting_count - 1
        consumer_seqs, lefts = (
            list(range(first, first + count)),
            list(range(left, left - count, -1)),
        )
        replies = rows(context.ack_prefix + b"1.", [seqs, consumer_seqs, times, lefts])
        blocks = with_key_headers(blocks, names)
        batch = DeliveryBatch(seqs, times, subjects, replies, blocks, payloads, True)
        if context.config.headers_only:
            batch.drop_payloads()
        members, supervised = self._share_out(sink, batch, keys)
        queues.grant_first_deliveries(count)
        self._propose_grant(seqs, names, members, supervised)
        return True

    def _share_out(
        self, sink: PullSink, batch: DeliveryBatch, keys: list[Key]
    ) -> tuple[list[str], list[int]]:
        """Deliver a batch with one message for each key, all of which the pulls have room for.

        Returns the member that got each message, and the sequences that went to supervised ones.
        """
        queues, loads, waiting = self._acks.queues, self._acks.loads, sink.waiting
        tiers, share, at = waiting.tiers, self._share(sink), 0
        allocations: dict[Hashable, tuple[WaitingPull, list[int]]] = {}
        members: list[str] = []
        supervised: list[int] = []
        while at < len(keys):
            if len(tiers) == 1:
                member = next(iter(tiers))
            else:
                member = loads.choose(waiting, queues.last_member(keys[at]), share)
            if member not in allocations:
                allocations[member] = next(iter(tiers[member])), []
            pull, places = allocations[member]
            stop = min(at + pull.left - len(places), len(keys)) if len(tiers) == 1 else at + 1
            places += range(at, stop)
            members += [str(member)] * (stop - at)
            loads.add(members[at], stop - at)
            if pull.request.jetray_supervised:
                supervised += batch.seqs[at:stop]
            if len(places) == pull.left:
                del allocations[member]
                sink.deliver(pull, _select(batch, places), too_large=False)
            at = stop
        for pull, places in allocations.values():
            sink.deliver(pull, _select(batch, places), too_large=False)
        return members, supervised

    def _share(self, sink: PullSink) -> int:
        """Return how many leases each pulling member has, if the staged keys are spread evenly."""
        grantable = min(len(self._acks.queues.staged_keys), self._room)
        return max((self._group.leased_count + grantable) // len(sink.waiting.tiers), 1)

    def _grant_staged(self, sink: PullSink, awaited: int) -> None:
        """Lease staged keys to members until the keys, the pulls or `max_ack_pending` run out.

        The last `awaited` keys stay staged, since their bodies are on the way.
        This loop runs once for each key, so it is one function, and reads its inputs into locals.
        """
        context, state, queues = self._context, self._context.state, self._acks.queues
        staged, busy, bodies = queues.staged_keys, queues.busy_keys, self._bodies.by_seq
        waiting, tiers, loads = sink.waiting, sink.waiting.tiers, self._acks.loads
        room, left, consumer_seq = self._room, queues.waiting_count, state.consumer_seq
        headers_only, replaying = context.config.headers_only, bool(self._replaying)
        share, commits, ack_subject = self._share(sink), self._commits, self._ack_subject_format()
        allocations: dict[Hashable, _Allocation] = {}
        seqs: list[int] = []
        keys: list[bytes] = []
        members: list[str] = []
        supervised: list[int] = []
        unfetched: list[Key] = []
        while len(staged) > awaited and tiers and room:
            key, run = queues.pop_staged(self._lease_batch, replaying)
            if not run or run[0] not in bodies:
                unfetched += [key] * bool(run)
                continue

            # In a group with state, find the value that the run's first message carries.
            name, state_line = key if isinstance(key, bytes) else b"", b""
            if commits is not None:
                if commits.values.over_turn_budget:
                    unfetched.append(key)
                    break
                try:
                    state_line = commits.values.header_line(name)
                except Damaged:
                    commits.defer_damaged(name)
                    continue

            # Choose the member, and cut the run to what its pull can take.
            retry = key in busy
            if len(tiers) == 1:
                member = next(iter(tiers))
            elif retry:
                member = waiting.next_tier(unwanted=self._group.member_of(run[0]))
            else:
                member = loads.choose(waiting, queues.last_member(key), share)
            allocation = allocations.get(member)
            if allocation is None:
                pull = next(iter(tiers[member]))
                batch = DeliveryBatch([], [], [], [], [], [], True)
                allocation = allocations[member] = _Allocation(pull, batch, pull.left, str(member))
            batch, pull = allocation.batch, allocation.pull
            request, start, full = pull.request, len(batch.seqs), False
            if len(run) > 1:
                run = run[: min(request.jetray_run, allocation.room, room)]
                run = list(takewhile(bodies.__contains__, run))

            # Add the run to the member's batch, with the group's headers and its ack subjects.
            header_lines = key_line(name)
            if request.jetray_run > 1:
                header_lines += b"Jetray-Lease: %d\r\n" % (consumer_seq + 1)
            if retry and run[0] in self._group.suspects:
                run, header_lines = run[:1], header_lines + b"Jetray-Suspect: true\r\n"
            if replay := replaying and run[0] in self._replaying:
                header_lines += b"%b: true\r\n" % REPLAY
            n = 0
            for seq in run:
                n += 1
                time_ns, subject, block, payload = bodies[seq]
                count = state.next_delivery_count(seq) if retry or replay else 1
                rest = left if retry else left - n
                batch.seqs.append(seq)
                batch.subjects.append(subject)
                batch.replies.append(ack_subject % (count, seq, consumer_seq + n, time_ns, rest))
                if commits is not None:
                    block = well_formed(block)
                lines = header_lines + state_line if n == 1 else header_lines
                batch.headers.append(with_group_headers(block, lines))
                batch.payloads.append(payload)
            if headers_only:
                batch.drop_payloads(start)
            if request.max_bytes:
                n = pull.reserve_bytes(batch, start, n)
                full, run = n < len(run) or not pull.left_bytes, run[:n]
                batch.truncate(start + n)

            # Lease the `n` messages that fit. If none does, the key waits for another pull.
            if n:
                left -= n * queues.grant(key, run)
                consumer_seq, room = consumer_seq + n, room - n
                allocation.room -= n
                loads.add(allocation.member, n)
                seqs += run
                if request.jetray_supervised:
                    supervised += run
                keys += (name,) * n
                members += (allocation.member,) * n
            elif pull.left_bytes < request.max_bytes:
                queues.restage([key])
            else:  # it is too large for any such pull, and must not block the keys that fit
                queues.send_to_back(key)
            if full or not allocation.room:
                sink.deliver(pull, allocations.pop(member).batch, too_large=full)
        queues.restage(unfetched)
        for allocation in allocations.values():
            sink.deliver(allocation.pull, allocation.batch, too_large=False)
        if seqs:
            self._propose_grant(seqs, keys, members, supervised)

    def _ack_subject_format(self) -> bytes:
        """Return the format of ack subjects, with a place for each of their five numbers."""
        prefix, spec = self._context.ack_prefix, self._context.spec
        if self._commits is None:
            return prefix.replace(b"%", b"%%") + b"%d.%d.%d.%d.%d"
        prefix += f"{spec.stream}.{spec.name}.".encode()
        return prefix.replace(b"%", b"%%") + b"%d.%d.%d.%d.%d." + self._commits.fence

    def _propose_grant(
        self, seqs: list[int], keys: list[bytes], members: list[str], supervised: list[int]
    ) -> None:
        context, state, queues = self._context, self._context.state, self._acks.queues
        granted, bodies = BitMap64(seqs), self._bodies.by_seq
        again = granted & (state.pending | self._replaying if self._replaying else state.pending)
        queues.remove_granted(granted)
        skipped = between(queues.seqs, state.cursor, granted.max())
        keyless = keys.count(b"")
        if keyless and again:
            keyless = sum(not key and seq not in again for seq, key in zip(seqs, keys, strict=True))
        context.propose(commands.Grant(seqs, keys, members, context.clock_ns, skipped, keyless))
        if supervised:
            context.propose(commands.Supervise(BitMap64(supervised)))
        self._acks.timers.restart(again)
        size_bytes = sum([len(bodies.pop(seq)[3]) for seq in seqs])
        context.outbox.count_payloads(size_bytes)
        self._typical_bytes, self._last_granted = size_bytes // len(seqs), len(seqs)


def _select(batch: DeliveryBatch, places: list[int]) -> DeliveryBatch:
    """Return the messages at these ascending places."""
    columns = batch.subjects, batch.replies, batch.headers, batch.payloads
    start, stop = places[0], places[-1] + 1
    if stop - start == len(places):
        subjects, replies, blocks, payloads = [column[start:stop] for column in columns]
    else:
        subjects, replies, blocks, payloads = [[column[at] for at in places] for column in columns]
    seqs = [batch.seqs[at] for at in places]
    return DeliveryBatch(seqs, [], subjects, replies, blocks, payloads, True)
