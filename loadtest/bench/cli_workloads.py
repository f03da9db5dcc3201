"""Workloads that `nats bench` drives."""

import csv
import statistics
from pathlib import Path

from loadtest.bench.case import Case, Sample, nats
from loadtest.brokers import Broker

STREAM = "benchstream"
SUBJECTS = 100
WINDOW = 1000


def kv_put(broker: Broker, case: Case) -> Sample:
    return _bench(broker, case, "kv", "put", f"--replicas={case.replicas}")


def kv_at_random(broker: Broker, case: Case, verb: str, keys: int) -> Sample:
    """Puts or gets in a bucket that may already hold the keys."""
    creating = [f"--replicas={case.replicas}"] if verb == "put" else []
    return _bench(
        broker, case, "kv", verb, f"--randomize={keys}", f"--clients={case.clients}", *creating
    )


def publish_to_existing(broker: Broker, case: Case, *options: str) -> Sample:
    spread = "--multisubject", f"--multisubjectmax={SUBJECTS}", f"--batch={WINDOW}"
    return _bench(broker, case, "js", "pub", "async", "bench", *spread, *options)


def _bench(broker: Broker, case: Case, *arguments: str) -> Sample:
    results = broker.directory / "bench.csv"
    sizes = f"--msgs={case.messages}", f"--size={case.size_bytes}"
    nats(broker, "bench", *arguments, *sizes, "--no-progress", f"--csv={results}")
    return _read(results, case)


def _read(results: Path, case: Case) -> Sample:
    """Clients start together, so the run is as long as the slowest of them."""
    with results.open(newline="") as file:
        clients = list(csv.DictReader(file))

    def latency_us(column: str) -> float | None:
        values = [float(client[column]) for client in clients if column in client]
        return statistics.median(values) if values else None

    seconds = max(float(client["DurationSecs"]) for client in clients)
    return Sample(
        case.messages / seconds,
        latency_us("P50LatencyMicroSecs"),
        latency_us("P99LatencyMicroSecs"),
    )
