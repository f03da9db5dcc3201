"""Workloads that `nats bench` drives. Each finds a broker without streams."""

import csv
import json
import statistics
import subprocess
import time
from pathlib import Path

from loadtest.bench.case import Case, RunError, Sample, nats, nats_command
from loadtest.brokers import Broker

STREAM = "benchstream"
SUBJECTS = 100
WINDOW = 1000
# `nats bench sub` does not say when it has subscribed, and a probe would start its clock.
SUBSCRIBE_S = 1
DRAIN_TIMEOUT_S = 60


def publish_async(broker: Broker, case: Case) -> Sample:
    return _publish(broker, case, "async", f"--batch={WINDOW}")


def publish_sync(broker: Broker, case: Case) -> Sample:
    return _publish(broker, case, "sync")


def publish_atomic(broker: Broker, case: Case) -> Sample:
    return _publish(broker, case, "atomic", f"--batch={case.batch}")


def consume(broker: Broker, case: Case) -> Sample:
    publish_async(broker, case)
    return consume_stored(broker, case)


def consume_stored(broker: Broker, case: Case) -> Sample:
    return _bench(broker, case, "js", "consume", f"--batch={WINDOW}")


def kv_put(broker: Broker, case: Case) -> Sample:
    return _bench(broker, case, "kv", "put", f"--replicas={case.replicas}")


def kv_get(broker: Broker, case: Case) -> Sample:
    kv_put(broker, case)
    return _bench(broker, case, "kv", "get")


def kv_at_random(broker: Broker, case: Case, verb: str, keys: int) -> Sample:
    """Puts or gets in a bucket that may already hold the keys."""
    creating = [f"--replicas={case.replicas}"] if verb == "put" else []
    return _bench(broker, case, "kv", verb, f"--randomize={keys}", *creating)


def publish_to_existing(broker: Broker, case: Case, *options: str) -> Sample:
    spread = "--multisubject", f"--multisubjectmax={SUBJECTS}", f"--batch={WINDOW}"
    return _bench(broker, case, "js", "pub", "async", "bench", *spread, *options)


def core(broker: Broker, case: Case) -> Sample:
    """The rate at which one subscriber receives what publishers send as fast as they can."""
    results = broker.directory / "subscriber.csv"
    subscribe = nats_command(broker, "bench", "sub", "bench", *_options(case, results))
    with subprocess.Popen(subscribe, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as sub:
        try:
            time.sleep(SUBSCRIBE_S)
            _bench(broker, case, "pub", "bench")
            _, said = sub.communicate(timeout=DRAIN_TIMEOUT_S)
        except subprocess.TimeoutExpired as late:
            raise RunError(f"the subscriber did not get every message: {late.stderr!r}") from None
        finally:
            sub.kill()
    if sub.returncode:
        raise RunError(f"the subscriber failed: {said!r}")
    return _read(results, case)


def _publish(broker: Broker, case: Case, mode: str, *options: str) -> Sample:
    config = {
        "name": STREAM,
        "subjects": ["bench.*"],
        "storage": "file",
        "num_replicas": case.replicas,
        "allow_atomic": mode == "atomic",
    }
    created = nats(
        broker, "request", "--raw", f"$JS.API.STREAM.CREATE.{STREAM}", json.dumps(config)
    )
    if "config" not in json.loads(created or "{}"):
        raise RunError(f"the stream was not created: {created}")
    spread = "--multisubject", f"--multisubjectmax={SUBJECTS}"
    sample = _bench(broker, case, "js", "pub", mode, "bench", *spread, *options)
    stored = json.loads(nats(broker, "stream", "info", "--json", STREAM))["state"]["messages"]
    if stored != case.messages:
        raise RunError(f"{stored:,} of {case.messages:,} messages were stored")
    return sample


def _bench(broker: Broker, case: Case, *arguments: str) -> Sample:
    results = broker.directory / "bench.csv"
    options = *_options(case, results), f"--clients={case.clients}"
    nats(broker, "bench", *arguments, *options)
    return _read(results, case)


def _options(case: Case, results: Path) -> list[str]:
    sizes = [f"--msgs={case.messages}", f"--size={case.size_bytes}"]
    return [*sizes, "--no-progress", f"--csv={results}"]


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
