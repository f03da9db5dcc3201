"""Many connections that each send one request and wait, as services do, and senders in bulk."""

from dataclasses import dataclass
from functools import partial
from math import inf

from msgspec import json

from tests.sim.fakes.world import Violation
from tests.sim.workload.connection import Connection, header_block
from tests.sim.workload.stream_clients import SUBJECTS, Client

_TIMEOUT_S = 1.0  # after which a connection gives up on an answer, and goes on


@dataclass
class Attempt:
    """One sending of a message, or of an atomic batch."""

    writes: list
    sent_s: float
    answered_s: float = inf
    answer: dict | None = None  # empty for "no responders"


class Publisher:
    """One connection. It checks that each leader answers its writes in the order sent."""

    def __init__(self, gateway, history, read_bytes):
        self.gateway, self.history = gateway, history
        self.connection = Connection(gateway, read_bytes)
        self.attempts = []
        self._world = gateway.world
        self._last_answered = {}  # by leader

    def new_write(self, subject=None, fields=None):
        subject = subject or self._world.random.choice(SUBJECTS)
        return self.history.new_write(subject, header_block(fields) if fields else b"")

    def new_batch(self, subjects, fields):
        """`fields` has the headers of each message, beside those that make the batch."""
        name, writes = len(self.history.writes), []
        for place, (subject, more) in enumerate(zip(subjects, fields, strict=True), 1):
            commit = {"Nats-Batch-Commit": 1} if place == len(subjects) else {}
            batch = {"Nats-Batch-Id": name, "Nats-Batch-Sequence": place} | commit
            writes.append(self.new_write(subject, batch | more))
        return writes

    def send(self, writes, done=lambda attempt: None):
        """Send one message, or a batch as stock clients do: the rest once the first is answered."""
        attempt = Attempt(writes, self._world.now_s)
        self.attempts.append(attempt)
        for write in writes:
            write.attempts.append(self.connection)
        handler = self._answered if len(writes) == 1 else self._opened
        self._request(writes[0], partial(handler, attempt, done))
        return attempt

    def _request(self, write, handler):
        self.connection.request(write.subject, write.payload, handler, write.header)

    def _opened(self, attempt, done, subject, reply, header, payload):
        if header or payload:
            self._answered(attempt, done, subject, reply, header, payload)
        elif attempt is self.attempts[-1]:  # else it has timed out
            for write in attempt.writes[1:-1]:
                self.connection.publish(write.subject, write.payload, write.header)
            self._request(attempt.writes[-1], partial(self._answered, attempt, done))

    def _answered(self, attempt, done, subject, reply, header, payload):
        writes, answer = attempt.writes, json.decode(payload) if payload else {}
        attempt.answered_s, attempt.answer = self._world.now_s, answer
        if answer and len(writes[-1].attempts) == 1 and writes[-1].leader:
            self._check_order(writes[-1])
        if not answer or "error" in answer:
            for write in writes:
                write.refusals += 1
        elif answer.get("count", 1) != len(writes):
            raise Violation(f"{len(writes)} messages are acknowledged with {answer}")
        else:
            for seq, write in enumerate(writes, answer["seq"] - len(writes) + 1):
                if write.seq not in (None, seq):
                    raise Violation(f"{write} is also acknowledged with sequence {seq}")
                self.history.acked(write, seq)
        done(attempt)

    def _check_order(self, write):
        before = self._last_answered.get(write.leader)
        if before is not None and before.number > write.number:
            raise Violation(f"the answer to {before} overtook the answer to {write}")
        self._last_answered[write.leader] = write


class Crowd(Client):
    """Wakes its idle connections at one moment, and each does a few operations, one at a time.

    `operation(publisher, done)` starts one.
    """

    def __init__(self, publishers, stream, pause_s, operation):
        super().__init__(publishers[0].gateway, stream, pause_s)
        self.on_wave = []
        self._operation = operation
        self._busy_until_s = dict.fromkeys(publishers, 0.0)

    def act(self):
        for listener in self.on_wave:
            listener()
        for publisher, until_s in self._busy_until_s.items():
            if until_s <= self.world.now_s and self.world.chance(0.8):
                self._start(publisher, self.random.choice([1, 1, 2, 4]))

    def _start(self, publisher, count):
        def done(*result):
            if self._busy_until_s[publisher] == until_s:
                self._busy_until_s[publisher] = 0.0
                if count > 1:
                    self._start(publisher, count - 1)

        self._busy_until_s[publisher] = until_s = self.world.now_s + _TIMEOUT_S
        self._operation(publisher, done)


class BulkSender(Client):
    """Sends many messages at once on one connection, without waiting for answers.

    `new_write(publisher)` makes each. One that has an id may be sent again among the next.
    """

    def __init__(self, publisher, stream, pause_s, new_write):
        super().__init__(publisher.gateway, stream, pause_s)
        self._publisher, self._new_write = publisher, new_write
        self._with_ids = []

    def act(self):
        for _ in range(self.random.choice([3, 10, 30])):
            if self._with_ids and self.world.chance(0.05):
                write = self.random.choice(self._with_ids[-20:])
            elif b"Nats-Msg-Id" in (write := self._new_write(self._publisher)).header:
                self._with_ids.append(write)
            self._publisher.send([write])
