"""Clients of one stream, which record their requests and answers in its `History`."""

from functools import partial

from msgspec import json

from tests.sim.checks.history import Read, Removal
from tests.sim.fakes.world import Violation
from tests.sim.workload.connection import Connection, header_block

GUARD = "Nats-Expected-Last-Sequence"
SUBJECTS = [b"s.%s.%d" % (kind, number) for kind in (b"a", b"b") for number in range(3)]


class Client:
    """Acts at random moments, in bursts and lulls, until it is stopped."""

    def __init__(self, gateway, stream, pause_s):
        self.gateway = gateway
        self.stream = stream
        self.history = stream.history
        self.world = gateway.world
        self.random = gateway.world.random
        self.stopped = False
        self._connection = None
        self._pause_s = pause_s
        self.world.after(self.random.uniform(0, pause_s), self._step)

    @property
    def connection(self):
        """Its own connection to `gateway`, which a scenario may change."""
        if self._connection is None or self._connection.gateway is not self.gateway:
            self._connection = Connection(self.gateway)
        return self._connection

    def act(self):
        raise NotImplementedError

    def _step(self):
        if not self.stopped:
            self.act()
            scale = self.random.choices([0.02, 1, 25], [30, 68, 2])[0]
            self.world.after(self.random.expovariate(1 / (scale * self._pause_s)), self._step)


class Writer(Client):
    """If it `retries`, it sends again, with the same ids, what is not acknowledged."""

    def __init__(self, gateway, stream, pause_s, with_ids=False, retries=False):
        super().__init__(gateway, stream, pause_s)
        self._with_ids = with_ids
        self._retries = retries

    def act(self):
        if self.gateway.leader(self.stream.group) or self.world.chance(0.2):
            self.send([self.new_write() for _ in range(self.random.choice([1, 1, 2, 6]))])

    def new_write(self):
        header = header_block({"Nats-Msg-Id": len(self.history.writes)}) if self._with_ids else b""
        return self.history.new_write(self.random.choice(SUBJECTS), header)

    def send(self, writes):
        connection = self.connection
        for write in writes:
            write.attempts.append(connection)
            answered = partial(self._answered, write)
            connection.request(write.subject, write.payload, answered, write.header)
        if self._retries:
            self.world.after(self.world.spread(0.005, 2), self._retry, writes)

    def _retry(self, writes):
        waiting = [write for write in writes if write.seq is None]
        if waiting and not self.stopped:
            self.send(waiting)

    def _answered(self, write, subject, reply, header, payload):
        answer = json.decode(payload) if payload else {"error": header}
        if "error" in answer:
            self.world.reach("write refused by the stream" if payload else "no responders")
            write.refusals += 1
            return
        if answer.get("duplicate"):
            self.world.reach("duplicate acknowledged")
        self.history.acked(write, answer["seq"])


class Reader(Client):
    def act(self):
        answered = partial(self._answered, self.world.now_s)
        self.gateway.request(self.stream.group, "STREAM.INFO", [self.stream.name], None, answered)

    def _answered(self, sent_s, answer):
        if "state" in answer:
            self.world.reach("read answered")
            self.history.reads.append(Read(sent_s, self.world.now_s, answer["state"]["last_seq"]))


class Remover(Client):
    """Deletes here and there, and purges now and then, so that files are rewritten and dropped."""

    def act(self):
        last_seq = self.history.last_acked_seq
        if last_seq < 2:
            return
        if self.world.chance(0.1):
            seq = self.random.randint(2, last_seq)
            self._remove(range(seq), "STREAM.PURGE", {"seq": seq})
            return
        start = self.random.randint(max(1, last_seq - 60), last_seq)
        for seq in range(start, min(start + self.random.choice([1, 4, 12]), last_seq + 1)):
            body = {"seq": seq, "no_erase": self.world.chance(0.9)}
            self._remove(range(seq, seq + 1), "STREAM.MSG.DELETE", body)

    def _remove(self, seqs, action, body):
        removal = Removal(seqs, self.world.now_s)

        def answered(answer):
            removal.confirmed = answer.get("success", False)

        if self.gateway.request(self.stream.group, action, [self.stream.name], body, answered):
            self.history.removals.append(removal)


class GuardedWriter(Writer):
    """Each write expects the last sequence that any client has heard of."""

    def act(self):
        if self.gateway.leader(self.stream.group):
            header = header_block({GUARD: self.history.last_acked_seq})
            self.send([self.history.new_write(self.random.choice(SUBJECTS), header)])


class BatchWriter(Client):
    """Sends atomic batches in pieces. One with message ids is sent again until it is answered."""

    def __init__(self, gateway, stream, pause_s, longest, batch_of):
        super().__init__(gateway, stream, pause_s)
        self._longest = longest
        self._batch_of = batch_of
        self._attempts = 0

    def act(self, plain=False):
        if not self.gateway.leader(self.stream.group):
            return
        size = self.random.choice([self.random.randint(1, self._longest), self._longest])
        writes = [self.history.new_write(self.random.choice(SUBJECTS)) for _ in range(size)]
        payloads = [write.payload for write in writes]
        self._batch_of.update(dict.fromkeys(payloads, payloads))
        self._attempt(writes, not plain and self.world.chance(0.5), at_once=plain)

    def _attempt(self, writes, with_ids, at_once=False):
        self._attempts += 1
        name = f"{self.gateway.node.id}-{writes[0].number}-{self._attempts}"
        fields = [{"Nats-Msg-Id": write.number} if with_ids else {} for write in writes]
        if not at_once and self.world.chance(0.2):
            fields[0][GUARD] = self.history.last_acked_seq
        rows = [(write.subject, write.payload) for write in writes]
        if self.world.chance(0.3):
            rows.append((rows[0][0], b""))
            fields.append({"Nats-Batch-Commit": "eob"})
        else:
            fields[-1]["Nats-Batch-Commit"] = 1
        headers = [
            header_block({"Nats-Batch-Id": name, "Nats-Batch-Sequence": place} | each)
            for place, each in enumerate(fields, 1)
        ]
        inbox = self.connection.inbox(partial(self._answered, writes))
        replies = [b""] * (len(rows) - 1) + [inbox]
        for write in writes:
            write.attempts.append(name)
        messages = [(*row, *more) for row, *more in zip(rows, headers, replies, strict=True)]
        cut = 0 if at_once else self.random.randrange(len(rows))
        self._send(messages[:cut])
        delay_s = self.world.spread(1e-5, 0.1) if cut else 0
        self.world.after(delay_s, self._send, messages[cut:])
        if with_ids:
            self.world.after(delay_s + self.world.spread(0.005, 2), self._retry, writes)

    def _send(self, messages):
        for message in messages:
            self.connection.publish(*message)

    def _retry(self, writes):
        if writes[0].seq is None and not self.stopped:
            self._attempt(writes, with_ids=True)

    def _answered(self, writes, subject, reply, header, payload):
        answer = json.decode(payload) if payload else {"error": header}
        if "error" in answer:
            for write in writes:
                write.refusals += 1
            return
        self.world.reach("batch repeated" if answer.get("duplicate") else "batch acknowledged")
        if answer["count"] != len(writes):
            raise Violation(f"a batch of {len(writes)} is acknowledged with {answer}")
        for seq, write in enumerate(writes, answer["seq"] - len(writes) + 1):
            self.history.acked(write, seq)
