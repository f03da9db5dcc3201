"""One process's share of a Locust run: its producers, its readers and their observations."""

import logging
import time
import uuid
from contextlib import suppress

import gevent
from gevent.pool import Group
from locust.env import Environment
from locust.log import greenlet_exception_logger

from jetray.locust import Connection, NatsClient
from loadtest.scenarios import streams
from loadtest.scenarios.audit import Observation, Received
from loadtest.scenarios.messages import EchoService, Producer, Reader
from loadtest.scenarios.settings import CannotRun, Settings
from loadtest.scenarios.streams import EVENTS, JOBS, KEYED, WORKERS

log = logging.getLogger("loadtest")


class _OutOfTime(Exception):
    """Unlike `TimeoutError`, it is not retried."""


class Session:
    """Reads what the run's users send, and drains at the end of the run."""

    def __init__(
        self, environment: Environment, settings: Settings, connection: Connection
    ) -> None:
        self.settings = settings
        self.is_finishing = False
        self._environment = environment
        self._connection = connection
        self._name = uuid.uuid4().hex
        self._observations: list[Observation] = []
        self._writes_in_flight = 0
        self._echoing = Group()
        self._reading = Group()
        # A process reads its own events, so that their latency uses one clock. Subjects from
        # `--subjects` do not say which process sent them, so those share a consumer.
        self._consumers = {
            EVENTS: WORKERS if settings.patterns else self._name,
            JOBS: WORKERS,
            KEYED: WORKERS,
        }

    def start(self) -> None:
        for stream, consumer in self._consumers.items():
            subjects = "" if consumer == WORKERS else f"locust.events.{self._name}.*"
            streams.create_consumer(self._connection, stream, consumer, subjects)
        self._echoing.spawn(EchoService(self._connection).run)
        for stream in self._consumers:
            self.read(self._connection, stream)

    def read(self, connection: Connection, stream: str) -> "gevent.Greenlet[[], None]":
        """Start to read a stream, until the run ends or the returned greenlet is killed."""
        reader = Reader(connection, stream, self._consumers[stream], self._on_message)
        greenlet = self._reading.spawn(lambda: None if self.is_finishing else reader.run())
        greenlet.link_exception(greenlet_exception_logger(log))
        return greenlet

    def producer(self, connection: Connection, stream: str, *, batched: bool = False) -> Producer:
        settings = self.settings
        prefix = {EVENTS: f"events.{self._name}", JOBS: "jobs", KEYED: "keyed"}[stream]

        def subjects(producer: str, count: int) -> list[str]:
            if stream == EVENTS and settings.patterns:
                return settings.subjects(count)
            return [f"locust.{prefix}.{producer}"] * count

        batch_size = settings.batch_size if batched else None
        return Producer(connection, stream, subjects, settings.payloads, batch_size)

    def send(self, client: NatsClient, kind: str, producer: Producer) -> None:
        """Have a producer send once, and report that as one request however often it is tried."""
        if self.is_finishing:
            time.sleep(streams.RETRY_PAUSE_S)
            return
        self._writes_in_flight += 1
        try:
            with client.measure(kind, "acked") as measured:
                acked, measured.size_bytes = producer.send()
                self._observations.append(acked)
        finally:
            self._writes_in_flight -= 1

    def pop_observations(self) -> list[Observation]:
        observations, self._observations = self._observations, []
        return observations

    def finish(self) -> None:
        """Send no more, and let what was sent arrive. What has not come in time counts as lost."""
        self.is_finishing = True
        while self._writes_in_flight:
            time.sleep(streams.RETRY_PAUSE_S)
        limit = gevent.Timeout(streams.GIVE_UP_S, _OutOfTime)
        with suppress(_OutOfTime, CannotRun, *streams.OUTAGE), limit:
            for stream, consumer in self._consumers.items():
                streams.wait_until_acked(self._connection, stream, consumer)
        # What another process is still sending would be read here too late for the audit.
        self._reading.kill()

    def close(self) -> None:
        self.is_finishing = True
        self._reading.kill()
        self._echoing.kill()
        self._connection.close()

    def _on_message(self, stream: str, observation: Received, age_s: float, size: int) -> None:
        self._observations.append(observation)
        if (observation.number + 1) % observation.batch_size:
            return
        event_kind = "publish" if observation.batch_size == 1 else "batch"
        self._environment.events.request.fire(
            request_type={EVENTS: event_kind, JOBS: "job", KEYED: "keyed"}[stream],
            name="delivered",
            response_time=age_s * 1000,
            response_length=size if observation.batch_size == 1 else 0,
            exception=None,
            context={},
        )
