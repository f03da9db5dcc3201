"""The consumers of a stream, as its log has them, and the messages that they keep alive.

An interest stream holds a message while some consumer's filters match it, and it is above that
consumer's cursor or among its unfinished ones. When many may have lost their last consumer at
once, the leader sweeps them out, a slice an entry.
"""

from collections.abc import Iterable

from msgspec import Struct, field, msgpack

from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.consumer_api import ConsumerConfig, dead_letters_would_loop
from jetray.protocol.subjects import matches
from jetray.roaring import BitMap64
from jetray.stream.limits import FEW_CONSUMERS
from jetray.stream.state import entries
from jetray.stream.state.contents import StreamContents
from jetray.stream.state.entries import PutConsumer
from jetray.stream.state.subjects.filters import FilterIndex
from jetray.wire.bitmaps import above, between, pack, unpack
from jetray.wire.consumer_feed import ConsumerDefinition, LogPosition


class RegisteredConsumer(Struct):
    """A consumer's definition, and which messages it still needs from an interest stream."""

    put: PutConsumer
    start_seq: int  # for the policies that look back, the first after the consumer's creation
    cursor: int
    unfinished: BitMap64 = field(default_factory=BitMap64)
    version: LogPosition = (0, 0)


class _SavedConsumer(Struct):
    """The stored form of a `RegisteredConsumer`."""

    put: PutConsumer = field(name="put")
    start_seq: int = field(name="start_seq")
    cursor: int = field(name="cursor")
    unfinished: bytes = field(name="unfinished", default=b"")
    version: LogPosition = field(name="version", default=(0, 0))


class _Checkpoint(Struct):
    consumers: list[_SavedConsumer] = field(name="members", default_factory=list)
    created: int = field(name="created", default=0)
    changes: int = field(name="changes", default=0)
    epoch: int = field(name="epoch", default=0)
    epoch_seq: int = field(name="epoch_seq", default=0)
    retention: str = field(name="retention", default="limits")
    unswept: tuple[int, int] | None = field(name="unswept", default=None)


class ConsumerRegistry:
    """The replicated list of a stream's consumers, and what an interest stream keeps for each."""

    def __init__(self, contents: StreamContents) -> None:
        self.consumers: dict[str, RegisteredConsumer] = {}  # by Raft group
        self.raft_groups: dict[str, str] = {}  # by name
        self.index = FilterIndex()
        self.created = 0  # how many consumers there have ever been
        self.changes = 0  # how often the set of consumers that meta places has changed
        self.epoch = 0
        self.epoch_seq = 0  # the last sequence that came through into this epoch
        self.retention = "limits"
        self.unswept: tuple[int, int] | None = None  # above the first sequence, up to the second
        self._contents = contents

    def save(self) -> bytes:
        counts = self.created, self.changes, self.epoch, self.epoch_seq
        consumers = [
            _SavedConsumer(
                each.put, each.start_seq, each.cursor, pack(each.unfinished), each.version
            )
            for each in self.consumers.values()
        ]
        return msgpack.encode(_Checkpoint(consumers, *counts, self.retention, self.unswept))

    def load(self, data: bytes) -> None:
        saved = msgpack.decode(data, type=_Checkpoint)
        self.created, self.changes = saved.created, saved.changes
        self.epoch, self.epoch_seq = saved.epoch, saved.epoch_seq
        self.retention, self.unswept = saved.retention, saved.unswept
        for each in saved.consumers:
            progress = each.cursor, unpack(each.unfinished), each.version
            self._add(RegisteredConsumer(each.put, each.start_seq, *progress))

    def definition(self, raft_group: str) -> ConsumerDefinition:
        consumer = self.consumers[raft_group]
        put = consumer.put
        loops = dead_letters_would_loop(put.config, self._contents.config)
        own = put.config, put.created_ns, consumer.start_seq
        of_stream = self.retention, self.epoch, self.epoch_seq
        staged = put.config.has_state and self._contents.spec.staged
        return ConsumerDefinition(*own, *of_stream, put.resume, loops, staged)

    def apply(self, command: entries.RegistryCommand) -> None:
        if isinstance(command, entries.RemoveAckedMessages):
            self._contents.remove(unpack(command.seqs))
        elif isinstance(command, entries.AdvanceConsumerBy):
            self._advance_by(command)
        elif isinstance(command, entries.AdvanceConsumer):
            self._advance(command)
        elif isinstance(command, PutConsumer):
            self._put(command)
        elif isinstance(command, entries.DropConsumer):
            self._drop(command.raft_group)
        elif isinstance(command, entries.Sweep):
            self._sweep(command.low, command.high)
        else:
            self._begin_epoch(command.epoch)

    def on_configured(self) -> None:
        """Follow a change of the stream's retention."""
        if self.retention == self._contents.config.retention:
            return
        self.retention, self.unswept = self._contents.config.retention, None
        for each in self.consumers.values():
            # What it last reported may predate a reset. It needs everything until it reports again.
            each.cursor = min(each.cursor, _first_cursor(each.put.config, each.start_seq))
        self._sweep_later(0, self._contents.last_seq)

    def has_consumer(self, subject: bytes) -> bool:
        """Whether an interest stream stores a message on this subject."""
        return any(
            matches(text, subject)
            for raft_group in self.index.candidates([subject])
            for text in self.consumers[raft_group].put.config.filters or [b">"]
        )

    def remove_unneeded(self, seqs: BitMap64) -> None:
        """Remove the messages among `seqs` that no consumer of an interest stream needs."""
        contents = self._contents
        rest = seqs & contents.live
        raft_groups: Iterable[str] = self.consumers
        if len(self.consumers) > FEW_CONSUMERS:
            raft_groups = self.index.candidates(contents.messages.meta(rest).subjects)
        for consumer in map(self.consumers.__getitem__, raft_groups):
            if not rest:
                return
            owed = above(rest, consumer.cursor) | (rest & consumer.unfinished)
            if owed:
                rest -= contents.select(consumer.put.config.filters, owed)
        contents.remove(rest)

    def _add(self, consumer: RegisteredConsumer) -> None:
        put = consumer.put
        self.consumers[put.raft_group] = consumer
        self.raft_groups[put.config.name] = put.raft_group
        self.index.add(put.raft_group, put.config.filters)

    def _put(self, put: PutConsumer) -> None:
        consumer = self.consumers.get(put.raft_group)
        if consumer is None:
            if put.config.name in self.raft_groups:  # a forced recovery has lost its deletion
                self._drop(self.raft_groups[put.config.name])
            self.created += 1
            self.changes += not put.host
            self._add(self._new_consumer(put))
            return
        old, consumer.put = consumer.put.config, put
        self.changes += not put.host and old.num_replicas != put.config.num_replicas
        if old.filters != put.config.filters:
            self.index.remove(put.raft_group, old.filters)
            self.index.add(put.raft_group, put.config.filters)
            self._sweep_later(0, self._contents.last_seq)

    def _new_consumer(self, put: PutConsumer) -> RegisteredConsumer:
        start_seq, resume = self._start_of(put.config), put.resume
        if resume is None:
            return RegisteredConsumer(put, start_seq, _first_cursor(put.config, start_seq))
        unfinished = BitMap64([*resume.pending, *resume.exhausted])
        return RegisteredConsumer(put, min(start_seq, resume.cursor + 1), resume.cursor, unfinished)

    def _start_of(self, config: ConsumerConfig) -> int:
        contents = self._contents
        if config.deliver_policy in ("all", "by_start_sequence"):
            return max(contents.first_seq, config.opt_start_seq)
        if config.opt_start_time is not None:
            found = contents.messages.seq_at_time(parse_time(config.opt_start_time))
            return found or contents.last_seq + 1
        return contents.last_seq + 1

    def _drop(self, raft_group: str) -> None:
        put = self.consumers.pop(raft_group).put
        del self.raft_groups[put.config.name]
        self.index.remove(raft_group, put.config.filters)
        self.changes += not put.host
        self._sweep_later(0, self._contents.last_seq)

    def _advance(self, advance: entries.AdvanceConsumer) -> None:
        consumer = self.consumers.get(advance.raft_group)
        if consumer is None or advance.version < consumer.version:
            return
        old, consumer.unfinished = consumer.unfinished, unpack(advance.unfinished)
        self._move_cursor(consumer, advance, old - consumer.unfinished)

    def _advance_by(self, advance: entries.AdvanceConsumerBy) -> None:
        consumer = self.consumers.get(advance.raft_group)
        if consumer is None or advance.since != consumer.version:
            return
        finished = unpack(advance.finished) & consumer.unfinished
        consumer.unfinished -= finished
        consumer.unfinished |= unpack(advance.unfinished)
        self._move_cursor(consumer, advance, finished)

    def _move_cursor(
        self,
        consumer: RegisteredConsumer,
        advance: entries.AdvanceConsumer | entries.AdvanceConsumerBy,
        finished: BitMap64,
    ) -> None:
        """Remove what nobody needs of `finished`, and of the messages that the cursor passes."""
        passed = between(self._contents.live, consumer.cursor, advance.cursor)
        finished |= passed - consumer.unfinished
        consumer.version, consumer.cursor = advance.version, advance.cursor
        if len(finished) > advance.max_messages:
            self._sweep_later(finished.min() - 1, finished.max())
        elif self.retention == "interest":
            self.remove_unneeded(finished)

    def _sweep_later(self, low: int, high: int) -> None:
        if self.retention == "interest" and self._contents.count:
            first, last = self.unswept or (low, high)
            self.unswept = min(first, low), max(last, high)

    def _sweep(self, low: int, high: int) -> None:
        if self.unswept is None:
            return
        self.remove_unneeded(between(self._contents.live, low, high))
        first, last = self.unswept
        if low <= first:
            self.unswept = None if high >= last else (max(first, high), last)

    def _begin_epoch(self, epoch: int) -> None:
        """Start an epoch, in which the sequences above the last are reused for other messages."""
        self.epoch, self.epoch_seq = epoch, self._contents.last_seq
        for consumer in self.consumers.values():
            consumer.start_seq = min(consumer.start_seq, self.epoch_seq + 1)
            consumer.cursor = min(consumer.cursor, self.epoch_seq)


def _first_cursor(config: ConsumerConfig, start_seq: int) -> int:
    return 0 if config.starts_with_last else start_seq - 1
