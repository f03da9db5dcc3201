"""Turns admitted messages into entries, and sends each answer once what it rests on is committed.

Messages and answers gather in a draft, which applies whole or not at all. A refusal waits for the
draft's commit like an ack, or for a read if there is nothing to commit, so a publisher's answers
keep their order.
"""

from collections import deque
from functools import partial
from itertools import compress
from operator import add

from msgspec import Struct, json
from pyroaring import BitMap64

from jetray.protocol.errors import ApiError
from jetray.protocol.letters import Address
from jetray.protocol.numerals import rows
from jetray.protocol.traffic import Replies
from jetray.raft.entry import Kind
from jetray.replica.machine import Port
from jetray.store.run import Run, encode_run
from jetray.stream import entries
from jetray.stream.contents import Contents
from jetray.stream.entries import Command, Note
from jetray.stream.feed_registry import Registry
from jetray.stream.jobs import Job, Wait
from jetray.stream.limits import ENTRIES_AHEAD, Limits
from jetray.stream.pending import Pending
from jetray.stream.republish import Republisher

_MORE = entries.encode(Note(more=True))
_NO_IDS: dict[bytes, bytes] = {}


class _Flight(Struct, gc=False):
    index: int
    count: int
    size_bytes: int
    ids: dict[bytes, bytes]
    gateway: Address | None
    replies: Replies | None
    run: Run | None  # kept if it is to be republished


class Writer:
    def __init__(
        self, port: Port, contents: Contents, registry: Registry, pending: Pending, limits: Limits
    ) -> None:
        self._port = port
        self._contents = contents
        self._registry = registry
        self._pending = pending
        self._entry_bytes = limits.entry_bytes
        self._stream = b'"stream":' + json.encode(contents.config.name)
        self._ack_prefix = b'{%s,"seq":' % self._stream
        self._flights: deque[_Flight] = deque()
        self._run = Run(0, 0, [], [], [])
        self._republisher: Republisher | None = None
        self._note: Note | None = None
        self._size_bytes = 0
        self._reply_to: list[bytes] = []
        self._replies: list[bytes] = []

    @property
    def note(self) -> Note:
        if self._note is None:
            self._note = Note()
        return self._note

    def configured(self) -> None:
        spec = self._contents.spec
        self._republisher = (
            Republisher(spec, self._registry, self._port.random) if spec.config.republish else None
        )

    def stage(self, subjects: list[bytes], headers: list[bytes], payloads: list[bytes]) -> int:
        """Add messages to the draft, and return the first one's sequence."""
        run, pending, count = self._run, self._pending, len(subjects)
        first_seq = pending.last_seq + 1
        if not run.subjects:
            run.first_seq = first_seq
            now = self._port.now  # in doubt the later time, so that nothing expires early
            run.time_ns = max(now.wall_ns + now.doubt_ns, pending.last_time_ns + 1)
        run.subjects += subjects
        run.headers += headers
        run.payloads += payloads
        pending.subjects += subjects
        pending.last_seq += count
        pending.last_time_ns = run.time_ns + len(run.subjects) - 1
        pending.last_id = b""
        if self._contents.config.max_bytes > 0:
            size_bytes = self._contents.charge_for(subjects, headers, payloads)
            self._size_bytes += size_bytes
            pending.size_bytes += size_bytes
        return first_seq

    def stage_numbered(
        self,
        seqs: list[int],
        times: list[int],
        subjects: list[bytes],
        headers: list[bytes],
        payloads: list[bytes],
    ) -> None:
        """A whole draft of messages that keep their numbers. No other write may be judged by it."""
        pending, gapless = self._pending, seqs[-1] - seqs[0] == len(seqs) - 1
        self._run = Run(
            seqs[0], times[0], subjects, headers, payloads, b"", None if gapless else seqs, times
        )
        pending.last_seq, pending.last_time_ns, pending.last_id = seqs[-1], times[-1], b""

    def ack_each(self, replies: list[bytes], first_seq: int) -> None:
        """Plain acks for consecutive sequences, with no Python run per message."""
        seqs = range(first_seq, first_seq + len(replies))
        self._reply_to += filter(None, replies)
        self._replies += rows(self._ack_prefix, [list(compress(seqs, replies))], b"}")

    def ack(self, reply: bytes, seq: int, more_fields: bytes) -> None:
        self.reply(reply, b'{%s,"seq":%d%s}' % (self._stream, seq, more_fields))

    def refuse(self, reply: bytes, error: ApiError) -> None:
        self.reply(reply, self.refusal(error))

    def refusal(self, error: ApiError) -> bytes:
        return b'{"error":%s,%s,"seq":0}' % (json.encode(error.body), self._stream)

    def reply(self, reply: bytes, payload: bytes) -> None:
        if reply:
            self._reply_to.append(reply)
            self._replies.append(payload)

    def send(self, gateway: Address | None) -> Job:
        """Propose the draft. A large one goes an entry a turn, so that other work flows."""
        run, note, port = self._run, self._note, self._port
        replies = self._take_replies()
        if gateway and replies and self._contents.config.persist_mode == "async":
            port.answer(gateway, replies)
            replies = None
        if not run.subjects and note is None:
            if gateway and replies:
                port.read(partial(port.answer, gateway, replies))
            return
        count, size_bytes = 0 if run.times else len(run.subjects), self._size_bytes
        whole = run if self._republisher else None
        self._run, self._note, self._size_bytes = Run(0, 0, [], [], []), None, 0
        if count and sum(map(len, run.payloads)) + sum(map(len, run.headers)) > self._entry_bytes:
            note = note or Note()
            note.first_seq = run.first_seq
            *parts, run = self._split(run)
            parts.reverse()
            while parts:
                port.propose(encode_run(parts.pop()), Kind.MESSAGES)
                yield Wait.TURN if len(parts) % ENTRIES_AHEAD or not parts else Wait.SETTLE
        if note is not None:
            note.last_id = self._pending.last_id if run.subjects else b""
            run.note = entries.encode(note)
        index = port.propose(encode_run(run), Kind.MESSAGES)
        ids = note.ids if note else _NO_IDS
        self._flights.append(_Flight(index, count, size_bytes, ids, gateway, replies, whole))

    def command(self, command: Command) -> None:
        self._port.propose(entries.OWN + entries.encode(command))

    def remove(self, seqs: BitMap64) -> Job:
        """In as many entries as keep every replica's loop turns short."""
        for part in self._contents.slices(seqs):
            self.command(entries.removal(part))
            yield Wait.SETTLE

    def committed(self, index: int) -> None:
        """Just before the entry applies. Its acks need not wait: no request can come between."""
        if not self._flights or self._flights[0].index != index:
            return
        port, flight = self._port, self._flights.popleft()
        if self._republisher and flight.run:
            for gateway in port.gateways()[:1]:
                for messages in self._republisher.messages(flight.run, self._contents):
                    port.answer(gateway, messages)
        if flight.gateway and flight.replies:
            port.answer(flight.gateway, flight.replies)
            if not self._flights:
                port.push()
        self._pending.retire(flight.count, flight.size_bytes, flight.ids)

    def _take_replies(self) -> Replies | None:
        if not self._reply_to:
            return None
        replies = Replies(self._contents.spec.account, self._reply_to, self._replies)
        self._reply_to, self._replies = [], []
        return None if self._contents.config.no_ack else replies

    def _split(self, run: Run) -> list[Run]:
        starts, filled_bytes = [0], 0
        for at, size_bytes in enumerate(map(add, map(len, run.headers), map(len, run.payloads))):
            if filled_bytes and filled_bytes + size_bytes > self._entry_bytes:
                starts.append(at)
                filled_bytes = 0
            filled_bytes += size_bytes
        return [
            Run(
                run.first_seq + start,
                run.time_ns + start,
                run.subjects[start:stop],
                run.headers[start:stop],
                run.payloads[start:stop],
                _MORE,
            )
            for start, stop in zip(starts, [*starts[1:], len(run.subjects)], strict=True)
        ]
