"""Backing up and restoring a stream with the `nats` CLI, in messages a second."""

import tempfile
import time

from loadtest.bench.case import Case, Sample, nats
from loadtest.bench.cli_workloads import STREAM, publish_async
from loadtest.brokers import Broker


def backup(broker: Broker, case: Case) -> Sample:
    publish_async(broker, case)
    with tempfile.TemporaryDirectory(dir=broker.directory) as path:
        return _timed(broker, case, "stream", STREAM, path)


def restore(broker: Broker, case: Case) -> Sample:
    publish_async(broker, case)
    with tempfile.TemporaryDirectory(dir=broker.directory) as path:
        _timed(broker, case, "stream", STREAM, path)
        nats(broker, "stream", "rm", "--force", STREAM)
        return _timed(broker, case, "restore", "stream", path)


def _timed(broker: Broker, case: Case, *arguments: str) -> Sample:
    start_s = time.perf_counter()
    nats(broker, "backup", *arguments, "--no-progress")
    return Sample(case.messages / (time.perf_counter() - start_s))
