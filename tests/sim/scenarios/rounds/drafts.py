"""Reads, commands, probes and transfers see the writes that the leader has not yet proposed."""

from dataclasses import dataclass
from functools import partial

from msgspec import json

from jetray.consumer.machine import Consumer
from jetray.protocol.headers import lookup
from tests.sim.checks.history import Removal, Write
from tests.sim.checks.traffic import Traffic
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.rounds.base import Rounds

_ANSWER_S = 3
_EPHEMERAL = {"ack_policy": "none", "num_replicas": 1, "mem_storage": True}


@dataclass
class _Call:
    """An API call that one connection sent between two writes to a subject of their own."""

    name: str
    before: Write
    after: Write
    shown_seq: int | None = None  # the last that the answer shows
    purged: int | None = None


class Drafts(Rounds):
    """A call takes effect after the write before it, though that was not yet acknowledged.

    Config updates and leadership transfers come in the middle of rounds. They skip and repeat no
    sequence, and in a healthy cluster they leave no write unanswered.
    """

    def machines(self):
        return super().machines() | {"consumer": Consumer}

    def pick_config(self):
        return {"description": f"as of {self.world.now_s}"}

    def start_clients(self):
        super().start_clients()
        self._calls = []
        self._released = []  # (write, the leader's last sequence as it released the write)
        self._interrupting = False
        self.cluster.invariants.after_turn.append(self._watch_leader)
        self.crowd.on_wave.append(self._maybe_interrupt)
        for gateway in self.gateways:
            Traffic(gateway, self.stream).on_released.append(self._on_released)

    def operation(self, publisher, done):
        if self.world.chance(0.6):
            return super().operation(publisher, done)
        subject = b"s.own.%d" % len(self.stream.history.writes)
        name, api_subject, body = self._pick_call(subject.decode())
        writes = [publisher.new_write(subject, self.id_field()) for _ in range(2)]
        call, claim = _Call(name, *writes), partial(self._claim, publisher.gateway)
        self._calls.append(call)
        publisher.send([call.before])
        answered = partial(self._answered, call, claim, claim())
        publisher.connection.request(f"$JS.API.{api_subject}".encode(), body, answered)
        publisher.send([call.after], done)

    def drain(self):
        """In a healthy cluster, each write gets an answer, whatever comes in its round."""
        self.settle()
        start_s = self.world.now_s
        for _ in range(3):
            self.crowd.act()
            self._interrupting = True
            self.world.advance(self.world.spread(0.001, 0.02))

        def obstacle():
            attempts = (each for publisher in self.publishers for each in publisher.attempts)
            waiting = [each for each in attempts if each.sent_s >= start_s and each.answer is None]
            return f"{waiting[0].writes[0]} is not" if waiting else None

        self.world.require("a healthy cluster answers every write", obstacle, _ANSWER_S)
        self._interrupting = False
        self.world.reach("healthy rounds answered")

    def may_be_gone(self, shown):
        return {call.before for call in self._calls if call.name == "purge"}.__contains__

    def check(self):
        # A purge that another leader got may have come after both writes.
        self.stream.history.removals += self._uncertain_removals()
        super().check()
        seqs, kept = self.shown().seqs, set(self.stored().seqs)
        if seqs != list(range(1, len(seqs) + 1)):
            raise Violation(f"sequences are skipped: {sorted(set(range(1, seqs[-1])) - set(seqs))}")
        for call in [call for call in self._calls if call.before.seq]:
            if call.shown_seq is not None:
                self.world.reach(f"{call.name} after a write")
                if call.shown_seq < call.before.seq:
                    raise Violation(f"{call.name} shows {call.shown_seq}, and misses {call.before}")
            elif call.purged is not None:
                self.world.reach("purge after a write")
                if call.before.seq in kept or call.purged != 1:
                    raise Violation(f"a purge removes {call.purged}, and misses {call.before}")
        for write, last_seq in self._released:
            opens_batch = b"Batch-Id" in write.header and b"Batch-Commit" not in write.header
            if write.seq and len(write.attempts) == 1 and not opens_batch:
                self.world.reach("probe after a write")
                if last_seq < write.seq:
                    raise Violation(f"a probe is answered at {last_seq}, and misses {write}")

    def _uncertain_removals(self):
        calls = [each for each in self._calls if each.name == "purge" and each.purged is None]
        return [Removal(range(c.after.seq, c.after.seq + 1), 0) for c in calls if c.after.seq]

    def _pick_call(self, subject):
        name = self.stream.name
        config = _EPHEMERAL | {"deliver_policy": "new", "inactive_threshold": 10**9}
        calls = [
            ("info", f"STREAM.INFO.{name}", None),
            ("get", f"STREAM.MSG.GET.{name}", {"last_by_subj": subject}),
            ("direct get", f"DIRECT.GET.{name}.{subject}", None),
            ("purge", f"STREAM.PURGE.{name}", {"filter": subject}),
            ("new consumer", f"CONSUMER.CREATE.{name}", {"stream_name": name, "config": config}),
        ]
        call, api_subject, body = self.random.choices(calls, [4, 2, 4, 3, 1])[0]
        return call, api_subject, json.encode(body) if body else b""

    def _claim(self, gateway):
        return gateway.gateway.leader_table.get(self.stream.group)

    def _answered(self, call, claim, claim_before, subject, reply, header, payload):
        """Only a call that went to the same leader as its writes is in order with them."""
        if claim_before is None or claim() is not claim_before:
            return
        if call.name == "direct get":
            if header.startswith(b"NATS/1.0 404"):
                call.shown_seq = 0
            elif seq := lookup(header, b"Nats-Sequence"):
                call.shown_seq = int(seq)
            return
        answer = json.decode(payload) if payload else {"error": {}}
        if "error" in answer:
            call.shown_seq = 0 if answer["error"].get("description") == "no message found" else None
        elif call.name == "info":
            call.shown_seq = answer["state"]["last_seq"]
        elif call.name == "get":
            call.shown_seq = answer["message"]["seq"]
        elif call.name == "purge":
            call.purged = answer["purged"]
        else:
            call.shown_seq = answer["delivered"]["stream_seq"]

    def _on_released(self, actor, writes):
        """Look at the leader once its turn is over, since it may answer just before it applies."""
        driver = actor.host.replicas.get(self.stream.group)
        if (driver := driver and driver.driver) and driver.context.is_leader:
            contents = driver.machine.contents
            writes = [write for write in writes if write.leader == actor.address]
            self.world.after(
                0, lambda: self._released.extend((w, contents.last_seq) for w in writes)
            )

    def _maybe_interrupt(self):
        self._interrupting = self.nemesis.active and self.world.chance(0.3)

    def _watch_leader(self, node, replica):
        """Give the leader a new config, or have it step down, while it holds a draft open."""
        group = self.stream.group
        of_stream = replica.assignment.raft_group == group
        if not (self._interrupting and of_stream and replica.driver.context.draft):
            return
        self._interrupting = False
        if self.world.chance(0.5):
            self.world.reach("transfer over a draft")
            self.cluster.call(node, group, lambda driver: driver.context.step_down())
        elif group in node.hosted:
            self.world.reach("config over a draft")
            self.update()
            # Sooner than meta's own order would bring it.
            node.hold(self.meta.placements[group].assignment, node.hosted[group].peer)
