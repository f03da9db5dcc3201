"""Consumers beside a stream that keeps its messages, with dead letters or without."""

from collections import Counter

from jetray.consumer.machine import Consumer
from jetray.protocol.headers import lookup
from jetray.protocol.subjects import matches
from tests.sim.checks import convergence
from tests.sim.checks.history import History
from tests.sim.checks.transcript import Transcript
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.replication import StreamUnderTest
from tests.sim.scenarios.streams import Streams
from tests.sim.workload.consumer_clients import (
    TERM,
    ConsumerUnderTest,
    EphemeralReader,
    Subscriber,
    Worker,
)
from tests.sim.workload.stream_clients import Writer

_SETUP_S = 10
_DRAIN_S = 30


class Consumers(Streams):
    """Every message reaches each consumer that matches it, until it is acked or is a dead letter.

    No delivery is repeated under its number, and a confirmed ack is final.
    """

    moving_share = 0  # consumers follow their stream only under the real meta
    retentions = ("limits",)
    dead_letter_share = 0.5  # of the runs, in which consumers have dead letters

    def machines(self):
        return super().machines() | {"consumer": Consumer}

    def begin(self):
        self.retention = self.random.choice(self.retentions)
        self.dead_letter_stream = None
        super().begin()

    def pick_config(self):
        return {"retention": self.retention}

    def start_clients(self):
        self.forgets_ids = False
        config = {"ack_policy": "explicit", "ack_wait": self.random.choice([3, 10]) * 10**8}
        config["max_ack_pending"] = self.random.choice([3, 1000, 1000])
        if self.world.chance(self.dead_letter_share):
            self.dead_letter_stream = StreamUnderTest("D", "D", History(self.world))
            self.create_stream(self.dead_letter_stream, ["dead.>"], {})
            self.dead = Transcript(self.cluster, self.dead_letter_stream)
            config |= {"max_deliver": 2, "metadata": {"jetray.dead_letter": "dead.letters"}}
        self.consumers = [
            ConsumerUnderTest(name, config | fields, self.trusted)
            for name, fields in self.pick_consumers().items()
        ]
        for consumer in self.consumers:
            consumer.on_confirmed.append(self.check_confirmed)
        self.workers = [worker for each in self.consumers for worker in self.workers_for(each)]
        self.world.require("consumers are created", self._create_consumers, _SETUP_S)
        self.clients += self.workers
        self.clients.append(self.make_writer(self.gateways[0]))

    def make_writer(self, gateway):
        return Writer(gateway, self.stream, self.pause_s, True, True)

    def workers_for(self, consumer):
        gateways = self.random.sample(self.gateways, min(2, len(self.gateways)))
        if self.world.chance(0.75):
            return [Worker(gateway, self.stream, 0.3, consumer) for gateway in gateways]
        self.world.reach("push consumer")
        subscriber = Subscriber(gateways[0], self.stream, consumer)
        consumer.config["deliver_subject"] = subscriber.subject.decode()
        return [subscriber]

    def extra_faults(self):
        return super().extra_faults() | (
            {self.read_ephemeral: 2} if self.retention == "limits" else {}
        )

    def read_ephemeral(self):
        def check(seq, payload):
            if self.trusted() and self.transcript.message(0, seq)[2] != payload:
                raise Violation(f"an ephemeral consumer delivers another message as sequence {seq}")

        EphemeralReader(self.random.choice(self.gateways), self.stream, check)

    def pick_consumers(self):
        second = {"filter_subject": "s.b.>"}
        return self.random.choice([{"A": {}}, {"A": {}, "B": second}, {"B": second}])

    def create_consumer(self, name, config, answered):
        body = {"stream_name": self.stream.name, "config": {"durable_name": name} | config}
        gateway, names = self.random.choice(self.gateways), [self.stream.name, name]
        gateway.request(self.stream.group, "CONSUMER.CREATE", names, body, answered)

    def trusted(self):
        return not self.world.reached["new epoch"]

    def update(self):
        """A change to a consumer ends its sessions with the stream."""
        consumer = self.random.choice(self.consumers)
        consumer.config |= {"ack_wait": self.random.choice([3, 10]) * 10**8}
        self.create_consumer(consumer.name, consumer.config, lambda answer: None)

    def drain(self):
        if not self.trusted():  # the stream may have forgotten them
            for consumer in self.consumers:
                consumer.group = None
            self.world.require("consumers are created", self._create_consumers, _SETUP_S)
            convergence.require_convergence(self.cluster, self.assignments)
            self.drained_from_s = self.world.now_s
            self.require_writes(self.gateways, convergence.RECOVERY_S)
        for worker in self.workers:
            worker.diligent = True
        infos = {}

        def obstacle():
            for consumer in self.consumers:
                names = [self.stream.name, consumer.name]
                self.random.choice([w for w in self.workers if w.consumer is consumer]).act()
                self.gateways[0].request(consumer.group, "CONSUMER.INFO", names, None, keep)
            for consumer in self.consumers:
                info = infos.get(consumer.name, {})
                if (info.get("num_pending"), info.get("num_ack_pending")) != (0, 0):
                    state = convergence.describe(self.cluster, consumer.group)
                    return f"{consumer.name} has {info}{state}"

        def keep(info):
            infos[info.get("name")] = {key: info[key] for key in info if key != "config"}

        self.world.advance(2.5)  # for answers and writes that are still on their way
        self.world.require("consumers finish their work", obstacle, _DRAIN_S)

    def state_of(self, machine):
        return machine.state if isinstance(machine, Consumer) else super().state_of(machine)

    def check_confirmed(self, consumer, seq, payload, answer):
        terminated = answer == TERM and payload not in consumer.acked and self.trusted()
        if terminated and self.dead_letter_stream and not self.dead_letters(consumer)[payload]:
            raise Violation(f"the end of sequence {seq} is confirmed before its dead letter")

    def check(self):
        since_s, shown = self.epoch_began_s(), self.shown()
        self.stream.history.check(shown, since_s, removals=False)
        self.check_kept(shown)
        seq_of = dict(zip(shown.payloads, shown.seqs, strict=True))
        for consumer in self.consumers:
            dead = self.dead_letters(consumer)
            self.world.reached["dead letter"] += len(dead)
            if self.trusted():
                if max(dead.values(), default=0) > 1:
                    raise Violation(f"{consumer.name} stored a dead letter twice")
                for delivery in consumer.deliveries:
                    if seq_of.get(delivery.payload) != delivery.seq:
                        raise Violation(f"{consumer.name} made {delivery} of another message")
            for write in self.owed(consumer, shown):
                if write.payload not in consumer.finished and not dead[write.payload]:
                    raise Violation(f"{consumer.name} has skipped {write}")
                if self.dead_letter_stream and write.payload not in consumer.acked | dead.keys():
                    raise Violation(f"{consumer.name} ended {write} without a dead letter")

    def check_kept(self, shown):
        self.stream.history.check(self.stored(), self.epoch_began_s())
        if self.cluster.machine(self.stream.group).consumers.consumer_count != len(self.consumers):
            raise Violation("an ephemeral consumer has outlived its use")

    def wants(self, consumer, subject):
        return matches(consumer.config.get("filter_subject", ">").encode(), subject)

    def owed(self, consumer, shown):
        """The writes that it must have dealt with."""
        since_s = 0 if self.trusted() else self.drained_from_s
        writes = map(self.stream.history.writes.get, shown.payloads)
        return [w for w in writes if w.sent_s >= since_s and self.wants(consumer, w.subject)]

    def dead_letters(self, consumer):
        """How often each payload is stored."""
        if self.dead_letter_stream is None:
            return Counter()
        epoch = max(self.cluster.invariants.groups[self.dead_letter_stream.group].epochs)
        shown = self.dead.messages(epoch)
        return Counter(
            payload
            for header, payload in zip(shown.headers, shown.payloads, strict=True)
            if lookup(header, b"Jetray-Consumer") == consumer.name.encode()
        )

    def _create_consumers(self):
        for consumer in self.consumers:
            if consumer.group is None:
                self.create_consumer(
                    consumer.name,
                    consumer.config,
                    lambda answer, consumer=consumer: setattr(
                        consumer, "group", answer.get("group")
                    ),
                )
            if not self.gateways[0].leader(consumer.group):
                return f"{consumer.name} is not"
        return None
