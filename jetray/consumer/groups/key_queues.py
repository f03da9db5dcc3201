"""A group's backlog: the queue of messages behind each key, and the keys whose turn it is.

All of it is derived from the leases and from the stream, and is built anew with each session. A key
is *busy* while it has pending messages, which are the front of its queue. Its replays come next,
and then its other messages. A key is ready, staged or deferred at most once: while it is in the
table and not busy, or is busy and due for a retry.
"""

from bisect import insort
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, islice

from pyroaring import BitMap64

from jetray.consumer.context import LeaderContext
from jetray.consumer.groups.key_table import KeyTable
from jetray.consumer.limits import KEYS_AT_ONCE, REMEMBERED_KEYS
from jetray.wire.batch import StoredBatch
from jetray.wire.consumer_feed import BatchForm

Key = bytes | int  # a message without a key is a line of its own, under its sequence


class KeyQueues:
    """Orders each key's messages, and keeps the keys that can be leased in a round-robin."""

    form: BatchForm = "keys"

    def __init__(self, context: LeaderContext) -> None:
        self._context = context
        self._group = group = context.state.group
        self.seqs = group.skipped.copy()  # undelivered
        self.indexed_seq = 0  # the keys are known up to this sequence
        self.table = KeyTable()
        self._keyless = BitMap64()  # those that were found to have no key, some since delivered
        self.busy_keys: dict[Key, list[int]] = {}
        self.ready_keys: deque[Key] = deque()  # their bodies are not asked for yet
        self.staged_keys: deque[Key] = deque()  # ahead of the queue; their bodies are asked for
        self.deferred_keys: list[Key] = []  # out of the queue until their dead letters can be read
        self._retrying: set[Key] = set()  # the busy keys that are in any of those three
        self._replays: dict[Key, list[int]] = {}  # undelivered, in ascending order
        self.replay_count = 0
        self._stale = 0  # sequences in the table that have gone from the stream
        self._last_members: tuple[dict[Key, str], dict[Key, str]] = {}, {}
        for seq in context.state.pending:
            self.busy_keys.setdefault(group.leases[seq][0] or seq, []).append(seq)
        self.add_replays(context.state.waiting_replays)

    @property
    def ready_count(self) -> int:
        """How many keys could be leased now."""
        most = len(self.seqs) + self.replay_count + len(self._retrying)
        return min(len(self.ready_keys) + len(self.staged_keys), most)

    @property
    def unindexed_count(self) -> int:
        """How many undelivered messages have keys that are not fetched yet."""
        return len(self.seqs) - self.seqs.rank(self.indexed_seq)

    @property
    def retrying_count(self) -> int:
        return len(self._retrying)

    @property
    def keyless_count(self) -> int:
        """How many undelivered messages have no key."""
        return self._keyless.intersection_cardinality(self.seqs)

    def idle_keys(self) -> Iterator[Key]:
        """Yield the ready keys that are not busy, in their turn."""
        return filterfalse(
            self.busy_keys.__contains__,
            chain(self.staged_keys, self.ready_keys, self.deferred_keys),
        )

    def waiting_behind(self, key: Key) -> BitMap64:
        """Return the key's undelivered messages and replays."""
        replays = BitMap64(self._replays.get(key, ()))
        if isinstance(key, bytes):
            return self.table.waiting(key, self.seqs) | replays
        return (BitMap64([key]) & self.seqs) | replays

    def add_replays(self, seqs: Iterable[int]) -> None:
        for seq in seqs:
            key = self._context.state.replays.by_seq[seq].key or seq
            insort(self._replays.setdefault(key, []), seq)
            self.replay_count += 1
            self._queue_replay_key(key)

    def discard_replays(self, seqs: BitMap64) -> None:
        by_seq = self._context.state.replays.by_seq
        for key in dict.fromkeys(by_seq[seq].key or seq for seq in seqs):
            if left := [seq for seq in self._replays.pop(key) if seq not in seqs]:
                self._replays[key] = left
        self.replay_count -= len(seqs)

    # For the source.

    @property
    def all_fetched(self) -> bool:
        return not self.seqs or self.seqs.max() <= self.indexed_seq

    def prefetch_count(self, prefetch_target: int, room_bytes: int) -> int:
        return KEYS_AT_ONCE

    def add(self, seqs: BitMap64) -> None:
        self.seqs |= seqs

    def discard(self, gone: BitMap64) -> None:
        """Remove the sequences that the stream no longer has.

        They leave the table when their keys come up, or when so many are stale that it is built
        anew.
        """
        gone = gone & self.seqs
        self.seqs -= gone
        self._stale += gone.rank(self.indexed_seq)
        if self._stale > max(len(self.seqs), KEYS_AT_ONCE):
            self.table, self.indexed_seq, self._stale = KeyTable(), 0, 0
            self.ready_keys = deque(filter(self._retrying.__contains__, self.busy_keys))
            self.staged_keys.clear()
            self.deferred_keys.clear()
            for key in self._replays:
                self._queue_replay_key(key)

    def unfetched(self, count: int) -> list[int]:
        return list(islice(self.seqs.iter_equal_or_larger(self.indexed_seq + 1), count))

    def on_fetched(self, batch: StoredBatch) -> None:
        """Index a batch that was fetched as keys: its `subjects` column holds them."""
        seqs = batch.seqs
        first = self.unfetched(1)
        if seqs and first and self.indexed_seq < seqs[0] <= first[0]:
            new = self.table.add(batch.subjects, seqs)
            self.ready_keys.extend([key for key in new if key not in self.busy_keys])
            self.indexed_seq = seqs[-1]
            if b"" in batch.subjects:
                self._keyless &= self.seqs
                self._keyless.update([key for key in new if isinstance(key, int)])

    def drop_prefetched(self) -> None:
        """Keep the keys, which cost too much to fetch again."""

    # For delivery.

    def front(self, key: Key, count: int) -> list[int]:
        """Return the next `count` messages of a ready key, at most.

        If there are none, the key is no longer ready, and the caller must not put it back.
        """
        pending = self.busy_keys.get(key)
        if pending is not None:
            run = []
            for seq in pending[:count]:
                if not self._is_due(seq):
                    break
                run.append(seq)
            if not run:
                self._retrying.discard(key)
            return run
        if self._replays and key in self._replays:
            return self._replays[key][:count]
        if isinstance(key, bytes):
            return self.table.peek(key, count, self.seqs)
        return [key] if key in self.seqs else []

    def grant(self, key: Key, run: list[int]) -> bool:
        """Make a key busy with the `run` that `front` gave. Returns True for first deliveries."""
        if key in self.busy_keys:
            self._retrying.discard(key)
            return False
        self.busy_keys[key] = run
        if self._replays and key in self._replays:
            del self._replays[key][: len(run)]
            self.replay_count -= len(run)
            if not self._replays[key]:
                del self._replays[key]
        elif isinstance(key, bytes):
            self.table.pop(key, len(run))
        return True

    def last_member(self, key: Key) -> str | None:
        """Return the member that finished the key's last message, if that is remembered."""
        newer, older = self._last_members
        return newer.get(key) or older.get(key)

    # For outcomes.

    def are_fronts(self, seqs: list[int]) -> bool:
        """Whether these pending messages include all that are ahead of them in their keys."""
        leases, busy = self._group.leases, self.busy_keys
        if len(leases) == len(busy):
            return True
        given = set(seqs)
        counts = Counter([leases[seq][0] or seq for seq in given])
        return all(given.issuperset(busy[key][:count]) for key, count in counts.items())

    def queue_retry_if_due(self, key: Key) -> None:
        """Make a busy key ready, if its first pending message is due for a retry."""
        pending = self.busy_keys.get(key)
        if pending and key not in self._retrying and self._is_due(pending[0]):
            self._retrying.add(key)
            self.ready_keys.append(key)

    def finish(self, seqs: BitMap64) -> None:
        """Take messages that are about to stop being pending off the fronts of their keys.

        A key that has no pending message left becomes ready again, if more messages wait behind it.
        """
        leases, busy, table, queue = self._group.leases, self.busy_keys, self.table, self.ready_keys
        retrying, members = self._retrying, self._last_members[0]
        still_busy = []
        for seq in seqs:
            name, member, _, _ = leases[seq]
            key = name or seq
            pending = busy[key]
            if len(pending) > 1:
                pending.remove(seq)
                still_busy.append(key)
                continue
            del busy[key]
            if retrying and key in retrying:
                retrying.discard(key)
                if name:
                    table.ensure(name)
            elif name:
                members[name] = member
                if name in table:
                    queue.append(name)
        for key in still_busy if self._group.unleased else ():
            self.queue_retry_if_due(key)
        if len(members) > REMEMBERED_KEYS:
            self._last_members = {}, members

    def _queue_replay_key(self, key: Key) -> None:
        """Put a key that has replays in the table, and make it ready unless it is so or is busy."""
        if key not in self.busy_keys and (isinstance(key, int) or key not in self.table):
            self.ready_keys.append(key)
        if isinstance(key, bytes):
            self.table.ensure(key)

    def _is_due(self, seq: int) -> bool:
        state = self._context.state
        if (
            seq not in self._group.unleased
            or seq in self._group.parked
            or seq in state.dead_lettering
        ):
            return False
        retry = state.retries[seq]
        return retry.at_ns + retry.delay_ns <= self._context.clock_ns
