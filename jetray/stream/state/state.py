"""A stream's replicated state, and how each entry changes it.

A write that spans several entries shows nothing until its last one applies, and is void if a new
leader's entry comes first. What a write evicts under the stream's limits is not logged: it follows
from this state alone, which is the same on every replica.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Final

from msgspec import Struct, field, msgpack

from jetray.roaring import BitMap64
from jetray.store.errors import UnknownFormat
from jetray.store.format.run import RunHead
from jetray.store.messages.live import LiveMessages
from jetray.stream.limits import FORMER_SOURCES, Limits
from jetray.stream.state import entries, retention
from jetray.stream.state.clock_changes import ClockChanges, LoggedChange
from jetray.stream.state.contents import Steps, StreamContents
from jetray.stream.state.dedupe import MessageIds, digest
from jetray.stream.state.entries import ClockChange, FastBatchProgress, WriteMeta
from jetray.stream.state.registry import ConsumerRegistry
from jetray.stream.state.subjects.seq_lists import unpacked
from jetray.stream.state.timers import MessageTimers, RepeatTimers
from jetray.wire.bitmaps import below, between
from jetray.wire.consumer_feed import OutputPosition
from jetray.wire.sources import SourceCursor
from jetray.wire.stream_spec import StreamSpec, decode_spec, encode_spec

_FORMAT: Final = 1
_NO_META: Final = WriteMeta()


class _Checkpoint(Struct):
    """The stored form of `StreamState`. The ids and timers are stored apart, as named parts."""

    revision: int = field(name="revision")
    spec: bytes = field(name="spec")
    last_seq: int = field(name="last_seq")
    last_time_ns: int = field(name="last_time_ns")
    skipped: bool = field(name="skipped")
    last_id: bytes = field(name="last_id")
    ids_from_ns: int = field(name="ids_from_ns")
    # The names of the parts of the ids, of the TTLs, of the delays and of the repeats.
    parts: list[list[str]] = field(name="parts")
    no_expiry: bytes = field(name="immortal")
    repeats: dict[int, int] = field(name="repeats")  # only in older checkpoints, with no such parts
    fast_batches: dict[bytes, FastBatchProgress] = field(name="flows")
    cursors: dict[str, SourceCursor] = field(name="places")
    trim_due: bool = field(name="trim_due")
    consumers: bytes = field(name="feed")
    created_revision: int = field(name="born", default=0)
    mirrored: str = field(name="mirrored", default="")
    clock_changes: list[LoggedChange] = field(name="clock_changes", default_factory=list)
    time_breaks: list[int] = field(name="time_breaks", default_factory=list)
    count: int = field(name="count", default=0)
    size_bytes: int = field(name="size_bytes", default=0)
    output_positions: dict[str, OutputPosition] = field(name="outputs", default_factory=dict)


class StreamState:
    """Holds all that is replicated: messages, consumers, message ids, timers and cursors."""

    def __init__(
        self, store: LiveMessages, spec: StreamSpec, limits: Limits, expired: Callable[[], BitMap64]
    ) -> None:
        self.contents = StreamContents(store, spec, limits.slice_size, expired, self._on_removed)
        self.registry = ConsumerRegistry(self.contents)
        self.revision = 0  # of the assignment whose config was last applied
        self.created_revision = 0  # the first such revision
        self.mirrored = ""  # the key of the origin that it mirrors, or did until it was promoted
        self.ids = MessageIds(limits.bucket_ids)
        self.ids_from_ns = 0  # a longer window does not bring back ids older than this
        self.last_id = b""  # or its digest, if it was erased before the checkpoint that was loaded
        self._erased_at_seq = 0  # the last message, if it has been erased since
        self.fast_batches: dict[bytes, FastBatchProgress] = {}
        self.cursors: dict[str, SourceCursor] = {}  # by source
        self.output_positions: dict[str, OutputPosition] = {}  # by the consumer's Raft group
        self.ttls = MessageTimers("ttl", limits.bucket_ids)
        self.no_expiry = BitMap64()
        self.delays = MessageTimers("delay", limits.bucket_ids)  # the schedules that fire once
        self.repeats = RepeatTimers(limits.bucket_ids)
        self.clock_changes = ClockChanges([])
        self.trim_due = False  # the limits have tightened, and the leader has yet to enforce them
        self.open_runs: list[tuple[int, RunHead]] = []  # of a write whose last entry is to come
        self._added: list[RunHead] = []
        self._removed: list[BitMap64] = []

    @property
    def last_time_ns(self) -> int:
        """The time that the next message must follow: the last one's, unless clocks went back."""
        contents, logged = self.contents, self.clock_changes.logged
        if logged and logged[-1].last_time_ns == contents.last_time_ns:
            return min(contents.last_time_ns, self.clock_changes.last_ns)
        return contents.last_time_ns

    def apply_run(self, index: int, head: RunHead) -> None:
        """Apply an entry of messages, then its rollups, then the stream's limits."""
        meta = entries.decode_write_meta(head.metadata) if head.metadata else _NO_META
        self.open_runs.append((index, head))
        if meta.more:
            return
        contents = self.contents
        runs, self.open_runs = self.open_runs, []
        if meta.cursors or meta.fast_batches or meta.output_positions:
            self._record_progress(meta)
        if not head.subjects:
            if meta.repeats:
                self.repeats.update(meta.repeats, contents.live)
            return
        if len(runs) > 1 or meta.first_seq:
            first_seq = meta.first_seq or head.first_seq
            runs = [run for run in runs if run[1].first_seq >= first_seq]
            if sum(len(part.subjects) for _, part in runs) != head.seqs[-1] - first_seq + 1:
                contents.skip_to(head.seqs[-1])  # a forced recovery has lost a part of the write
                return
        for index, head in runs:
            contents.add(index, head)
            self._added.append(head)
            if self.registry.retention == "interest":
                self.registry.remove_unneeded(BitMap64(head.seqs))
        if len(runs) > 1 and (meta.ids or meta.last_id):
            contents.messages.mark_shared_metadata(runs[0][1].first_seq)
        self.last_id = meta.last_id
        if meta is not _NO_META:
            self._apply_meta(meta)
        config = contents.config
        per_subject = config.max_msgs_per_subject
        if per_subject > 0 and (config.mirror or not config.discard_new_per_subject):
            for _, head in runs:
                written = map(contents.table.get, dict.fromkeys(head.subjects))
                contents.remove(retention.over_subject_limit(written, per_subject))
        if config.max_msgs > 0 or config.max_bytes > 0:
            for seqs in retention.over_stream_limits(contents):
                contents.remove(seqs)

    def apply_command(self, command: entries.Command) -> None:
        if isinstance(command, entries.RemoveMessages):
            self._purge(BitMap64.deserialize(command.seqs), command.erase, command.expired)
        elif isinstance(command, entries.EraseMessage):
            self._erase(command.seq)
        elif isinstance(command, entries.Configure):
            self._configure(command)
        elif isinstance(command, entries.Trimmed):
            self.trim_due = False
        elif isinstance(command, entries.ForgetIds):
            self.contents.messages.freed_bytes += self.ids.forget_oldest_bucket(command.upto_ns)
        elif isinstance(command, ClockChange):
            self._change_clock(command)
        else:
            self.contents.skip_to(command.last_seq, requested=True)

    def void_open_write(self) -> None:
        """Drop the entries of an unfinished write, once a new leader's first entry applies."""
        self.open_runs.clear()

    def pop_changes(self) -> tuple[list[RunHead], list[BitMap64]]:
        """Return the runs added, and the messages removed, since the last call."""
        changes, self._added, self._removed = (self._added, self._removed), [], []
        return changes

    def save(self) -> tuple[bytes, Mapping[str, Callable[[], bytes]]]:
        """Return the checkpoint, and its named parts."""
        for timers in (self.ttls, self.delays, self.repeats.timers):
            timers.compact(self.contents.live)
        contents, parts = self.contents, [each.parts() for each in self._part_owners()]
        is_erased = self.last_id and self._erased_at_seq == contents.messages.last_seq
        saved = _Checkpoint(
            self.revision,
            encode_spec(contents.spec) if self.revision else b"",
            contents.last_seq,
            contents.last_time_ns,
            contents.skipped,
            digest(self.last_id) if is_erased else self.last_id,
            self.ids_from_ns,
            list(map(list, parts)),
            (self.no_expiry & contents.live).serialize(),
            {},
            self.fast_batches,
            self.cursors,
            self.trim_due,
            self.registry.save(),
            self.created_revision,
            self.mirrored,
            clock_changes=self.clock_changes.logged,
            time_breaks=contents.messages.time_breaks,
            count=contents.count,
            size_bytes=contents.size_bytes,
            output_positions=self.output_positions,
        )
        all_parts = contents.index.saved.parts()
        for each in parts:
            all_parts |= each
        return bytes([_FORMAT]) + msgpack.encode(saved), all_parts

    def load(self, state: bytes, parts: Mapping[str, bytes]) -> Steps[None]:
        """Load a checkpoint into a new state."""
        if state[0] != _FORMAT:
            raise UnknownFormat(f"a stream has format {state[0]}, and this jetray reads {_FORMAT}")
        saved = msgpack.decode(state[1:], type=_Checkpoint)
        if saved.spec:
            self.contents.set_spec(decode_spec(saved.spec))
        self.contents.load(saved.last_seq, saved.last_time_ns, saved.skipped, saved.time_breaks)
        yield from self.contents.load_messages(parts, saved.count, saved.size_bytes)
        self.registry.load(saved.consumers)
        self.revision, self.created_revision = saved.revision, saved.created_revision
        self.last_id, self.ids_from_ns = saved.last_id, saved.ids_from_ns
        self.cursors, self.mirrored = saved.cursors, saved.mirrored
        self.output_positions = saved.output_positions
        self.trim_due, self.fast_batches = saved.trim_due, saved.fast_batches
        self.clock_changes = ClockChanges(saved.clock_changes)
        self.no_expiry = BitMap64.deserialize(saved.no_expiry)
        for owner, names in zip(self._part_owners(), saved.parts, strict=False):
            for name in filter(parts.__contains__, names):  # a forced recovery may have lost some
                owner.load(parts[name])
                yield
        self.repeats.on_loaded(self.contents.live)
        self.repeats.update(saved.repeats, self.contents.live)

    def _purge(self, seqs: BitMap64, erase: bool = False, expired: bool = False) -> None:
        """Remove messages, and have their files rewritten soon, however little that frees."""
        if seqs and not erase and self.contents.config.storage == "file":
            self.contents.messages.mark_purged(seqs, expired)
        self.contents.remove(seqs, erase)

    def _erase(self, seq: int) -> None:
        contents = self.contents
        if seq in contents.live:
            self.ids.erase(seq)
            if seq == contents.messages.last_seq:
                self._erased_at_seq = seq
            contents.remove(BitMap64([seq]), erase=True)

    def _part_owners(self) -> tuple[MessageIds | MessageTimers, ...]:
        return self.ids, self.ttls, self.delays, self.repeats.timers

    def _roll_up(self, rollups: list[tuple[int, bytes]]) -> None:
        """Remove the messages that the rollups replace, in one removal."""
        contents, replaced = self.contents, BitMap64()
        for seq, subject in rollups:
            seqs = contents.table.get(subject) if subject else contents.live
            if isinstance(seqs, BitMap64):
                replaced |= below(seqs, seq)
            else:
                replaced.update([older for older in unpacked(seqs) if older < seq])
        self._purge(replaced)

    def _change_clock(self, change: ClockChange) -> None:
        """Record a clock correction, and restart the age of the messages that it covers."""
        contents, messages, renewed = self.contents, self.contents.messages, BitMap64()
        if change.since_ns < change.time_ns:
            breaks = [seq for seq in messages.time_breaks if seq > change.after_seq]
            for start, stop in pairwise([change.after_seq + 1, *breaks, messages.last_seq + 1]):
                first = messages.seq_at_time_within(change.since_ns + 1, start, stop)
                end = messages.seq_at_time_within(change.until_ns + 1, start, stop)
                renewed |= between(contents.live, first - 1, end - 1)
        self.ttls.postpone(renewed, lambda seq: max(change.time_ns - messages.time_of(seq), 0))
        bounds = (renewed.min(), renewed.max()) if renewed else (0, 0)
        logged = LoggedChange(change, contents.last_seq, contents.last_time_ns, *bounds)
        self.clock_changes.add(logged)
        if self.ids_from_ns > change.time_ns:
            self.ids_from_ns = change.time_ns - contents.config.duplicate_window

    def _record_progress(self, meta: WriteMeta) -> None:
        """Advance the fast-ingest batches, cursors and outputs, even for a write of no messages."""
        self.cursors |= meta.cursors
        self.output_positions |= meta.output_positions
        for batch_id, progress in meta.fast_batches.items():
            if progress is None:
                self.fast_batches.pop(batch_id, None)
            else:
                self.fast_batches[batch_id] = progress

    def _apply_meta(self, meta: WriteMeta) -> None:
        """Record the ids and timers of the messages just added, and carry out their rollups."""
        live = self.contents.live
        if meta.ids:
            self.ids.add(meta.ids)
        if meta.ttls:
            self.ttls.add(meta.ttls, live)
        if meta.delays:
            self.delays.add(meta.delays, live)
        if meta.repeats:
            self.repeats.update(meta.repeats, live)
        if meta.no_expiry:
            self.no_expiry = (self.no_expiry & live) | BitMap64(meta.no_expiry)
        if meta.rollups:
            self._roll_up(meta.rollups)
        for seq, text in meta.wildcard_rollups:
            self._purge(below(self.contents.select([text]), seq))

    def _on_removed(self, seqs: BitMap64) -> None:
        """Record a removal for `pop_changes`, and drop the timers of the removed messages."""
        self._removed.append(seqs)
        self.ttls.on_removed(seqs, self.contents.live)
        self.delays.on_removed(seqs, self.contents.live)
        if self.repeats.seqs:
            self.repeats.on_removed(seqs, self.contents.live)

    def _configure(self, command: entries.Configure) -> None:
        contents, old = self.contents, self.contents.config
        contents.set_spec(decode_spec(command.spec))
        if contents.config.mirror:
            self.mirrored = contents.config.mirror.key
        if not self.revision:
            self.created_revision = command.revision
            contents.skip_to(contents.config.first_seq - 1)
        else:
            self.ids_from_ns = max(self.ids_from_ns, command.wall_ns - old.duplicate_window)
            self.trim_due |= retention.tightens(old, contents.config)
        if not contents.config.allow_batched:
            self.fast_batches.clear()
        current = {source.key for source in contents.config.origins}
        for key in [key for key in self.cursors if key not in current][:-FORMER_SOURCES]:
            del self.cursors[key]
        self.revision = command.revision
        self.registry.on_configured()
