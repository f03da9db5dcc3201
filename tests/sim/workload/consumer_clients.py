"""Clients of a consumer, and the record of what they were handed and how they answered."""

from dataclasses import dataclass, field
from functools import partial
from math import inf

from msgspec import json

from jetray.protocol.headers import lookup
from tests.sim.fakes.world import Violation
from tests.sim.workload.connection import Connection
from tests.sim.workload.stream_clients import Client

ACK, NAK, TERM, PROGRESS = b"+ACK", b"-NAK", b"+TERM", b"+WPI"
_INBOX_S = 2  # how long a worker usually keeps the inbox of a pull


def pull_subject(stream, consumer):
    return f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}".encode()


@dataclass
class Delivery:
    number: int  # the consumer's sequence
    seq: int
    attempt: int
    lease: int  # the number of the first delivery that was leased with it
    subject: bytes
    payload: bytes = field(repr=False)
    pulled_s: float
    arrived_s: float
    answered_s: float = inf  # when an ack, a refusal or a termination was sent


class ConsumerUnderTest:
    def __init__(self, name, config, trusted):
        """`trusted()` says that no group has yet gone on after losing entries."""
        self.name = name
        self.config = config
        self.group = None  # until its creation is answered
        self.keyed = False  # a message group
        self.parks = False  # so a termination finishes nothing
        self.trusted = trusted
        self.deliveries = []
        self.finished = set()  # payloads for which an ack or a termination was sent
        self.acked = set()
        self.confirmed_s = {}  # payload: when the first of those was confirmed
        self.on_delivered = []  # called with (consumer, delivery)
        self.on_confirmed = []  # called with (consumer, sequence, payload, answer)
        self._numbers = set()
        self._attempts = set()

    def delivered(self, delivery):
        attempt = delivery.seq, delivery.attempt
        if self.trusted():
            if self.confirmed_s.get(delivery.payload, inf) < delivery.pulled_s:
                raise Violation(f"{self.name} makes {delivery} after its ack was confirmed")
            if delivery.number in self._numbers or attempt in self._attempts:
                raise Violation(f"{self.name} makes {delivery} for a second time")
            # A group does not blame a message for a failure ahead of it in its run.
            if delivery.attempt > self.config.get("max_deliver", inf) and not self.keyed:
                raise Violation(f"{self.name} makes {delivery}, past its limit")
        self._numbers.add(delivery.number)
        self._attempts.add(attempt)
        self.deliveries.append(delivery)
        for listener in self.on_delivered:
            listener(self, delivery)

    def confirmed(self, delivery, answer, now_s):
        if answer == ACK or not self.keyed:
            self.confirmed_s.setdefault(delivery.payload, now_s)
        for listener in self.on_confirmed:
            listener(self, delivery.seq, delivery.payload, answer)


class Worker(Client):
    """Pulls, and then acks, refuses, extends, terminates or forgets each message."""

    def __init__(self, gateway, stream, pause_s, consumer):
        super().__init__(gateway, stream, pause_s)
        self.consumer = consumer
        self.extras = {}  # for its pull requests
        self.diligent = False  # acks everything, at once

    def act(self):
        random = self.random
        request = {"batch": 50 if self.diligent else random.choice([1, 3, 20])} | self.extras
        request |= random.choice([{"no_wait": True}, {"expires": 3 * 10**8}, {"expires": 10**9}])
        connection, subject = self.connection, pull_subject(self.stream.name, self.consumer.name)
        inbox = connection.subscribe(partial(self._on_delivery, self.world.now_s))
        connection.publish(subject, json.encode(request), reply=inbox)
        impatient = not self.diligent and self.world.chance(0.1)
        wait_s = self.world.spread(0.0001, 1) if impatient else _INBOX_S
        self.world.after(wait_s, connection.unsubscribe, inbox)

    def _on_delivery(self, pulled_s, subject, reply, header, payload):
        if not reply:
            return  # a status
        attempt, seq, number = map(int, reply.split(b".")[4:7])
        lease = int((header and lookup(header, b"Jetray-Lease")) or number)
        now_s = self.world.now_s
        delivery = Delivery(number, seq, attempt, lease, subject, payload, pulled_s, now_s)
        self.consumer.delivered(delivery)
        self.world.reach("delivery" if attempt == 1 else "redelivery")
        if self.diligent:
            self._answer(reply, delivery, ACK)
        elif answer := self.random.choices([ACK, NAK, TERM, PROGRESS, None], [12, 2, 1, 1, 2])[0]:
            delay_s = self.random.choice([0, 0, self.world.spread(0.001, 2)])
            self.world.after(delay_s, self._answer, reply, delivery, answer)

    def _answer(self, reply, delivery, answer):
        consumer, inbox = self.consumer, b""
        if answer != PROGRESS:
            delivery.answered_s = self.world.now_s
        if answer in (ACK, TERM):
            if answer == ACK or not consumer.parks:
                consumer.finished.add(delivery.payload)
            if answer == ACK:
                consumer.acked.add(delivery.payload)
            if self.world.chance(0.7):
                inbox = self.connection.inbox(partial(self._confirmed, delivery, answer))
        self.connection.publish(reply, answer, reply=inbox)

    def _confirmed(self, delivery, answer, subject, reply, header, body):
        if not header:
            self.world.reach("ack confirmed")
            self.consumer.confirmed(delivery, answer, self.world.now_s)


class Subscriber(Worker):
    """The same, for a push consumer."""

    def __init__(self, gateway, stream, consumer):
        super().__init__(gateway, stream, 1, consumer)
        # Nothing says when a push was decided on, so none counts as coming after a confirmation.
        self.subject = self.connection.subscribe(partial(self._on_delivery, 0))

    def act(self):
        pass


class EphemeralReader:
    """Reads for a moment through an ordered consumer, and leaves it to expire.

    `check` gets the sequence and payload of each delivery.
    """

    def __init__(self, gateway, stream, check):
        self._gateway = gateway
        self._stream = stream
        self._check = check
        self._connection = Connection(gateway)
        self._inbox = self._connection.subscribe(self._on_delivery)
        self._last = (0, 0)  # delivery, sequence
        config = {"ack_policy": "none", "inactive_threshold": 10**9, "num_replicas": 1}
        config["mem_storage"] = True
        body = {"stream_name": stream.name, "config": config}
        gateway.request(stream.group, "CONSUMER.CREATE", [stream.name], body, self._created)

    def _created(self, answer):
        for delay_s in (0.05, 0.5) if "group" in answer else ():
            self._gateway.world.after(delay_s, self._pull, answer["name"])

    def _pull(self, name):
        request = json.encode({"batch": 10, "expires": 3 * 10**8})
        self._connection.publish(pull_subject(self._stream.name, name), request, reply=self._inbox)

    def _on_delivery(self, subject, reply, header, payload):
        if reply:
            self._gateway.world.reach("ephemeral delivery")
            seq, number = map(int, reply.split(b".")[5:7])
            if number <= self._last[0] or seq <= self._last[1]:
                raise Violation(f"an ephemeral consumer delivers {number, seq} after {self._last}")
            self._last = number, seq
            self._check(seq, payload)
