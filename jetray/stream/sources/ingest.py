"""Stages messages that come from a source or a mirror's origin.

The stream's own limits apply to them. Their publishers' `Nats-Expected-*` and `Nats-Batch-*`
headers were judged at the origin, and are dropped.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from msgspec.structs import astuple, replace

from jetray.protocol import headers, source_header
from jetray.protocol import publish_headers as m
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_sources import StreamSource
from jetray.replica.machine import ReplicaContext
from jetray.stream.jobs import Job, RetryLater, Sliced, Wait
from jetray.stream.sources.former_sources import FormerSource, already_copied, renamer
from jetray.stream.sources.mirrored_schedules import add_mirrored_schedules
from jetray.stream.sources.rollups import SourceRollups
from jetray.stream.state.entries import SkipSequences
from jetray.stream.state.filters import SubjectFilter
from jetray.stream.state.state import StreamState
from jetray.stream.write.admission import Admission
from jetray.stream.write.discard_new import check_discard_new
from jetray.stream.write.incoming import Write
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.write_meta import add_id_and_timers
from jetray.stream.write.writer import StreamWriter
from jetray.wire.batch import StoredBatch
from jetray.wire.sources import SourceCursor

Staged = tuple[int, ApiError | None]  # how many messages are dealt with, and what stops the next

_DROPPED_BY_MIRRORS = re.compile(rb"\r\nNats-(?:Expected-|Batch-)[^\r]*")
_DROPPED_BY_SOURCES = re.compile(rb"\r\nNats-(?:Expected-|Batch-|Stream-Source)[^\r]*")
_BLANK = {headers.build([]): b""}  # a block that has nothing left to say is absent


class SourceIngest:
    """Rewrites the subjects and headers of fetched messages, and takes them through admission."""

    def __init__(
        self,
        replica: ReplicaContext,
        state: StreamState,
        pending: PendingWrites,
        admission: Admission,
        writer: StreamWriter,
    ) -> None:
        self._replica = replica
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
        self._writer.propose_command(SkipSequences(last_seq))
        self._pending.last_seq = last_seq

    def stage(
        self,
        source: StreamSource,
        start: SourceCursor,
        batch: StoredBatch,
        formers: Sequence[FormerSource],
    ) -> Sliced[Staged]:
        """Add as many of the messages to the draft as the stream's own config lets in."""
        if not batch.seqs:
            return 0, None
        config, random = self._contents.config, self._replica.random
        if config.sealed or self._replica.disk_full:
            return 0, errors.STREAM_SEALED() if config.sealed else errors.INSUFFICIENT_RESOURCES()
        renamed = renamer(source, random)
        subjects = list(map(renamed, batch.subjects)) if renamed else batch.subjects
        copied = already_copied(formers, start, batch, subjects, random)
        if not copied:
            return (yield from self._stage(source, start.identity, batch, subjects))
        new = [at for at in range(len(subjects)) if at not in copied]
        if new:
            rest = StoredBatch(*([column[at] for at in new] for column in astuple(batch)))
            names = [subjects[at] for at in new]
            count, error = yield from self._stage(source, start.identity, rest, names)
            if count < len(new):
                return new[count], error
        return len(subjects), None

    def _stage(
        self, source: StreamSource, identity: str, batch: StoredBatch, subjects: list[bytes]
    ) -> Sliced[Staged]:
        subjects = self._admission.transformed(subjects)
        blocks, joined = batch.headers, b"".join(batch.headers)
        if self._contents.config.mirror:
            blocks = _without(_DROPPED_BY_MIRRORS, blocks, joined)
            count, error = yield from self._mirror_room(subjects, blocks, batch.payloads)
            if count:
                columns = astuple(replace(batch, subjects=subjects, headers=blocks))
                fitting = StoredBatch(*(column[:count] for column in columns))
                self._mirror(fitting, self._needs_parsing(joined))
                if m.SCHEDULE in joined:  # which also begins the names of a firing's headers
                    add_mirrored_schedules(
                        self._writer.meta, self._state, fitting, self._replica.now.wall_ns
                    )
            return count, error
        if m.STREAM_SOURCE in joined:
            blocks = list(map(source_header.keep_remote_hop, blocks))
        blocks = _without(_DROPPED_BY_SOURCES, blocks, joined)
        blocks = source_header.with_source(source, identity, batch, blocks)
        returning = self._identity.encode() in joined or (
            source.remote and identity == self._identity
        )
        if (
            returning
            or self._needs_parsing(joined)
            or not self._all_pass(subjects, blocks, batch.payloads)
        ):
            return (yield from self._one_by_one(source, subjects, blocks, batch.payloads))
        self._writer.stage(subjects, blocks, batch.payloads)
        self._note_last_id(blocks[-1])
        return len(subjects), None

    def _note_last_id(self, block: bytes) -> None:
        if last_id := m.parse_nats_headers(block).get(m.MESSAGE_ID):
            self._pending.last_id = self._writer.meta.last_id = last_id

    def _needs_parsing(self, joined_headers: bytes) -> bool:
        """Whether any of the headers may mean something to this stream, so each must be parsed."""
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
            size_bytes = contents.size_of_new(subjects, blocks, payloads)
            try:
                check_discard_new(contents, self._pending, subjects, size_bytes, ())
            except (ApiError, RetryLater):
                return False
        return self._admission.all_pass_check(blocks, payloads)

    def _mirror_room(
        self, subjects: list[bytes], blocks: list[bytes], payloads: list[bytes]
    ) -> Sliced[Staged]:
        """Return how many of the first messages fit the mirror's limits, and why if none does."""
        contents, config = self._contents, self._contents.config
        limited = config.max_msgs > 0 or config.max_bytes > 0 or config.discard_new_per_subject
        if config.discard == "new" and limited:
            yield Wait.APPLIED  # `Pending` does not count a mirror's messages in flight
        count = len(subjects)
        while count and not self._all_pass(subjects[:count], blocks[:count], payloads[:count]):
            count //= 2
        if count:
            return count, None
        try:
            self._admission.check_message(blocks[0], payloads[0])
            size_bytes = contents.size_of_new(subjects[:1], blocks[:1], payloads[:1])
            rollups = self._admission.copied_rollups(subjects[0], m.parse_nats_headers(blocks[0]))
            check_discard_new(contents, self._pending, subjects[:1], size_bytes, rollups)
        except ApiError as error:
            return 0, error
        except RetryLater:
            return 0, None
        return 1, None

    def _mirror(self, batch: StoredBatch, marked: bool) -> None:
        times, subjects, blocks = batch.times, batch.subjects, batch.headers
        if times[0] < self._pending.last_time_ns or times != sorted(times):
            times = list(accumulate(times, max, initial=self._pending.last_time_ns))[1:]
        self._writer.stage_numbered(batch.seqs, times, subjects, blocks, batch.payloads)
        config, wall_ns = self._contents.config, self._replica.now.wall_ns
        rows = zip(batch.seqs, times, subjects, blocks, strict=True)
        for seq, time_ns, subject, block in rows if marked else ():
            hdrs, meta = m.parse_nats_headers(block), self._writer.meta
            add_id_and_timers(meta, config, hdrs, seq, time_ns, wall_ns)
            for text in self._admission.copied_rollups(subject, hdrs):
                (meta.rollups if SubjectFilter(text).literal else meta.wildcard_rollups).append(
                    (seq, text)
                )
        self._note_last_id(blocks[-1])

    def _one_by_one(
        self,
        source: StreamSource,
        subjects: list[bytes],
        blocks: list[bytes],
        payloads: list[bytes],
    ) -> Sliced[Staged]:
        """Admit sourced messages singly, and stop early where one would have to wait.

        Only the first may wait: a draft must carry its source's cursor, so cannot be proposed from
        here.
        """
        at = 0
        while at < min(len(subjects), self._contents.slice_size):
            hdrs = m.parse_nats_headers(blocks[at])
            write = Write([subjects[at]], [blocks[at]], [payloads[at]], {0: hdrs})
            try:
                self._check_no_cycle(subjects[at], blocks[at])
                self._admission.check_message(blocks[at], payloads[at])
                rolls_up_all = b"" in self._admission.copied_rollups(subjects[at], hdrs)
                if rolls_up_all and self._rollups.has_other_inputs(source):
                    if at:
                        break
                    yield from self._roll_up_source(source, write)
                self._admission.admit_copy(write)
            except ApiError as error:
                return at, error
            except RetryLater:
                if at:
                    break
                yield Wait.APPLIED
            else:
                at += 1
        return at, None

    def _roll_up_source(self, source: StreamSource, write: Write) -> Job:
        """Remove this source's earlier messages, and drop the rollup header.

        Otherwise a stream that copies this one would take the header to mean every message.
        """
        if not self._admission.is_duplicate_copy(write):
            yield from self._rollups.remove_messages_of(source)
        write.headers[0] = headers.without(write.headers[0], m.ROLLUP.__eq__)
        del write.parsed[0][m.ROLLUP]

    def _check_no_cycle(self, subject: bytes, block: bytes) -> None:
        name, identity = self._contents.config.name, self._identity
        if identity.encode() in block and source_header.was_sourced_from(
            block, name, subject, identity
        ):
            raise errors.STREAM_GENERAL(
                f"detected cycle: a message of stream {name} has come back through another server;"
                " filter the sources so that it cannot"
            )


def _without(unwanted: re.Pattern[bytes], blocks: list[bytes], joined: bytes) -> list[bytes]:
    if not unwanted.search(joined):
        return blocks
    return [_BLANK.get(rest, rest) for rest in map(partial(unwanted.sub, b""), blocks)]
