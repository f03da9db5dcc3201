"""Locust users for any NATS server: `locust -f loadtest/locustfile.py -H nats://HOST:4222`."""

import functools
import itertools
from typing import Any

from locust import User, events, task
from locust.env import Environment

from loadtest.scenarios import traffic
from loadtest.scenarios.coordinator import Coordinator
from loadtest.scenarios.session import Session, call

DEFAULT_URL = "nats://127.0.0.1:4222"
KEYS_PER_USER = 8
BURST = 2  # messages for one key before the next has its turn


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    parser.set_defaults(host=DEFAULT_URL)
    add = parser.add_argument
    add("--token", default="", env_var="NATS_TOKEN", is_secret=True, help="The client token")
    add("--replicas", type=int, default=3, help="Replicas of each stream")
    add("--size", type=int, default=128, help=f"Bytes in a message, {traffic.STAMP.size} at least")
    add("--batch", type=int, default=10, help="Messages in an atomic batch")
    add("--pause", type=float, default=0.01, help="Seconds that a user waits between tasks")
    add("--audit", default="", include_in_web_ui=False, help="A file for the counts, as JSON")


@events.init.add_listener
def start_coordinator(environment: Environment, **_: object) -> None:
    NatsUser.coordinator = Coordinator(environment)


class NatsUser(User):
    """A Locust user with a NATS connection of its own."""

    abstract = True
    coordinator: Coordinator

    def wait_time(self) -> float:
        return float(self.environment.parsed_options.pause)

    def on_start(self) -> None:
        assert self.coordinator.session is not None, "the run did not start"
        self.session: Session = self.coordinator.session
        self.connection = call(self.session.connect())


class Publisher(NatsUser):
    """Publishes events one at a time, and waits for each ack."""

    def on_start(self) -> None:
        super().on_start()
        self.producer = self.session.event_producer(self.connection, batched=False)

    @task
    def publish(self) -> None:
        call(self.session.timed("publish", "acked", self.producer.send))


class BatchPublisher(NatsUser):
    """Publishes events in atomic batches."""

    def on_start(self) -> None:
        super().on_start()
        self.producer = self.session.event_producer(self.connection, batched=True)

    @task
    def commit(self) -> None:
        call(self.session.timed("batch", "acked", self.producer.send))


class Requester(NatsUser):
    """Makes core NATS requests, which any process of the run answers."""

    @task
    def request(self) -> None:
        ask = functools.partial(
            traffic.request_echo, self.connection, self.session.settings.size_bytes
        )
        call(self.session.timed("request", "answered", ask))


class QueueWorker(NatsUser):
    """Adds jobs to one shared work queue, and works on anyone's."""

    def on_start(self) -> None:
        super().on_start()
        self.producer = self.session.job_producer(self.connection)
        call(self.session.add_worker(self.connection))

    @task
    def submit(self) -> None:
        call(self.session.timed("job", "acked", self.producer.send))


class GroupMember(NatsUser):
    """Publishes under keys of its own, and is a member of one shared message group."""

    def on_start(self) -> None:
        super().on_start()
        keys = [self.session.keyed_producer(self.connection) for _ in range(KEYS_PER_USER)]
        self.turns = itertools.cycle([key for key in keys for _ in range(BURST)])
        call(self.session.add_member(self.connection))

    @task
    def publish(self) -> None:
        call(self.session.timed("keyed", "acked", next(self.turns).send))
