"""The messages that Locust's users send and receive.

Writes are retried through leader changes and restarts, as a careful application would, so an
outage shows as latency. A header of every stored message says who sent it and when.
"""

import random
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from nats.aio.client import Client
from nats.aio.msg import Msg

from jetray.client import Event
from jetray.locust import Connection
from loadtest.scenarios import streams
from loadtest.scenarios.audit import Acked, Received
from loadtest.scenarios.streams import ECHO, EVENTS, JOBS, KEYED, WORKERS

# Its value is the producer, the message's number, its batch's size, and the time of sending.
STAMP = "Loadtest-Stamp"
PER_FETCH = {EVENTS: 256, JOBS: 1, KEYED: 8}
# A group's member refuses one message in so many at first, which tempts the next to overtake it.
REFUSE_EVERY = 5
REFUSED_S = 0.1


class Producer:
    """Sends numbered messages to a stream, one or one batch at a time.

    `subjects` takes the producer's id and a number of messages, and returns a subject for each.
    """

    def __init__(
        self,
        connection: Connection,
        stream: str,
        subjects: Callable[[str, int], list[str]],
        payloads: list[bytes],
        batch_size: int | None = None,
    ) -> None:
        self._connection = connection
        self._stream = stream
        self._subjects = subjects
        self._payloads = payloads
        self._batch_size = batch_size
        self._id = uuid.uuid4().hex
        self._count = 0
        self._first_payload = random.randrange(len(payloads))

    def send(self) -> tuple[Acked, int]:
        """Publish the next message or batch, and return the ack and the bytes of its payloads.

        After a failure, the next call sends the same numbers again.
        """
        size, now = self._batch_size or 1, time.time()
        events = [
            Event(
                subject,
                self._payloads[(self._first_payload + number) % len(self._payloads)],
                {STAMP: f"{self._id} {number} {size} {now}"},
            )
            for number, subject in enumerate(self._subjects(self._id, size), self._count)
        ]
        streams.retry(lambda: self._attempt(events))
        self._count += size
        return Acked(self._id, self._count), sum(len(each.data) for each in events)

    def _attempt(self, events: list[Event]) -> None:
        id = f"{self._id}-{self._count}"
        if self._batch_size:
            self._connection.append(self._stream, events, id=id)
            return
        [event] = events
        # With the stream named, no mapping or change of subjects can take it to another one.
        headers = {**event.headers, "Nats-Msg-Id": id, "Nats-Expected-Stream": self._stream}
        self._connection.publish(event.subject, event.data, headers=headers)


class Reader:
    """Pulls from a durable consumer, and passes on each message's observation, age and size."""

    def __init__(
        self,
        connection: Connection,
        stream: str,
        consumer: str,
        on_message: Callable[[str, Received, float, int], None],
    ) -> None:
        self._connection = connection
        self._stream = stream
        self._consumer = consumer
        self._on_message = on_message

    def run(self) -> None:
        connection, names = self._connection, (self._stream, self._consumer)
        batch = PER_FETCH[self._stream]
        while True:
            try:
                ready = connection.fetch(*names, batch) if batch > 1 else []
                self._handle(ready or connection.wait_for_message(*names, streams.ATTEMPT_S))
            except streams.OUTAGE:
                time.sleep(streams.RETRY_PAUSE_S)  # whatever was not acked comes again

    def _handle(self, messages: list[Msg]) -> None:
        done, refused = list[Msg](), list[Msg]()
        for message in messages:
            (done if self._observe(message) else refused).append(message)
        self._connection.nak(refused, REFUSED_S)
        self._connection.ack(done)

    def _observe(self, message: Msg) -> bool:
        """Pass a message on, unless another program sent it. Returns whether to ack it."""
        if not (stamp := (message.headers or {}).get(STAMP)):
            return True
        producer, number, size, sent = stamp.split()
        metadata, is_keyed = message.metadata, self._stream == KEYED
        delivery = metadata.sequence.consumer if is_keyed else 0
        observation = Received(producer, int(number), int(size), metadata.sequence.stream, delivery)
        self._on_message(self._stream, observation, time.time() - float(sent), len(message.data))
        return not (is_keyed and metadata.num_delivered == 1 and int(number) % REFUSE_EVERY == 0)


class EchoService:
    """Answers `request_echo`, as one member of a queue group."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._client = streams.retry(lambda: connection.run(self._subscribe))

    def run(self) -> None:
        """Subscribe again after each outage."""
        while True:
            time.sleep(streams.RETRY_PAUSE_S)
            if not self._client.is_connected:
                with suppress(*streams.OUTAGE):
                    self._client = self._connection.run(self._subscribe)

    async def _subscribe(self, client: Client) -> Client:
        async def echo(request: Msg) -> None:
            await client.publish(request.reply, request.data, headers=request.headers)

        await client.subscribe(ECHO, queue=WORKERS, cb=echo)
        await client.flush()
        await client.flush()  # the first one's ping overtakes the subscription
        return client


def request_echo(connection: Connection, payload: bytes) -> None:
    headers = {STAMP: uuid.uuid4().hex}
    reply = connection.request(ECHO, payload, headers=headers)
    if (reply.data, reply.headers) != (payload, headers):
        raise ValueError("the reply belongs to another request")
