"""Backing up and restoring a stream with the `nats` CLI, in messages a second."""

import json
import tempfile
import time
from dataclasses import replace

from loadtest.bench import load
from loadtest.bench.case import Case, RunError, Sample, nats
from loadtest.bench.python_client import STREAM
from loadtest.brokers import Broker

CATCH_UP_S = 300
POLL_S = 0.02


def backup(broker: Broker, case: Case) -> Sample:
    load.run(broker, replace(case, workload="async"))
    _wait_for_replicas(broker, case)
    with tempfile.TemporaryDirectory(dir=broker.directory) as path:
        start_s = time.perf_counter()
        nats(broker, "backup", "stream", STREAM, path, "--no-progress")
        return Sample(case.messages / (time.perf_counter() - start_s))


def restore(broker: Broker, case: Case) -> Sample:
    """Time a restore until every replica has it. nats-server answers when only one has."""
    load.run(broker, replace(case, workload="async"))
    with tempfile.TemporaryDirectory(dir=broker.directory) as path:
        nats(broker, "backup", "stream", STREAM, path, "--no-progress")
        nats(broker, "stream", "rm", "--force", STREAM)
        start_s = time.perf_counter()
        nats(broker, "backup", "restore", "stream", path, "--no-progress")
        answered_s = time.perf_counter() - start_s
        _wait_for_replicas(broker, case)
        note = f"{case.messages / answered_s:,.0f}/s until the answer"
        return Sample(case.messages / (time.perf_counter() - start_s), note=note)


def _wait_for_replicas(broker: Broker, case: Case) -> None:
    end_s = time.monotonic() + CATCH_UP_S
    while time.monotonic() < end_s:
        info = json.loads(nats(broker, "request", "--raw", f"$JS.API.STREAM.INFO.{STREAM}", "{}"))
        if "state" in info and info["state"]["messages"] != case.messages:
            raise RunError(f"it has {info['state']['messages']:,} of {case.messages:,} messages")
        peers = info.get("cluster", {}).get("replicas", [])
        if sum(peer["current"] and not peer.get("lag") for peer in peers) == case.replicas - 1:
            return
        time.sleep(POLL_S)
    raise RunError("the replicas did not catch up")
