"""The consumers of a stream, as its log has them, and the messages that they keep alive.

An interest stream holds a message while some consumer's filters match it, and it is above that
consumer's cursor or among its unfinished ones. When many may have lost their last consumer at
once, the leader sweeps them out, a slice an entry.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct, field, msgpack
from pyroaring import BitMap64

from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.consumer_api import ConsumerConfig, dead_letters_would_loop
from jetray.protocol.subjects import matches
from jetray.stream.consumers.filter_index import FilterIndex
from jetray.stream.consumers.limits import FEW_CONSUMERS
from jetray.stream.state.contents import MessageSet
from jetray.wire.bitmaps import above, between, pack, unpack
from jetray.wire.consumer_feed import ConsumerDefinition, LogPosition


class PutConsumer(Struct, array_like=True, tag=1):
    """Create or update a consumer."""

    raft_group: str = field(name="group")
    config: ConsumerConfig
    created_ns: int
    host: str  # the node whose stream actor it lives in, or "" if meta places it
    resume: RestoredConsumerState | None = None  # from a backup


class DropConsumer(Struct, array_like=True, tag=2):
    """Delete a consumer."""

    raft_group: str = field(name="group")


class RemoveAckedMessages(Struct, array_like=True, tag=3):
    """Remove messages from a WorkQueue, or the dead letters of finished replays."""

    seqs: bytes


class AdvanceConsumer(Struct, array_like=True, tag=4):
    """Record an interest consumer's progress, and remove the messages that nobody needs now."""

    raft_group: str = field(name="group")
    version: LogPosition
    cursor: int
    unfinished: bytes
    max_messages: int = field(
        name="most"
    )  # messages to look at; if there are more, a sweep follows


class Sweep(Struct, array_like=True, tag=5):
    """Remove the messages above `low`, up to `high`, that no consumer needs."""

    low: int
    high: int


class NewEpoch(Struct, array_like=True, tag=6):
    """Record that the Raft group has gone on after losing committed entries."""

    epoch: int


RegistryCommand = (
    PutConsumer | DropConsumer | RemoveAckedMessages | AdvanceConsumer | Sweep | NewEpoch
)

decode_registry_command: Callable[[bytes], RegistryCommand] = msgpack.Decoder(
    RegistryCommand
).decode


class RegisteredConsumer(Struct):
    """A consumer's definition, and which messages it still needs from an interest stream."""

    put: PutConsumer = field(name="put")
    # For the policies that look back, the first after the consumer's creation.
    start_seq: int = field(name="start_seq")
    cursor: int = field(name="cursor")
    unfinished: bytes = field(name="unfinished", default=b"")
    version: LogPosition = field(name="version", default=(0, 0))


class _Checkpoint(Struct):
    members: list[RegisteredConsumer] = field(name="members", default_factory=list)
    created: int = field(name="created", default=0)
    changes: int = field(name="changes", default=0)
    epoch: int = field(name="epoch", default=0)
    epoch_seq: int = field(name="epoch_seq", default=0)
    retention: str = field(name="retention", default="limits")
    unswept: tuple[int, int] | None = field(name="unswept", default=None)


class ConsumerRegistry:
    """The replicated list of a stream's consumers, and what an interest stream keeps for each."""

    def __init__(self, contents: MessageSet) -> None:
        self.consumers: dict[str, RegisteredConsumer] = {}  # by group
        self.raft_groups: dict[str, str] = {}  # by name
        self.index = FilterIndex()
        self.created = 0
        self.changes = 0  # to what meta has to place
        self.epoch = 0
        self.epoch_seq = 0
        self.retention = "limits"
        self.unswept: tuple[int, int] | None = None  # above the first sequence, up to the second
        self._contents = contents

    def save(self) -> bytes:
        counts = self.created, self.changes, self.epoch, self.epoch_seq
        members = list(self.consumers.values())
        return msgpack.encode(_Checkpoint(members, *counts, self.retention, self.unswept))

    def load(self, data: bytes) -> None:
        saved = msgpack.decode(data, type=_Checkpoint)
        self.created, self.changes = saved.created, saved.changes
        self.epoch, self.epoch_seq = saved.epoch, saved.epoch_seq
        self.retention, self.unswept = saved.retention, saved.unswept
        for member in saved.members:
            self._add(member)

    def definition(self, member: RegisteredConsumer) -> ConsumerDefinition:
        put, start_seq = member.put, member.start_seq
        return ConsumerDefinition(
            put.config,
            put.created_ns,
            start_seq,
            self.retention,
            self.epoch,
            self.epoch_seq,
            put.resume,
            dead_letters_would_loop(put.config, self._contents.config),
        )

    def apply(self, change: RegistryCommand) -> None:
        if isinstance(change, RemoveAckedMessages):
            self._contents.remove(unpack(change.seqs))
        elif isinstance(change, AdvanceConsumer):
            self._advance(change)
        elif isinstance(change, PutConsumer):
            self._put(change)
        elif isinstance(change, DropConsumer):
            self._drop(change.raft_group)
        elif isinstance(change, Sweep):
            self._sweep(change.low, change.high)
        else:
            self._begin_epoch(change.epoch)

    def on_configured(self) -> bool:
        """Follow a change of the stream's retention. Return whether there was one."""
        if self.retention == self._contents.config.retention:
            return False
        self.retention, self.unswept = self._contents.config.retention, None
        for member in self.consumers.values():
            # What it last reported may predate a reset. It needs everything until it reports again.
            member.cursor = min(member.cursor, _first_cursor(member.put.config, member.start_seq))
        self._sweep_later(0, self._contents.last_seq)
        return True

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
        groups: Iterable[str] = self.consumers
        if len(self.consumers) > FEW_CONSUMERS:
            groups = self.index.candidates(contents.messages.meta(rest).subjects)
        for member in map(self.consumers.__getitem__, groups):
            if not rest:
                return
            owed = above(rest, member.cursor) | (rest & unpack(member.unfinished))
            if owed:
                rest -= contents.select(member.put.config.filters, owed)
        contents.remove(rest)

    def _add(self, member: RegisteredConsumer) -> None:
        put = member.put
        self.consumers[put.raft_group], self.raft_groups[put.config.name] = member, put.raft_group
        self.index.add(put.raft_group, put.config.filters)

    def _put(self, put: PutConsumer) -> None:
        member = self.consumers.get(put.raft_group)
        if member is None:
            if put.config.name in self.raft_groups:  # a forced recovery has lost its deletion
                self._drop(self.raft_groups[put.config.name])
            self.created += 1
            self.changes += not put.host
            self._add(self._new_consumer(put))
            return
        old, member.put = member.put.config, put
        self.changes += not put.host and old.num_replicas != put.config.num_replicas
        if old.filters != put.config.filters:
            self.index.remove(put.raft_group, old.filters)
            self.index.add(put.raft_group, put.config.filters)
            self._sweep_later(0, self._contents.last_seq)

    def _new_consumer(self, put: PutConsumer) -> RegisteredConsumer:
        start_seq, resume = self._start_of(put.config), put.resume
        if resume is None:
            return RegisteredConsumer(put, start_seq, _first_cursor(put.config, start_seq))
        unfinished = pack(BitMap64([*resume.pending, *resume.exhausted]))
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

    def _advance(self, advance: AdvanceConsumer) -> None:
        member = self.consumers.get(advance.raft_group)
        if member is None or advance.version < member.version:
            return
        passed = between(self._contents.live, member.cursor, advance.cursor)
        finished = (passed | unpack(member.unfinished)) - unpack(advance.unfinished)
        member.version, member.cursor = advance.version, advance.cursor
        member.unfinished = advance.unfinished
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
        """Start an epoch, in which the sequences above the last will be reused for other messages."""
        self.epoch, self.epoch_seq = epoch, self._contents.last_seq
        for member in self.consumers.values():
            member.start_seq = min(member.start_seq, self.epoch_seq + 1)
            member.cursor = min(member.cursor, self.epoch_seq)


def _first_cursor(config: ConsumerConfig, start_seq: int) -> int:
    return 0 if config.starts_with_last else start_seq - 1
