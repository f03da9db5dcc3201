"""Clients of one stream, who tell its `History` all that they do and hear."""

from functools import partial

from msgspec import json

from jetray.protocol.traffic import Publishes
from tests.sim.history import Read, Removal

SUBJECTS = [b"s.%s.%d" % (kind, number) for kind in (b"a", b"b") for number in range(3)]


def header_block(fields):
    lines = [f"{name}: {value}\r\n" for name, value in fields.items()]
    return f"NATS/1.0\r\n{''.join(lines)}\r\n".encode()


class Client:
    """Acts at random moments, in bursts and lulls, until it is stopped."""

    def __init__(self, gateway, stream, pause_s):
        self.gateway = gateway
        self.stream = stream
        self.history = stream.history
        self.world = gateway.world
        self.random = gateway.world.random
        self.stopped = False
        self._pause_s = pause_s
        self.world.after(self.random.uniform(0, pause_s), self._step)

    def act(self):
        raise NotImplementedError

    def _step(self):
        if not self.stopped:
            self.act()
            scale = self.random.choices([0.02, 1, 25], [30, 68, 2])[0]
            self.world.after(self.random.expovariate(1 / (scale * self._pause_s)), self._step)


class Writer(Client):
    """If `retries`, its writes have ids, and it sends again those that are not acknowledged."""

    def __init__(self, gateway, stream, pause_s, retries=False):
        super().__init__(gateway, stream, pause_s)
        self._retries = retries

    def act(self):
        if self.gateway.leader(self.stream.group):
            self.send([self.new_write() for _ in range(self.random.choice([1, 1, 2, 6]))])

    def new_write(self):
        fields = {"Nats-Msg-Id": len(self.history.writes)} if self._retries else None
        header = header_block(fields) if fields else b""
        return self.history.new_write(self.random.choice(SUBJECTS), header)

    def send(self, writes):
        gateway = self.gateway
        message = Publishes(
            [write.subject for write in writes],
            [gateway.inbox(partial(self._answered, write)) for write in writes],
            [write.header for write in writes],
            [write.payload for write in writes],
        )
        if to := gateway.forward(self.stream.group, message):
            for write in writes:
                write.ways.append((gateway, to))
        if self._retries:
            self.world.after(self.world.spread(0.005, 2), self._retry, writes)

    def _retry(self, writes):
        waiting = [write for write in writes if write.seq is None]
        if waiting and not self.stopped:
            self.send(waiting)

    def _answered(self, write, subject, reply, header, payload):
        answer = json.decode(payload) if payload else {"error": header}
        if "error" in answer:
            self.world.reach("write refused by the stream")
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
