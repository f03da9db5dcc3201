"""Stores the messages that a consumer has given up on, under its `jetray.dead_letter` subject.

The verdict commits first. The copy is then published, again and again under one message id, until
a stream acknowledges it. Only then does the original count as acknowledged.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from pyroaring import BitMap64

from jetray.consumer import limits, steps
from jetray.consumer.recall import Recall, Recalls
from jetray.consumer.tenure import Tenure
from jetray.protocol import dead_letters
from jetray.protocol.api_json import format_time
from jetray.protocol.dead_letters import NO_ANSWER
from jetray.protocol.group_api import quoted
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Replies

MAX_DELIVER = b"max_deliver"
TOO_MANY_HOPS = b"it has been a dead letter %d times, so there is a loop" % dead_letters.MOST_HOPS

_LOOPS = "since an update of the stream, it would loop back to this consumer"


def terminated(reason: bytes) -> bytes:
    """The `Jetray-Reason` for a `+TERM`, which may have given one."""
    return b"terminated: %b" % reason if reason else b"terminated"


class DeadLetters:
    def __init__(
        self,
        tenure: Tenure,
        acknowledge: Callable[[BitMap64], None],
        end_loop: Callable[[BitMap64], None],
    ) -> None:
        """`acknowledge` gets those that are stored, and `end_loop` those with too many hops."""
        self.unsent = Recalls(tenure.state.replays.seqs)
        self.problem = ""  # why the last one was not stored
        self._tenure = tenure
        self._acknowledge = acknowledge
        self._end_loop = end_loop
        self._sent: dict[bytes, int] = {}  # reply subject: sequence
        self._stored = BitMap64()
        self._confirmations: dict[int, tuple[Address, bytes]] = {}
        self._retry_s = inf
        self._pause_s = limits.RETRY_S
        self._refused = False
        self._attempts = 0

    @property
    def room(self) -> int:
        return limits.DEAD_LETTERS_IN_FLIGHT - len(self._sent)

    def rebuild(self) -> None:
        state = self._tenure.state
        self.unsent, self._sent, self._stored = Recalls(state.replays.seqs), {}, BitMap64()
        self.discard([seq for seq in self._confirmations if seq not in state.dying])
        if state.dying:
            self._send_after_commit(list(state.dying))

    def condemn(self, seqs: BitMap64, reason: bytes) -> None:
        self._tenure.record(steps.Condemn(seqs, reason))
        self._send_after_commit(list(seqs))

    def confirm_later(self, seq: int, gateway: Address, reply: bytes) -> None:
        self._confirmations[seq] = gateway, reply

    def discard(self, seqs: Iterable[int]) -> None:
        """These are pending no more."""
        self.unsent.discard(seqs)
        if self._confirmations:
            for seq in filter(self._confirmations.__contains__, seqs):
                gateway, reply = self._confirmations.pop(seq)
                self._tenure.outbox.receipts.add(gateway, [reply])

    def answered(self, subject: bytes, payload: bytes) -> None:
        if subject not in self._sent:
            return
        problem = dead_letters.refusal(payload)
        if problem not in ("", NO_ANSWER):
            self.problem, self._refused = problem, True
        elif not problem:
            self._stored.add(self._sent.pop(subject))
            self._pause_s = limits.RETRY_S
            self._retry_s = min(self._retry_s, self._tenure.port.now.mono_s + self._pause_s)

    def flush(self) -> None:
        port, dying = self._tenure.port, self._tenure.state.dying
        if self._stored:
            stored, self._stored = self._stored, BitMap64()
            self._acknowledge(stored & self._tenure.state.pending)
        if not dying:
            self._sent.clear()
            self.problem, self._retry_s = "", inf
            return
        if self._tenure.terms.loops:
            self.problem = _LOOPS
            return
        if not self._sent:
            self._retry_s = inf
        elif port.now.mono_s >= self._retry_s:
            self.unsent.add(filter(dying.__contains__, self._sent.values()))
            self.problem = self.problem if self._refused else NO_ANSWER
            self._sent, self._retry_s, self._refused = {}, inf, False
            self._pause_s = min(2 * self._pause_s, limits.LONGEST_RETRY_S)
            self._attempts += 1
        self._publish(self.unsent.originals)
        self._publish(self.unsent.replays)
        port.wake(self._retry_s)

    def _send_after_commit(self, seqs: list[int]) -> None:
        self._tenure.outbox.receipts.calls.append(partial(self._queue, seqs))

    def _queue(self, seqs: list[int]) -> None:
        self.unsent.add(filter(self._tenure.state.dying.__contains__, seqs))
        self._tenure.port.wake(self._tenure.port.now.mono_s)

    def _publish(self, unsent: Recall) -> None:
        tenure, port, spec = self._tenure, self._tenure.port, self._tenure.spec
        batch = unsent.peek(self.room)
        if not batch.seqs:
            return
        hops = zip(batch.seqs, map(dead_letters.hops, batch.headers), strict=True)
        if looping := BitMap64([seq for seq, count in hops if count >= dead_letters.MOST_HOPS]):
            self._end_loop(looping)
            port.wake(port.now.mono_s)
            return
        unsent.discard(batch.seqs)
        prefix = f"$JS.ACK.{spec.stream}.{spec.name}.dead".encode()
        deaths = zip(batch.seqs, batch.times, strict=True)
        replies = [b"%b.%b" % (prefix, self._death(*each, b".")) for each in deaths]
        self._sent.update(zip(replies, batch.seqs, strict=True))
        self._retry_s = min(self._retry_s, port.now.mono_s + self._pause_s)
        blocks = list(map(self._headers, batch.seqs, batch.times, batch.subjects, batch.headers))
        subjects = [tenure.config.dead_letter] * len(blocks)
        if gateways := port.gateways():
            letter = Replies(spec.account, subjects, batch.payloads, blocks, replies)
            port.answer(gateways[self._attempts % len(gateways)], letter)

    def _headers(self, seq: int, time_ns: int, subject: bytes, original: bytes) -> bytes:
        tenure, state = self._tenure, self._tenure.state
        fields = [
            (b"Jetray-Stream", tenure.spec.stream.encode()),
            (b"Jetray-Consumer", tenure.spec.name.encode()),
            (b"Jetray-Subject", subject),
            (b"Jetray-Sequence", b"%d" % seq),
            (b"Jetray-Time", format_time(time_ns).encode()),
            (b"Jetray-Deliveries", b"%d" % state.deliveries_of(seq)),
            (b"Jetray-Reason", state.dying[seq]),
        ]
        if state.keyed and (key := state.holds.held[seq][0]):
            fields.append((b"Jetray-Key", quoted(key)))
        message_id = b"%b:%b" % (tenure.port.address.box.encode(), self._death(seq, time_ns, b":"))
        return dead_letters.dead(original, message_id, fields)

    def _death(self, seq: int, time_ns: int, separator: bytes) -> bytes:
        """Names this failure of a message, which may fail again after a reset or a replay.

        The time tells apart two messages that had one sequence, before and after a recovery.
        """
        state = self._tenure.state
        name = separator.join([b"%d" % state.starts, b"%d" % seq, b"%d" % time_ns])
        earlier = state.replays.earlier_deliveries(seq)
        return b"%b-%d" % (name, earlier) if earlier else name
