"""Stages messages that come from another stream. Their publishers' expectations no longer count."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from msgspec.structs import astuple, replace

from jetray.protocol import errors, headers
from jetray.protocol.api_json import format_time
from jetray.protocol.errors import ApiError
from jetray.protocol.stream_sources import StreamSource
from jetray.replica.machine import Port
from jetray.store.messages import Batch
from jetray.stream import marks as m
from jetray.stream import source_header
from jetray.stream.admission import Admission
from jetray.stream.entries import Place, Skip
from jetray.stream.filters import Filter
from jetray.stream.former_sources import Former, already_copied, renamer
from jetray.stream.jobs import Job, Later, Sliced, Wait
from jetray.stream.marks import Write
from jetray.stream.mirrored_schedules import note_schedules
from jetray.stream.notes import note_stored
from jetray.stream.pending import Pending
from jetray.stream.room import check_room
from jetray.stream.source_rollups import SourceRollups
from jetray.stream.state import State
from jetray.stream.writer import Writer

Staged = tuple[int, ApiError | None]  # how many messages are dealt with, and what stops the next

_DROPPED_BY_MIRRORS = re.compile(rb"\r\nNats-(?:Expected-|Batch-)[^\r]*")
_DROPPED_BY_SOURCES = re.compile(rb"\r\nNats-(?:Expected-|Batch-|Stream-Source)[^\r]*")
_BLANK = {headers.build([]): b""}  # a block that has nothing left to say is absent


class Copying:
    def __init__(
        self, port: Port, state: State, pending: Pending, admission: Admission, writer: Writer
    ) -> None:
        self._port = port
        self._state = state
        self._contents = state.contents
        self._pending = pending
        self._admission = admission
        self._writer = writer
        self._rollups = SourceRollups(state, writer)
        # How another jetray's headers name this stream.
        self._identity = source_header.remote_identity(format_time(state.contents.spec.created_ns))

    @property
    def last_seq(self) -> int:
        return self._pending.last_seq

    def skip(self, last_seq: int) -> None:
        self._writer.command(Skip(last_seq))
        self._pending.last_seq = last_seq

    def stage(
        self, source: StreamSource, start: Place, batch: Batch, formers: Sequence[Former]
    ) -> Sliced[Staged]:
        """Add as many of the messages to the draft as the stream's own config lets in."""
        if not batch.seqs:
            return 0, None
        config, random = self._contents.config, self._port.random
        if config.sealed or self._port.full:
            return 0, errors.STREAM_SEALED() if config.sealed else errors.INSUFFICIENT_RESOURCES()
        renamed = renamer(source, random)
        subjects = list(map(renamed, batch.subjects)) if renamed else batch.subjects
        copied = already_copied(formers, start, batch, subjects, random)
        if not copied:
            return (yield from self._stage(source, start.identity, batch, subjects))
        new = [at for at in range(len(subjects)) if at not in copied]
        if new:
            rest = Batch(*([column[at] for at in new] for column in astuple(batch)))
            names = [subjects[at] for at in new]
            count, error = yield from self._stage(source, start.identity, rest, names)
            if count < len(new):
                return new[count], error
        return len(subjects), None

    def _stage(
        self, source: StreamSource, identity: str, batch: Batch, subjects: list[bytes]
    ) -> Sliced[Staged]:
        subjects = self._admission.transformed(subjects)
        blocks, joined = batch.headers, b"".join(batch.headers)
        if self._contents.config.mirror:
            blocks = _without(_DROPPED_BY_MIRRORS, blocks, joined)
            count, error = yield from self._mirror_room(subjects, blocks, batch.payloads)
            if count:
                columns = astuple(replace(batch, subjects=subjects, headers=blocks))
                fitting = Batch(*(column[:count] for column in columns))
                self._mirror(fitting, self._heeds(joined))
                if m.SCHEDULE in joined:  # which also begins the names of a firing's headers
                    note_schedules(self._writer.note, self._state, fitting, self._port.now.wall_ns)
            return count, error
        if m.STREAM_SOURCE in joined:
            blocks = list(map(source_header.keep_remote_hop, blocks))
        blocks = _without(_DROPPED_BY_SOURCES, blocks, joined)
        blocks = source_header.with_source(source, identity, batch, blocks)
        returning = self._identity.encode() in joined or (
            source.remote and identity == self._identity
        )
        if returning or self._heeds(joined) or not self._all_pass(subjects, blocks, batch.payloads):
            return (yield from self._one_by_one(source, subjects, blocks, batch.payloads))
        self._writer.stage(subjects, blocks, batch.payloads)
        self._note_last_id(blocks[-1])
        return len(subjects), None

    def _note_last_id(self, block: bytes) -> None:
        if last_id := m.read_marks(block).get(m.MESSAGE_ID):
            self._pending.last_id = self._writer.note.last_id = last_id

    def _heeds(self, joined_headers: bytes) -> bool:
        """Whether any of the headers may mean something to this stream, so each must be read."""
        config = self._contents.config
        return bool(
            config.allow_msg_counter
            or (config.allow_rollup_hdrs and m.ROLLUP in joined_headers)
            or (config.allow_msg_ttl and m.TTL in joined_headers)
            or (config.duplicate_window and m.MESSAGE_ID in joined_headers)
        )

    def _all_pass(self, subjects: list[bytes], blocks: list[bytes], payloads: list[bytes]) -> bool:
        contents = self._contents
        if contents.config.discard == "new":
            size_bytes = contents.charge_for(subjects, blocks, payloads)
            try:
                check_room(contents, self._pending, subjects, size_bytes, ())
            except (ApiError, Later):
                return False
        return self._admission.all_pass_screen(blocks, payloads)

    def _mirror_room(
        self, subjects: list[bytes], blocks: list[bytes], payloads: list[bytes]
    ) -> Sliced[Staged]:
        """How many of the first messages fit the mirror's limits, and why none does."""
        contents, config = self._contents, self._contents.config
        limited = config.max_msgs > 0 or config.max_bytes > 0 or config.discard_new_per_subject
        if config.discard == "new" and limited:
            yield Wait.SETTLE  # `Pending` does not count a mirror's messages in flight
        count = len(subjects)
        while count and not self._all_pass(subjects[:count], blocks[:count], payloads[:count]):
            count //= 2
        if count:
            return count, None
        try:
            self._admission.screen(blocks[0], payloads[0])
            size_bytes = contents.charge_for(subjects[:1], blocks[:1], payloads[:1])
            rollups = self._admission.copied_rollups(subjects[0], m.read_marks(blocks[0]))
            check_room(contents, self._pending, subjects[:1], size_bytes, rollups)
        except ApiError as error:
            return 0, error
        except Later:
            return 0, None
        return 1, None

    def _mirror(self, batch: Batch, marked: bool) -> None:
        times, subjects, blocks = batch.times, batch.subjects, batch.headers
        if times[0] < self._pending.last_time_ns or times != sorted(times):
            times = list(accumulate(times, max, initial=self._pending.last_time_ns))[1:]
        self._writer.stage_numbered(batch.seqs, times, subjects, blocks, batch.payloads)
        config, wall_ns = self._contents.config, self._port.now.wall_ns
        rows = zip(batch.seqs, times, subjects, blocks, strict=True)
        for seq, time_ns, subject, block in rows if marked else ():
            marks, note = m.read_marks(block), self._writer.note
            note_stored(note, config, marks, seq, time_ns, wall_ns)
            for text in self._admission.copied_rollups(subject, marks):
                (note.rollups if Filter(text).literal else note.sweeps).append((seq, text))
        self._note_last_id(blocks[-1])

    def _one_by_one(
        self,
        source: StreamSource,
        subjects: list[bytes],
        blocks: list[bytes],
        payloads: list[bytes],
    ) -> Sliced[Staged]:
        """It waits only at the first message: a draft must carry its place, so cannot be sent."""
        at = 0
        while at < min(len(subjects), self._contents.slice_size):
            marks = m.read_marks(blocks[at])
            write = Write([subjects[at]], [blocks[at]], [payloads[at]], {0: marks})
            try:
                self._check_no_cycle(subjects[at], blocks[at])
                self._admission.screen(blocks[at], payloads[at])
                rolls_up_all = b"" in self._admission.copied_rollups(subjects[at], marks)
                if rolls_up_all and self._rollups.has_other_inputs(source):
                    if at:
                        break
                    yield from self._roll_up_source(source, write)
                self._admission.admit_copy(write)
            except ApiError as error:
                return at, error
            except Later:
                if at:
                    break
                yield Wait.SETTLE
            else:
                at += 1
        return at, None

    def _roll_up_source(self, source: StreamSource, write: Write) -> Job:
        """The header is dropped, lest a copy of this stream take it to mean every message."""
        if not self._admission.is_duplicate_copy(write):
            yield from self._rollups.remove_messages_of(source)
        write.headers[0] = headers.without(write.headers[0], m.ROLLUP.__eq__)
        del write.marked[0][m.ROLLUP]

    def _check_no_cycle(self, subject: bytes, block: bytes) -> None:
        name, identity = self._contents.config.name, self._identity
        if identity.encode() in block and source_header.has_left(block, name, subject, identity):
            raise errors.STREAM_GENERAL(
                f"detected cycle: a message of stream {name} has come back through another server;"
                " filter the sources so that it cannot"
            )


def _without(unwanted: re.Pattern[bytes], blocks: list[bytes], joined: bytes) -> list[bytes]:
    if not unwanted.search(joined):
        return blocks
    return [_BLANK.get(rest, rest) for rest in map(partial(unwanted.sub, b""), blocks)]
