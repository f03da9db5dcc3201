"""Workloads that loadtest/clients/publishers drives. Each finds a broker without streams."""

import json

from loadtest.bench.case import Case, Sample, delete_streams, go_client
from loadtest.brokers import Broker

CONNECTIONS = 200
STREAMS = 100
PACED_S = 3


def connections(broker: Broker, case: Case) -> Sample:
    """Each connection waits for its ack before it publishes again."""
    return _publish(broker, case, case.messages, connections=CONNECTIONS, window=1)


def streams(broker: Broker, case: Case) -> Sample:
    return _publish(broker, case, case.messages, streams=STREAMS)


def half_load(broker: Broker, case: Case) -> Sample:
    """Publish at half of this broker's own top rate."""
    rate = _publish(broker, case, case.messages).per_s / 2
    delete_streams(broker)
    return _publish(broker, case, int(rate * PACED_S), rate=rate)


def _publish(broker: Broker, case: Case, messages: int, **shape: float) -> Sample:
    output = go_client("publishers", broker.urls[0], case, messages=messages, **shape)
    return Sample(**json.loads(output))
