"""Stages messages that come from a source or a mirror's origin.

The stream's own limits apply to them. Their publishers' `Nats-Expected-*` and `Nats-Batch-*`
headers were judged at the origin, and are dropped.
"""

import re
from collections.abc import Sequence
from functools import partial

from msgspec.structs import astuple, replace

from jetray.protocol import headers, source_header
from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_sources import StreamSource
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, RetryLater, Sliced, Wait
from jetray.stream.sources.former_sources import FormerSource, already_copied, renamer
from jetray.stream.sources.rollups import SourceRollups
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write, single_write
from jetray.stream.write.write_meta import copied_rollups, needs_parsing
from jetray.wire.batch import StoredBatch
from jetray.wire.sources import SourceCursor

Staged = tuple[int, ApiError | None]  # how many messages are dealt with, and what stops the next

_DROPPED_BY_MIRRORS = re.compile(rb"\r\nNats-(?:Expected-|Batch-)[^\r]*")
_DROPPED_BY_SOURCES = re.compile(rb"\r\nNats-(?:Expected-|Batch-|Stream-Source)[^\r]*")
_BLANK = {headers.build([]): b""}  # a block that has nothing left to say is absent


class SourceIngest:
    """Rewrites the subjects and headers of fetched messages, and takes them through admission."""

    def __init__(self, stream: StreamContext, admission: Admission) -> None:
        self._replica, self._contents = stream.replica, stream.contents
        self._admission, self._writer = admission, admission.writer
        self._rollups = SourceRollups(stream.state, admission.writer)
        # How another jetray's headers name this stream.
        self._identity = source_header.remote_identity(format_time(stream.contents.spec.created_ns))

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
        try:
            self._admission.check_message(b"", b"")  # whether the stream takes any message now
        except ApiError as refusal:
            return 0, refusal
        renamed = renamer(source, self._replica.random)
        subjects = list(map(renamed, batch.subjects)) if renamed else batch.subjects
        copied = already_copied(formers, start, batch, subjects, self._replica.random)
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
        """Stage a batch under new subjects, by column if no message needs a closer look."""
        config, blocks, joined = self._contents.config, batch.headers, b"".join(batch.headers)
        subjects = self._admission.transformed(subjects)
        if config.mirror:
            blocks = _without(_DROPPED_BY_MIRRORS, blocks, joined)
            batch = replace(batch, subjects=subjects, headers=blocks)
            return (yield from self._stage_mirrored(batch))
        if hdr.STREAM_SOURCE in joined:
            blocks = list(map(source_header.keep_remote_hop, blocks))
        blocks = _without(_DROPPED_BY_SOURCES, blocks, joined)
        blocks = source_header.with_source(source, identity, batch.seqs, batch.subjects, blocks)
        batch, own = replace(batch, subjects=subjects, headers=blocks), self._identity
        may_cycle = own.encode() in joined or (source.remote and identity == own)
        if may_cycle or needs_parsing(config, joined) or not self._admission.all_fit(batch):
            return (yield from self._one_by_one(source, batch))
        self._writer.stage(batch)
        self._writer.set_last_id(hdr.message_id(blocks[-1]))
        return len(subjects), None

    def _stage_mirrored(self, batch: StoredBatch) -> Sliced[Staged]:
        """Stage as many of the first messages as fit the mirror's limits, or say why none does."""
        config, admission = self._contents.config, self._admission
        limited = config.max_msgs > 0 or config.max_bytes > 0 or config.discard_new_per_subject
        if config.discard == "new" and limited:
            yield Wait.APPLIED  # `PendingWrites` does not count a mirror's messages
        while not (fits := admission.all_fit(batch)) and len(batch.seqs) > 1:
            batch = StoredBatch(*(column[: len(column) // 2] for column in astuple(batch)))
        if not fits:  # a single message, which may yet make room by its rollup
            try:
                admission.check_message(batch.headers[0], batch.payloads[0])
                hdrs = hdr.parse_nats_headers(batch.headers[0])
                admission.discard_new.check(batch, copied_rollups(config, batch.subjects[0], hdrs))
            except ApiError as error:
                return 0, error
            except RetryLater:
                return 0, None
        self._writer.stage_mirrored(batch)
        return len(batch.seqs), None

    def _one_by_one(self, source: StreamSource, batch: StoredBatch) -> Sliced[Staged]:
        """Admit sourced messages singly, and stop early where one would have to wait.

        Only the first may wait: a draft must carry its source's cursor, so cannot be proposed from
        here.
        """
        at, config = 0, self._contents.config
        while at < min(len(batch.seqs), self._contents.slice_size):
            subject, block, payload = batch.subjects[at], batch.headers[at], batch.payloads[at]
            write = single_write(subject, block, payload)
            try:
                self._check_no_cycle(subject, block)
                self._admission.check_message(block, payload)
                rolls_up_all = b"" in copied_rollups(config, subject, write.parsed[0])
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
        write.headers[0] = headers.without(write.headers[0], hdr.ROLLUP.__eq__)
        del write.parsed[0][hdr.ROLLUP]

    def _check_no_cycle(self, subject: bytes, block: bytes) -> None:
        name, own = self._contents.config.name, self._identity
        if own.encode() in block and source_header.was_sourced_from(block, name, subject, own):
            raise errors.STREAM_GENERAL(
                f"detected cycle: a message of stream {name} has come back through another server;"
                " filter the sources so that it cannot"
            )


def _without(unwanted: re.Pattern[bytes], blocks: list[bytes], joined: bytes) -> list[bytes]:
    if not unwanted.search(joined):
        return blocks
    return [_BLANK.get(rest, rest) for rest in map(partial(unwanted.sub, b""), blocks)]
