"""The shapes of load whose cost is counted, as stock clients send them.

Each function sets its streams up, and returns the number of operations and a function that starts
them. Each operation ends with a call of `bed.done`.
"""

from functools import partial

from msgspec import json

from tests.sim.fakes.world import Violation
from tests.sim.workload.connection import header_block
from tests.sim.workload.consumer_clients import ACK, pull_subject

_BODY = b"x" * 128
_CLIENTS = 32
_PULL = pull_subject("LOAD", "C")
_PULL_BATCH = 500
_KEYS = 100


def service(bed, count=1600):
    """Many clients each publish with an id to a new subject and wait, and a consumer keeps up."""

    def operation(connection, client, number, done):
        header = header_block({"Nats-Msg-Id": number})
        connection.request(b"LOAD.order.%d" % number, _BODY, _expect(b'"seq":', done), header)

    bed.create_stream("LOAD")
    _follow(bed, count)
    return count, _in_turn(bed, _CLIENTS, count, operation)


def events(bed, count=800):
    """Many clients each append guarded atomic batches of three, and a consumer keeps up."""
    last_seqs = [0] * _CLIENTS

    def operation(connection, client, number, done):
        def header(place, fields):
            return header_block({"Nats-Batch-Id": number, "Nats-Batch-Sequence": place} | fields)

        def opened(subject, reply, status, payload):
            if status or payload:
                raise Violation(f"a batch is refused: {status} {payload}")
            connection.publish(b"LOAD.%d.2" % client, _BODY, header(2, {}))
            commit = header(3, {"Nats-Batch-Commit": 1})
            connection.request(b"LOAD.%d.3" % client, _BODY, committed, commit)

        def committed(*message):
            last_seqs[client] = json.decode(message[3]).get("seq")
            _expect(b'"count":3', done)(*message)

        guard = {
            "Nats-Expected-Last-Subject-Sequence": last_seqs[client],
            "Nats-Expected-Last-Subject-Sequence-Subject": f"LOAD.{client}.*",
        }
        connection.request(b"LOAD.%d.1" % client, _BODY, opened, header(1, guard))

    bed.create_stream("LOAD", allow_atomic=True)
    _follow(bed, 3 * count)
    return count, _in_turn(bed, _CLIENTS, count, operation)


def queue(bed, count=960):
    """Many workers each fetch one job of a WorkQueue, and have its ack confirmed."""

    def operation(connection, client, number, done):
        def fetched(subject, reply, header, payload):
            _expect(_BODY, lambda: connection.unsubscribe(inbox))(subject, reply, header, payload)
            connection.request(reply, ACK, _expect(b"", done))

        inbox = connection.subscribe(fetched)
        connection.publish(_PULL, b'{"batch":1,"expires":30000000000}', reply=inbox)

    bed.create_stream("LOAD", retention="workqueue")
    bed.run(count, _in_bulk(bed, count, lambda number: b"LOAD.%d" % number))
    bed.create_consumer("LOAD", "C")
    return count, _in_turn(bed, _CLIENTS, count, operation)


def streams(bed, count=3000):
    """One client keeps 1,000 messages in flight, over 100 streams in turn."""
    for number in range(100):
        bed.create_stream(f"LOAD{number}")
    return count, _in_bulk(bed, count, lambda number: b"LOAD%d.a" % (number % 100))


def sync(bed, count=300):
    """One client publishes one message at a time."""
    bed.create_stream("LOAD")
    return count, _in_bulk(bed, count, _key, window=1)


def pipeline(bed, count=150):
    """One message at a time is published, delivered on another node and acked."""
    awaited = []

    def operation(connection, client, number, done):
        awaited[:] = done, lambda: None
        connection.request(_key(number), _BODY, _expect(b'"seq":', lambda: awaited.pop()()))

    def delivered(subject, reply, header, payload):
        worker.publish(reply, ACK)
        _expect(_BODY, awaited.pop())(subject, reply, header, payload)

    bed.create_stream("LOAD")
    bed.create_consumer("LOAD", "C")
    start, worker = _in_turn(bed, 1, count, operation), bed.connect()
    worker.publish(_PULL, json.encode({"batch": count}), reply=worker.subscribe(delivered))
    return count, start


def get(bed, count=300):
    """One client reads one key at a time."""

    def operation(connection, client, number, done):
        connection.request(b"$JS.API.DIRECT.GET.LOAD." + _key(number), b"", _expect(_BODY, done))

    bed.create_stream("LOAD", allow_direct=True, max_msgs_per_subject=1)
    start = _in_turn(bed, 1, count, operation)
    bed.run(_KEYS, _in_bulk(bed, _KEYS, _key))
    return count, start


def request(bed, count=300):
    """One core NATS request at a time is answered on another node."""

    def operation(connection, client, number, done):
        connection.request(b"echo", _BODY, _expect(_BODY, done))

    start, responder = _in_turn(bed, 1, count, operation), bed.connect()
    responder.subscribe(lambda _, reply, header, body: responder.publish(reply, body), b"echo")
    return count, start


WORKLOADS = {
    each.__name__: each for each in (service, events, queue, streams, sync, pipeline, get, request)
}


def _key(number):
    return b"LOAD.%d" % (number % _KEYS)


def _expect(text, then):
    """Return a handler that calls `then`, if the message has this text and is no error."""

    def handler(subject, reply, header, payload):
        if text not in payload or b'"error"' in payload or header.startswith(b"NATS/1.0 "):
            raise Violation(f"an operation gets {header} {payload}")
        then()

    return handler


def _in_turn(bed, clients, count, operation):
    """Share the operations among new connections, which each do one at a time."""
    connections = [bed.connect() for _ in range(clients)]

    def step(client, number):
        def done():
            bed.done()
            step(client, number + clients)

        if number < count:
            operation(connections[client], client, number, done)

    return lambda: [step(client, client) for client in range(clients)]


def _in_bulk(bed, count, subject_of, window=1000):
    """Publish from one new connection, with `window` messages in flight."""
    connection, numbers = bed.connect(), iter(range(count))

    def send():
        if (number := next(numbers, None)) is not None:
            connection.request(subject_of(number), _BODY, _expect(b'"seq":', acked))

    def acked():
        bed.done()
        send()

    return lambda: [send() for _ in range(window)]


def _follow(bed, count):
    """Pull and ack `count` messages, with a pull always waiting. The run waits for them."""
    bed.create_consumer("LOAD", "C")
    connection = bed.connect()

    def delivered(subject, reply, header, payload):
        _expect(_BODY, partial(connection.publish, reply, ACK))(subject, reply, header, payload)
        bed.unconsumed -= 1
        if (count - bed.unconsumed) % _PULL_BATCH == 0:
            pull()

    bed.unconsumed, inbox = count, connection.subscribe(delivered)
    pull = partial(connection.publish, _PULL, json.encode({"batch": _PULL_BATCH}), reply=inbox)
    pull()
    pull()
