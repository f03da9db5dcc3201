"""Clients of a group with state, which record what they see in its `CommitHistory`."""

from base64 import b64decode
from dataclasses import dataclass, field
from functools import partial

from msgspec import json

from jetray.protocol.api.commit_api import (
    STATE_HEADER,
    Commit,
    CommitReply,
    Output,
    decode_reply,
    decode_state,
    encode_commit,
)
from jetray.protocol.headers import lookup
from tests.sim.checks.commits import Delivery, Lease, Position, Read, SentCommit
from tests.sim.fakes.world import Violation
from tests.sim.workload.consumer_clients import ACK, NAK, PROGRESS, TERM, Worker
from tests.sim.workload.stream_clients import SUBJECTS, Client

KEYS = [subject.decode() for subject in SUBJECTS]
_MOST_SENDS = 8  # of one commit, before its member gives up
_NO_VALUE = 10037
_RETRY_REASONS = {"outbox": "outbox full", "full disk": "no room on disk", "earlier": "overtaken"}


@dataclass
class _Work:
    """A lease as its member holds it."""

    lease: Lease
    life: int  # the member's, which ends with a crash
    value: bytes | None
    waiting: list[Delivery] = field(default_factory=list)
    is_busy: bool = False  # its next answer is on a timer, or waits for a commit


class Member(Worker):
    """Adds each message's number to its key's total, and commits that with some outputs.

    It also stalls past its lease, loses and repeats commits, sends a run's commits without waiting,
    and answers leases that have ended. `targets` are the prefixes of its outputs' subjects.
    """

    def __init__(self, gateway, stream, consumer, history, targets):
        super().__init__(gateway, stream, 0.1, consumer)
        self.history, self.others = history, [self]  # whose connections it may fail over to
        self._targets = targets
        self._life = 0
        self._latest = None

    def crash(self):
        """Drop every lease, and all that was still to be sent."""
        self._life += 1

    def ask_outcome(self, commit):
        """Repeat a commit whose lease has ended, to learn whether it took effect."""

        def answered(subject, reply, header, payload):
            if payload and (answer := decode_reply(payload)).outcome != "retry":
                self.history.answered(commit, answer, self.world.now_s)
                self.world.reach(f"commit found {answer.outcome} at the end")

        self.connection.request(commit.deliveries[-1].reply, encode_commit(commit.body), answered)

    def _on_delivery(self, pulled_s, subject, reply, header, payload):
        if not reply:
            return  # a status
        tokens, text = reply.split(b"."), lookup(header, STATE_HEADER)
        position = Position(int(tokens[11].rpartition(b"-")[2]), int(tokens[8]))
        delivery, work = Delivery(position, int(tokens[7]), reply, payload), self._latest
        if int(lookup(header, b"Jetray-Lease") or position.number) == position.number:
            value = None if text is None else decode_state(text)
            lease = Lease(subject.decode(), value, pulled_s, self.world.now_s, [])
            work = self._latest = _Work(lease, self._life, value)
            self._answer_earlier_leases(lease.key, delivery)
            self.history.leases[lease.key].append(lease)
        elif text is not None:
            raise Violation(f"sequence {delivery.seq} has a value, and is not first in its run")
        elif not work or work.lease.deliveries[-1].position.number + 1 != position.number:
            return  # the run has lost a message on its way
        work.lease.deliveries.append(delivery)
        work.waiting.append(delivery)
        if not work.is_busy:
            self._go_on(work)

    def _go_on(self, work):
        stalls = not self.diligent and self.world.chance(0.2)
        work.is_busy = True
        self.world.after(self.world.spread(0.001, 2) if stalls else 0.0005, self._answer_next, work)

    def _answer_next(self, work):
        work.is_busy = bool(work.waiting)
        if work.life != self._life or not work.waiting:
            return
        answers = {self._commit: 30, self._nak: 3, self._ack: 2, self._term: 0.5, None: 1}
        answer = self.random.choices(list(answers), list(answers.values()))[0]
        if answer := self._commit if self.diligent else answer:
            answer(work)

    # Answers other than commits.

    def _ack(self, work):
        self._finish(work, ACK)
        self._go_on(work)

    def _term(self, work):
        self._finish(work, TERM)

    def _finish(self, work, answer):
        delivery = work.waiting.pop(0)
        delivery.may_be_finished = True
        self.consumer.finished.add(delivery.payload)
        self.connection.publish(delivery.reply, answer)

    def _nak(self, work):
        def answered(subject, reply, header, payload):
            if header.startswith(b"NATS/1.0 200"):
                self._answer_late(work.lease, work.waiting[0])

        options = {"delay": self.random.choice([0, 10**8]), "jetray_error": "failed"}
        self.connection.request(work.waiting[0].reply, NAK + b" " + json.encode(options), answered)

    def _answer_earlier_leases(self, key, delivery):
        for lease in self.history.leases[key][-6:]:
            for earlier in lease.deliveries:
                if earlier.seq == delivery.seq and earlier.position < delivery.position:
                    self._answer_late(lease, earlier)

    def _answer_late(self, lease, delivery):
        """Perhaps answer a delivery whose lease is known to have ended, which must do nothing."""
        if self.diligent or self.world.chance(0.5):
            return
        if self.world.chance(0.5):
            self.world.reach("late ack")
            self.connection.publish(delivery.reply, self.random.choice([ACK, ACK, TERM, NAK]))
        elif delivery.commit:
            self._send(delivery.commit, lambda: None)
        else:
            work = _Work(lease, self._life, lease.value)
            self._send(self._new_commit(work, [delivery], "late"), lambda: None)

    # Commits.

    def _commit(self, work):
        held = len(work.waiting)
        count = self.random.choice([1, held, self.random.randint(1, held)])
        deliveries, work.waiting = work.waiting[:count], work.waiting[count:]
        is_bad = not self.diligent and self.world.chance(0.04)
        commit = self._new_commit(work, deliveries, "bad" if is_bad else "")
        self.consumer.finished.update(delivery.payload for delivery in deliveries)
        if not self.diligent and self.world.chance(0.3):
            self._send_until_decided(work, commit, lambda: None)
            self._go_on(work)
        else:
            self._send_until_decided(work, commit, partial(self._go_on, work))

    def _new_commit(self, work, deliveries, flaw):
        name = f"{self.history.group}-{len(self.history.commits)}"
        body = self._effects(name, work, deliveries)
        if flaw == "bad":
            steering = Output(self._targets[0] + "x", b"", {"Nats-Rollup": "all"})
            body.outputs.append(self.random.choice([steering, Output("nowhere")]))
        commit = SentCommit(name, work.lease, deliveries, body, self.world.now_s, flaw)
        self.history.add(commit)
        return commit

    def _effects(self, name, work, deliveries):
        """Return a commit's body, and carry its value on to the rest of the run."""
        random, body = self.random, Commit(count=len(deliveries), delay=10**8, outputs=[])
        total = int((work.value or b"0").split()[0])
        for delivery in deliveries:
            total += int(delivery.payload.split()[0])
            for _ in range(random.choice([0, 1, 1, 1, 3])):
                data = f"{name}/{len(body.outputs)} {total} {self._filler()}".encode()
                headers = {"Total": str(total)} if self.world.chance(0.2) else None
                subject = random.choice(self._targets) + work.lease.key
                body.outputs.append(Output(subject, data, headers))
        value = f"{total} {name} {self._filler()}".encode()
        change = random.choices(["set", "expire", "delete", "empty", "keep"], [12, 3, 3, 0.5, 1])[0]
        if change != "keep":
            body.state = work.value = {"delete": None, "empty": b""}.get(change, value)
        if change == "expire":
            body.ttl = round(self.world.spread(0.01, 3) * 1e9)
        return body

    def _filler(self):
        return "." * self.random.choice([0, 0, 40, 400])

    def _send_until_decided(self, work, commit, on_committed, sends=0):
        """Repeat a commit until it is decided, and sometimes after that."""
        if work.life != self._life or sends == _MOST_SENDS:
            return
        if commit.outcome and not self.world.chance(0.15):
            return
        if self.diligent or not self.world.chance(0.08):  # else it is lost
            self._send(commit, on_committed)
        if sends and self.world.chance(0.3):
            self.connection.publish(work.lease.deliveries[-1].reply, PROGRESS)
        again = partial(self._send_until_decided, work, commit, on_committed, sends + 1)
        self.world.after(self.world.spread(0.05 if self.diligent else 0.002, 0.5), again)

    def _send(self, commit, on_committed):
        """Send a commit once, now and then through another gateway."""
        member = self.random.choice(self.others) if self.world.chance(0.3) else self
        commit.open_sends += 1
        answered = partial(self._answered, commit, on_committed)
        member.connection.request(commit.deliveries[-1].reply, encode_commit(commit.body), answered)

    def _answered(self, commit, on_committed, subject, reply, header, payload):
        answer, before = decode_reply(payload) if payload else CommitReply("retry"), commit.outcome
        if answer.outcome != "committed":
            self.world.log(f"{commit} gets {answer}")
        self.history.answered(commit, answer, self.world.now_s)
        if answer.outcome == "retry":
            for text, path in _RETRY_REASONS.items():
                if text in answer.reason:
                    self.world.reach(f"commit retried: {path}")
        elif before:
            self.world.reach(f"commit {before} again")
        elif answer.outcome == "committed":
            self.world.reach("run committed" if len(commit.deliveries) > 1 else "commit")
            on_committed()
        else:
            self.world.reach(f"{commit.flaw or 'late'} commit refused")
            self._answer_late(commit.lease, commit.deliveries[-1])


class StateReader(Client):
    """Gets one key's value, or lists them all in small pages."""

    def __init__(self, gateway, stream, consumer, history):
        super().__init__(gateway, stream, 0.15)
        self.history, self._consumer = history, consumer

    def act(self):
        if self.world.chance(0.15):
            self.list_values()
        else:
            self.get(self.random.choice(KEYS))

    def get(self, key, then=lambda: None):
        sent_s = self.world.now_s

        def answered(answer):
            if "error" not in answer or answer["error"]["err_code"] == _NO_VALUE:
                self.world.reach("no value read" if "error" in answer else "value read")
                value = None if "error" in answer else b64decode(answer["value"])
                self.history.reads.append(Read("a get", key, value, sent_s, self.world.now_s))
                then()

        self._request("GET", {"key": key}, answered)

    def list_values(self):
        """Every page shows the moment of the first, so all keys count as read during that one."""
        times_s, values = [self.world.now_s], {}

        def answered(page):
            if "error" in page:
                return
            times_s.append(self.world.now_s)
            for each in page["values"]:
                if each["key"] in values:
                    raise Violation(f"a listing shows {each['key']} twice")
                values[each["key"]] = b64decode(each["value"])
            if page["cursor"]:
                self._request("LIST", {"limit": 2, "cursor": page["cursor"]}, answered)
                return
            self.world.reach("values listed")
            self.history.reads += [Read("a listing", k, values.get(k), *times_s[:2]) for k in KEYS]

        self._request("LIST", {"limit": 2}, answered)

    def _request(self, action, body, answered):
        names = [self.stream.name, self._consumer.name]
        self.gateway.request(self._consumer.group, f"GROUP.STATE.{action}", names, body, answered)
