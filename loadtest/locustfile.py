"""Locust users for any NATS server: `locust -f loadtest/locustfile.py -H nats://HOST:4222`."""

import itertools
import random
import time
from typing import Any

from gevent import Greenlet
from locust import events, task
from locust.env import Environment
from locust.exception import StopUser

from jetray.locust import NatsUser
from jetray.login import DEFAULT_URL
from loadtest.scenarios import messages, streams
from loadtest.scenarios.coordinator import Coordinator
from loadtest.scenarios.streams import EVENTS, JOBS, KEYED

KEYS_PER_USER = 8
BURST = 2  # messages for one key before the next has its turn


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    parser.set_defaults(host=DEFAULT_URL)
    add = parser.add_argument
    add("--replicas", type=int, default=3, help="Replicas of each stream")
    add("--subjects", default="", help="Subjects of events, with commas. An id replaces * and >.")
    add("--ids", type=int, default=1000, help="How many ids the wildcards of --subjects take")
    add("--size", type=int, default=128, help="Bytes in a message, without --payloads")
    add("--batch", type=int, default=10, help="Messages in an atomic batch")
    add("--pause", type=float, default=0.01, help="Seconds that a user waits between tasks")
    # The web UI's page holds the value of each of its options, and any visitor may set them.
    hidden = {"default": "", "include_in_web_ui": False}
    add("--token", **hidden, env_var="NATS_TOKEN", help="The client token")
    add("--payloads", **hidden, help="A UTF-8 file with one payload on each line")
    add("--audit", **hidden, help="A file for the counts, as JSON")


@events.init.add_listener
def start_coordinator(environment: Environment, **_: object) -> None:
    AuditedUser.coordinator = Coordinator(environment)


class AuditedUser(NatsUser):
    """A user of the run's session. It retries its writes, so an outage is no failure."""

    abstract = True
    timeout_s = streams.ATTEMPT_S
    reports_connections = False
    coordinator: Coordinator

    def __init__(self, environment: Environment) -> None:
        self.login = self.coordinator.login()
        super().__init__(environment)

    def wait_time(self) -> float:
        return float(self.environment.parsed_options.pause)

    def on_start(self) -> None:
        if self.coordinator.session is None:
            raise StopUser("the run did not start")
        self.session = self.coordinator.session


class Publisher(AuditedUser):
    """Publishes events one at a time, and waits for each ack."""

    def on_start(self) -> None:
        super().on_start()
        self.producer = self.session.producer(self.client.connection, EVENTS)

    @task
    def publish(self) -> None:
        self.session.send(self.client, "publish", self.producer)


class BatchPublisher(AuditedUser):
    """Publishes events in atomic batches."""

    def on_start(self) -> None:
        super().on_start()
        self.producer = self.session.producer(self.client.connection, EVENTS, batched=True)

    @task
    def commit(self) -> None:
        self.session.send(self.client, "batch", self.producer)


class Requester(AuditedUser):
    """Makes core NATS requests, which any process of the run answers."""

    @task
    def request(self) -> None:
        if self.session.is_finishing:
            time.sleep(streams.RETRY_PAUSE_S)
            return
        payload = random.choice(self.session.settings.payloads)
        with self.client.measure("request", "answered", len(payload)):
            messages.request_echo(self.client.connection, payload)


class ReadingUser(AuditedUser):
    """A user who also reads `stream`, on the same connection, until the user stops."""

    abstract = True
    stream: str
    _reading: "Greenlet[[], None] | None" = None

    def on_start(self) -> None:
        super().on_start()
        self._reading = self.session.read(self.client.connection, self.stream)

    def on_stop(self) -> None:
        if self._reading is not None:
            self._reading.kill()


class QueueWorker(ReadingUser):
    """Adds jobs to one shared work queue, and works on anyone's."""

    stream = JOBS

    def on_start(self) -> None:
        super().on_start()
        self.producer = self.session.producer(self.client.connection, JOBS)

    @task
    def submit(self) -> None:
        self.session.send(self.client, "job", self.producer)


class GroupMember(ReadingUser):
    """Publishes under keys of its own, and is a member of one shared message group."""

    stream = KEYED

    def on_start(self) -> None:
        super().on_start()
        keys = [self.session.producer(self.client.connection, KEYED) for _ in range(KEYS_PER_USER)]
        self.turns = itertools.cycle([key for key in keys for _ in range(BURST)])

    @task
    def publish(self) -> None:
        self.session.send(self.client, "keyed", next(self.turns))
