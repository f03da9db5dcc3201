"""A backup's archive: the stream's state, its consumers, its messages, and an end mark.

Before the end mark come the records of any groups with state: see `group_records.py`. An archive is
untrusted input. The reader bounds every size, and checks each batch before yielding it.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator
from itertools import repeat
from operator import lt
from typing import Annotated, Any, TypeVar

from msgspec import DecodeError, Meta, Struct, field, json
from msgspec.structs import astuple, replace

from jetray.backup.format import limits
from jetray.backup.format.compression import BadBackup, Decompressor, ExtensionBlock, compress
from jetray.backup.format.group_records import (
    ArchivedKeyedState,
    Count,
    GroupRecords,
    RecordsReader,
)
from jetray.backup.format.limits import ENTRY_BYTES, HEAD_BYTES, LARGEST_SEQ, NAME_BYTES
from jetray.backup.format.loops import join_entries, join_stored_entries, walk_entries
from jetray.protocol.api.api_json import NO_TIME
from jetray.protocol.api.group_api import ERROR_BYTES
from jetray.protocol.api.stream_api import Predecessor
from jetray.protocol.publish_headers import MAX_HEADER_BYTES
from jetray.protocol.subjects import is_valid_filter
from jetray.store.format.records import RECORD_HEADER_BYTES
from jetray.store.format.run import decode_head, locate_bodies
from jetray.wire.batch import StoredBatch
from jetray.wire.sources import SourceCursor

T = TypeVar("T")

END_MARK = compress(bytes(5))

_MAGIC = b"NATSARC1"
_STATE = b"state.json"
_CONSUMER = b"consumers/"
_OLD_FORMAT = (
    "it has the format of nats-server before 2.15: restore it into nats-server 2.15 or later,"
    " and back the stream up from there"
)


class ArchivedStreamState(Struct, omit_defaults=True):
    """A stream's counts and sequences at the moment of the backup: the entry `state.json`."""

    messages: Count = field(name="messages", default=0)
    size_bytes: Count = field(default=0, name="bytes")
    first_seq: Count = field(name="first_seq", default=0)
    first_ts: str = field(name="first_ts", default=NO_TIME)
    last_seq: Count = field(name="last_seq", default=0)
    last_ts: str = field(name="last_ts", default=NO_TIME)
    consumer_count: Count = field(name="consumer_count", default=0)
    # From a server that was asked to leave out the older messages: a bitmap of the live ones.
    jetray_omitted: bytes | None = field(name="jetray_omitted", default=None)
    # Whether `messages` is exact. nats-server's count is from before it reads the messages.
    jetray_exact: bool = field(name="jetray_exact", default=False)
    # How far each source had come. Messages show that only while they remain.
    jetray_source_cursors: dict[str, SourceCursor] = field(name="jetray_places", default={})
    # The streams that a restore of this backup continues: any earlier ones, and then its own.
    jetray_predecessors: tuple[Predecessor, ...] = field(name="jetray_predecessors", default=())

    @property
    def fingerprint(self) -> str:
        """A hash that tells this backup from those of other streams, and of other moments."""
        extent = self.messages, self.first_seq, self.first_ts, self.last_seq, self.last_ts
        return hashlib.sha256(json.encode([extent, self.jetray_predecessors])).hexdigest()[:32]


class SequencePair(Struct):
    """A consumer's position, as a consumer sequence and a stream sequence."""

    consumer_seq: Count = field(name="consumer_seq", default=0)
    stream_seq: Count = field(name="stream_seq", default=0)


class PendingDelivery(Struct):
    """A delivery that awaits its ack: its consumer sequence, and when it was sent."""

    sequence: Count = field(name="Sequence", default=0)
    timestamp: int = field(name="Timestamp", default=0)


class ParkedKey(Struct, omit_defaults=True):
    """A message group's parked key, why it was parked, and the last error that a nak gave."""

    key: bytes = field(name="key")
    reason: bytes = field(name="reason")
    error: Annotated[str, Meta(max_length=ERROR_BYTES)] = field(name="error", default="")


class ArchivedConsumerState(Struct, omit_defaults=True):
    """A consumer's delivery state, as nats-server writes it. The maps are by stream sequence."""

    delivered: SequencePair = field(name="delivered")
    ack_floor: SequencePair = field(name="ack_floor")
    pending: dict[Count, PendingDelivery] | None = field(name="pending", default=None)
    # Deliveries after the first.
    redelivered: dict[Count, Count] | None = field(name="redelivered", default=None)
    # The pending messages at which a message group's key is parked.
    jetray_parked: dict[Count, ParkedKey] | None = field(name="jetray_parked", default=None)
    jetray_keyed: ArchivedKeyedState | None = field(name="jetray_keyed", default=None)


class ArchivedConsumer(Struct):
    """A consumer's config and state: the entry `consumers/NAME`."""

    config: dict[str, Any] = field(name="config")
    state: ArchivedConsumerState = field(name="state")


class ArchiveHead(Struct):
    """The part of an archive before the messages: the stream's state, and its consumers."""

    state: ArchivedStreamState
    consumers: dict[str, ArchivedConsumer]

    @property
    def keyed_states(self) -> dict[str, ArchivedKeyedState]:
        """What it says of the values and outputs of each group with state."""
        found = ((name, each.state.jetray_keyed) for name, each in self.consumers.items())
        return {name: keyed for name, keyed in found if keyed is not None}

    @property
    def targets(self) -> list[str]:
        """The streams to which the groups with state have sent outputs."""
        return sorted({stream for keyed in self.keyed_states.values() for stream in keyed.outputs})


def encode_head(head: ArchiveHead, time_ns: int) -> bytes:
    state = replace(head.state, consumer_count=len(head.consumers))
    names = [_STATE, *(_CONSUMER + name.encode() for name in head.consumers)]
    bodies = [json.encode(each) for each in (state, *head.consumers.values())]
    count = len(names)
    entries = join_entries([0] * count, [time_ns] * count, names, [b""] * count, bodies)
    return compress(_MAGIC + entries)


def encode_batch(batch: StoredBatch) -> bytes:
    return compress(join_entries(*batch.columns))


def encode_record(record: bytes, first_seq: int) -> tuple[bytes, int]:
    """Encode the messages of a store's record from `first_seq` on, and return the last sequence.

    The result is that of `encode_batch`. This avoids an object for each header and payload.
    """
    head = decode_head(memoryview(record)[RECORD_HEADER_BYTES:])
    header_sizes, at = locate_bodies(record, RECORD_HEADER_BYTES)
    start = bisect_left(head.seqs, first_seq)
    columns = list(head.seqs[start:]), list(head.times[start:]), head.subjects[start:]
    sizes, at = (header_sizes[start:], head.sizes[start:]), at + sum(head.sizes[:start])
    return compress(join_stored_entries(*columns, *sizes, record, at)), head.seqs[-1]


def _positions_are_possible(state: ArchivedStreamState) -> bool:
    cursors = state.jetray_source_cursors.values()
    counts = [number for cursor in cursors for number in (cursor.seq, cursor.epoch)]
    counts += [each.last_seq for each in state.jetray_predecessors]
    others = [each for cursor in cursors for each in astuple(cursor) if isinstance(each, int)]
    fit_64_bits = all(-(2**63) <= each < 2**64 for each in others)
    return fit_64_bits and all(0 <= each <= LARGEST_SEQ for each in counts)


class ArchiveReader:
    """Decodes and checks an archive that arrives in chunks, one block or message at a time."""

    def __init__(self) -> None:
        self.head: ArchiveHead | None = None  # set once it is whole
        self.messages = 0
        self._decompressor = Decompressor()
        self._pieces: list[bytes] = []
        self._missing_bytes = len(_MAGIC)
        self._begun = False
        self._partial_head: ArchiveHead | None = None
        self._head_bytes = 0
        self._last_seq = 0
        self._subjects: set[bytes] = set()  # of the last batch, so already checked
        self._ended = False
        self._records: RecordsReader | None = None  # set once the messages are over

    def feed(self, chunk: bytes) -> Iterator[StoredBatch]:
        """Yield the messages that a chunk completes. Raises `BadBackup`.

        An empty batch marks the end of the head. Groups' records are only checked.
        """
        return (part for part in self.parts(chunk) if isinstance(part, StoredBatch))

    def parts(self, chunk: bytes) -> Iterator[StoredBatch | GroupRecords]:
        """Like `feed`, but yield the records of groups with state too. They follow the messages."""
        for block in self._decompressor.feed(chunk):
            if isinstance(block, ExtensionBlock):
                if self._missing_bytes <= 0:
                    yield from self._entries(b"".join(self._pieces))
                yield from self._group_records(block)
                continue
            self._pieces.append(block)
            self._missing_bytes -= len(block)
            if self._missing_bytes <= -limits.RUN_BYTES:  # small blocks would make short runs
                yield from self._entries(b"".join(self._pieces))
        if self._missing_bytes <= 0:
            yield from self._entries(b"".join(self._pieces))

    def finish(self, elsewhere: int = 0, skipped_groups: tuple[str, ...] = ()) -> None:
        """Raise `BadBackup` unless the archive was complete.

        `elsewhere` counts the messages that an increment leaves to its base. `skipped_groups` may
        lack their records.
        """
        if self.head is None or not self._ended or self._decompressor.unfinished:
            raise self._error("it is cut short")
        state, count = self.head.state, self.messages + elsewhere
        if state.jetray_exact and count != state.messages:
            raise self._error(f"it has {count} of its {state.messages} messages")
        (self._records or RecordsReader(self.head.keyed_states)).finish(skipped_groups)

    def _group_records(self, block: bytes) -> Iterator[GroupRecords]:
        if self.head is None or self._ended:
            raise self._error("a group's values are out of place")
        self._records = self._records or RecordsReader(self.head.keyed_states)
        try:
            yield from self._records.feed(block)
        except BadBackup as error:
            raise self._error(str(error)) from None

    def _entries(self, data: bytes) -> Iterator[StoredBatch]:
        at = needed = 0
        if not self._begun:
            if not data.startswith(_MAGIC):
                old = data.startswith(b"meta.")
                raise BadBackup(_OLD_FORMAT if old else "it is not a JetStream backup")
            self._begun, at = True, len(_MAGIC)
        while needed <= len(data):
            if self._ended and at < len(data):
                raise self._error("there is more after its end mark")
            batch = StoredBatch([], [], [], [], [])
            columns, most = batch.columns, limits.RUN_MESSAGES if self.head else 1
            try:
                at, needed = walk_entries(data, at, most, NAME_BYTES, ENTRY_BYTES, columns)
            except ValueError as error:
                self._last_seq = max([self._last_seq, *batch.seqs])
                raise self._error(str(error)) from None
            if batch.seqs and self.head is None:
                self._add_head_entry(batch.subjects[0], batch.payloads[0])
                if self.head is not None:
                    yield StoredBatch([], [], [], [], [])
            elif batch.seqs and self.head is not None:
                last = batch.seqs.index(0) if 0 in batch.seqs else -1
                if not any(column[last] for column in columns):
                    if last < len(batch.seqs) - 1:
                        raise self._error("there is more after its end mark")
                    self._ended = True
                    for column in columns:
                        column.pop()
                if batch.seqs:
                    self._check(batch, self.head.state)
                    yield batch
        if self._ended and at < len(data):
            raise self._error("there is more after its end mark")
        self._pieces, self._missing_bytes = [data[at:]], needed - len(data)

    def _add_head_entry(self, name: bytes, body: bytes) -> None:
        self._head_bytes += len(name) + len(body)
        if self._head_bytes > HEAD_BYTES:
            raise self._error(f"its consumers take over {HEAD_BYTES} bytes")
        if self._partial_head is None:
            if name != _STATE:
                raise self._error("it does not begin with the stream's state")
            state = self._decode(body, ArchivedStreamState, "the stream's state")
            if state.last_seq > LARGEST_SEQ or state.first_seq > state.last_seq + 1:
                raise self._error("the stream's state has impossible sequences")
            if not _positions_are_possible(state):
                raise self._error("the stream's state has an impossible position in a stream")
            self._partial_head = ArchiveHead(state, {})
        else:
            consumer = name.removeprefix(_CONSUMER).decode(errors="replace")
            if not name.startswith(_CONSUMER) or consumer in self._partial_head.consumers:
                raise self._error("it has fewer consumers than its state says")
            decoded = self._decode(body, ArchivedConsumer, f"consumer {consumer!r}")
            self._partial_head.consumers[consumer] = decoded
        if len(self._partial_head.consumers) == self._partial_head.state.consumer_count:
            self.head = self._partial_head

    def _decode(self, body: bytes, kind: type[T], what: str) -> T:
        try:
            return json.decode(body, type=kind)
        except (DecodeError, UnicodeError, RecursionError) as error:
            raise self._error(f"{what} is unreadable: {error}") from None

    def _check(self, batch: StoredBatch, state: ArchivedStreamState) -> None:
        seqs = batch.seqs
        if self._records is not None:
            raise self._error("a message follows a group's values")
        if not all(map(lt, [self._last_seq, *seqs], seqs)) or seqs[-1] > state.last_seq:
            raise self._error("a sequence is out of order")
        if min(batch.times) < 0 or max(batch.times) > limits.LATEST_NS:
            raise self._error("a message is dated before 1970 or after 2116")
        known, self._subjects = self._subjects, set(batch.subjects)
        if not all(map(is_valid_filter, self._subjects - known)):
            raise self._error("a message has an invalid subject")
        blocks = list(filter(None, batch.headers))
        if not all(map(bytes.startswith, blocks, repeat(b"NATS/1.0"))):
            raise self._error("a message has invalid headers")
        if max(map(len, blocks), default=0) > MAX_HEADER_BYTES:
            raise self._error(f"a message has over {MAX_HEADER_BYTES} bytes of headers")
        self._last_seq = seqs[-1]
        self.messages += len(seqs)

    def _error(self, what: str) -> BadBackup:
        after = f", after sequence {self._last_seq}" if self._last_seq else ""
        return BadBackup(f"{what}, at byte {self._decompressor.offset}{after}")
