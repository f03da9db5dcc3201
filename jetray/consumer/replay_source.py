"""Reads the bodies of a consumer's replays from their dead letters, and deletes finished ones.

Each request goes through a gateway to the leader of the stream that holds the dead letters, and
is repeated until it is answered.
"""

from collections.abc import Callable
from itertools import takewhile

from msgspec import Struct, msgpack
from pyroaring import BitMap64

from jetray.consumer import limits, steps
from jetray.consumer.recall import Recall, Shelf
from jetray.consumer.tenure import Tenure
from jetray.protocol import dead_letters, headers
from jetray.protocol.traffic import Forward
from jetray.store.messages import Batch
from jetray.stream.feed_letters import DeadLettersDone, DeleteDeadLetters, ReadDeadLetters


class _Request(Struct):
    stream: str
    letter: ReadDeadLetters | DeleteDeadLetters
    began_s: float
    shelf: Shelf | None = None  # of a read
    originals: dict[int, int] = {}  # of a read: the sequences, by those of their dead letters
    retry_s: float = 0.0
    attempts: int = 0


class ReplaySource:
    def __init__(self, tenure: Tenure, lose: Callable[[BitMap64], None]) -> None:
        """`lose` gets the replays whose dead letters are gone."""
        self._tenure = tenure
        self._port = tenure.port
        self._replays = tenure.state.replays
        self._lose = lose
        self._open: dict[int, _Request] = {}
        self._number = 0

    @property
    def problem(self) -> str:
        """Why replays cannot be read. While there is one, other messages go ahead of them."""
        for request in self._open.values():
            if request.shelf is not None and self._port.now.mono_s >= _stalled_s(request):
                return f"stream {request.stream}, which holds the dead letters, does not answer"
        return ""

    def start_over(self) -> None:
        self._open.clear()

    def fetch(self, recall: Recall, count: int) -> None:
        if (seqs := recall.unread(count)) and not self.fetching(recall):
            self.ask(recall, seqs)

    def fetching(self, shelf: Shelf) -> bool:
        return any(request.shelf is shelf for request in self._open.values())

    def ask(self, shelf: Shelf, seqs: list[int]) -> None:
        """The shelf gets the first of them, as many as fit one answer."""
        by_seq = self._replays.by_seq
        stream = by_seq[seqs[0]].stream
        seqs = list(takewhile(lambda seq: by_seq[seq].stream == stream, seqs))
        copies = [by_seq[seq].copies[0] for seq in seqs]
        letter = ReadDeadLetters(self._next_number(), copies, limits.FETCH_BYTES)
        originals = {copy[0]: seq for copy, seq in zip(copies, seqs, strict=True)}
        self._open[letter.number] = _Request(stream, letter, self._now_s, shelf, originals)

    def receive(self, done: DeadLettersDone) -> None:
        request = self._open.pop(done.number, None)
        if request is None:
            return
        if request.shelf is None:
            self._tenure.record(steps.DeadLettersDeleted(request.stream, request.letter.copies))
            return
        originals = self._still_wanted(request)
        self._lose(BitMap64([originals[seq] for seq in done.gone if seq in originals]))
        found, batch = done.batch, Batch([], [], [], [], [])
        for seq, block, payload in zip(found.seqs, found.headers, found.payloads, strict=True):
            if seq in originals:
                batch.seqs.append(originals[seq])
                batch.times.append(self._replays.by_seq[originals[seq]].time_ns)
                batch.subjects.append(headers.lookup(block, dead_letters.SUBJECT) or b"")
                batch.headers.append(dead_letters.replayed(block))
                batch.payloads.append(payload)
        request.shelf.stock(batch)

    def flush(self) -> None:
        if self._replays.finished:
            self._delete_finished()
        for number, request in list(self._open.items()) if self._open else ():
            if self._now_s >= request.retry_s:
                if request.shelf is not None and not self._still_wanted(request):
                    del self._open[number]
                    self._port.wake(self._now_s)
                    continue
                self._send(request)
            self._port.wake(request.retry_s)
            if self._now_s < _stalled_s(request):
                self._port.wake(_stalled_s(request))

    @property
    def _now_s(self) -> float:
        return self._port.now.mono_s

    def _next_number(self) -> int:
        """They start at random, so that no answer to an earlier leader's request is taken."""
        self._number = (self._number or self._port.random.getrandbits(48)) + 1
        return self._number

    def _still_wanted(self, request: _Request) -> dict[int, int]:
        by_seq = self._replays.by_seq
        return {
            copy[0]: seq
            for copy in request.letter.copies
            if (seq := request.originals[copy[0]]) in by_seq and copy in by_seq[seq].copies
        }

    def _delete_finished(self) -> None:
        """Only those whose end has committed: a new leader would need the others again."""
        busy = {request.stream for request in self._open.values() if request.shelf is None}
        for stream, copies in self._replays.finished.items():
            if stream in busy:
                continue
            committed = set(self._tenure.committed.replays.finished.get(stream, ()))
            first = copies[: limits.DEAD_LETTERS_IN_FLIGHT]
            if ready := list(filter(committed.__contains__, first)):
                letter = DeleteDeadLetters(self._next_number(), ready)
                self._open[letter.number] = _Request(stream, letter, self._now_s)

    def _send(self, request: _Request) -> None:
        if gateways := self._port.gateways():
            data = msgpack.encode(request.letter)
            forward = Forward(self._tenure.spec.account, request.stream, data)
            self._port.answer(gateways[request.attempts % len(gateways)], forward)
        request.attempts += 1
        pause_s = min(limits.RETRY_S * request.attempts, limits.LONGEST_RETRY_S)
        request.retry_s = self._now_s + pause_s


def _stalled_s(request: _Request) -> float:
    return request.began_s + limits.REPLAY_STALL_S
