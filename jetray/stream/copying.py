"""Stages messages that come from another stream. Their publishers' expectations no longer count."""

import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate

from jetray.protocol import errors, headers
from jetray.protocol.errors import ApiError
from jetray.protocol.stream_sources import StreamSource
from jetray.protocol.transforms import Transform
from jetray.replica.machine import Port
from jetray.store.messages import Batch
from jetray.stream import marks as m
from jetray.stream.entries import Skip
from jetray.stream.filters import Filter
from jetray.stream.jobs import Later, Sliced, Wait
from jetray.stream.marks import Write
from jetray.stream.notes import note_stored
from jetray.stream.pending import Pending
from jetray.stream.publishing import Publishing
from jetray.stream.room import check_room
from jetray.stream.state import State
from jetray.stream.writer import Writer

_DROPPED_BY_MIRRORS = re.compile(rb"\r\nNats-(?:Expected-|Batch-)[^\r]*")
_DROPPED_BY_SOURCES = re.compile(rb"\r\nNats-(?:Expected-|Batch-|Stream-Source)[^\r]*")
_BLANK = {headers.build([]): b""}  # a block that has nothing left to say is absent


class Copying:
    def __init__(
        self, port: Port, state: State, pending: Pending, publishing: Publishing, writer: Writer
    ) -> None:
        self._port = port
        self._contents = state.contents
        self._pending = pending
        self._publishing = publishing
        self._admission = publishing.admission
        self._writer = writer

    @property
    def last_seq(self) -> int:
        return self._pending.last_seq

    def skip(self, last_seq: int) -> None:
        self._writer.command(Skip(last_seq))
        self._pending.last_seq = last_seq

    def stage(
        self, source: StreamSource, identity: str, batch: Batch
    ) -> Sliced[tuple[int, ApiError | None]]:
        """How many of the messages are dealt with, and what stops the next. It leaves a draft."""
        if not batch.seqs:
            return 0, None
        config = self._contents.config
        if config.sealed or self._port.full:
            return 0, errors.STREAM_SEALED() if config.sealed else errors.INSUFFICIENT_RESOURCES()
        subjects = self._publishing.transformed(self._renamed(source, batch.subjects))
        blocks, joined = batch.headers, b"".join(batch.headers)
        unwanted = _DROPPED_BY_MIRRORS if config.mirror else _DROPPED_BY_SOURCES
        if unwanted.search(joined):
            blocks = [_BLANK.get(rest, rest) for rest in map(partial(unwanted.sub, b""), blocks)]
        marked = self._heeds(joined)
        if config.mirror:
            self._mirror(batch, subjects, blocks, marked)
        else:
            blocks = _with_origin(source, identity, batch, blocks)
            if marked or not self._all_pass(subjects, blocks, batch.payloads):
                return (yield from self._one_by_one(subjects, blocks, batch.payloads))
            self._writer.stage(subjects, blocks, batch.payloads)
        if last_id := m.read_marks(blocks[-1]).get(m.MESSAGE_ID):
            self._pending.last_id = self._writer.note.last_id = last_id
        return len(subjects), None

    def _heeds(self, joined_headers: bytes) -> bool:
        """Whether any of the headers may mean something to this stream, so each must be read."""
        config = self._contents.config
        return bool(
            config.allow_msg_counter
            or m.ROLLUP in joined_headers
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

    def _renamed(self, source: StreamSource, subjects: list[bytes]) -> list[bytes]:
        rules = [rule for rule in source.subject_transforms if rule.dest]
        transforms = [Transform(rule.src, rule.dest, self._port.random) for rule in rules]

        def renamed(subject: bytes) -> bytes:
            return next(filter(None, (each.apply(subject) for each in transforms)), subject)

        if not transforms:
            return subjects
        by_chance = any("random" in rule.dest.lower() for rule in rules)
        return list(map(renamed if by_chance else cache(renamed), subjects))

    def _mirror(
        self, batch: Batch, subjects: list[bytes], blocks: list[bytes], marked: bool
    ) -> None:
        times = batch.times
        if times[0] < self._pending.last_time_ns or times != sorted(times):
            times = list(accumulate(times, max, initial=self._pending.last_time_ns))[1:]
        self._writer.stage_numbered(batch.seqs, times, subjects, blocks, batch.payloads)
        config, wall_ns = self._contents.config, self._port.now.wall_ns
        rows = zip(batch.seqs, times, subjects, blocks, strict=True)
        for seq, time_ns, subject, block in rows if marked else ():
            marks, note = m.read_marks(block), self._writer.note
            note_stored(note, config, marks, seq, time_ns, wall_ns)
            if (kind := marks.get(m.ROLLUP, b"").lower()) in (b"sub", b"all"):
                text = subject if kind == b"sub" else b""
                (note.rollups if Filter(text).literal else note.sweeps).append((seq, text))

    def _one_by_one(
        self, subjects: list[bytes], blocks: list[bytes], payloads: list[bytes]
    ) -> Sliced[tuple[int, ApiError | None]]:
        at = 0
        while at < min(len(subjects), self._contents.slice_size):
            write = Write(
                [subjects[at]], [blocks[at]], [payloads[at]], {0: m.read_marks(blocks[at])}
            )
            try:
                self._admission.screen(blocks[at], payloads[at])
                self._admission.admit_copy(write)
            except ApiError as error:
                return at, error
            except Later:
                if at:
                    break  # the draft must carry its place, so it cannot be sent from here
                yield Wait.SETTLE
            else:
                at += 1
        return at, None


def _with_origin(
    source: StreamSource, identity: str, batch: Batch, blocks: Sequence[bytes]
) -> list[bytes]:
    name, _, rules = source.key.encode().replace(b"%", b"%%").partition(b" ")
    line = b"%b: %b %%d %b %%b %b\r\n\r\n" % (m.STREAM_SOURCE, name, rules, identity.encode())
    template = b"%b\r\n" + line
    heads = [block.rstrip(b"\r\n") or headers.VERSION for block in blocks]
    return list(map(template.__mod__, zip(heads, batch.seqs, batch.subjects, strict=True)))
