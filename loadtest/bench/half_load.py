"""Latency at half of a broker's own top rate, with loadtest/clients/paced."""

import json

from loadtest.bench.case import Case, Sample, delete_streams, go_client
from loadtest.brokers import Broker

PACED_S = 3


def half_load(broker: Broker, case: Case) -> Sample:
    rate = _publish(broker, case, case.messages, 0).per_s / 2
    delete_streams(broker)
    return _publish(broker, case, int(rate * PACED_S), rate)


def _publish(broker: Broker, case: Case, messages: int, rate: float) -> Sample:
    output = go_client("paced", broker.urls[0], case, messages=messages, rate=rate)
    return Sample(**json.loads(output))
