"""The work-queue job of loadtest/clients/workqueue, and the promises that it checks."""

import os
import statistics
from contextlib import suppress
from pathlib import Path

import msgspec

from loadtest.bench.case import Case, Sample, go_client
from loadtest.brokers import Broker

JOBS_PER_WORKER = 5
# The last rounds may take this much longer than the first before that counts as slowing down.
SLOWDOWN = 1.5
DISK_FACTOR = 3
DISK_SLACK_BYTES = 64 << 20


class Outcome(msgspec.Struct):
    """The JSON that loadtest/clients/workqueue prints."""

    rounds_s: list[float]
    refused: int
    timeouts: int
    remaining: int
    live_bytes: int


def _file_bytes(directory: Path) -> dict[Path, int]:
    sizes = {}
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                sizes[Path(parent, name)] = Path(parent, name).lstat().st_blocks * 512
    return sizes


def recycle_jobs(url: str, case: Case) -> Outcome:
    workers = case.messages // JOBS_PER_WORKER
    output = go_client(
        "workqueue", url, case, jobs=case.messages, workers=workers, rounds=case.rounds
    )
    return msgspec.json.decode(output, type=Outcome)


def judge(case: Case, outcome: Outcome, replica_bytes: int) -> Sample:
    workers = case.messages // JOBS_PER_WORKER
    third = max(1, case.rounds // 3)
    first = workers / statistics.median(outcome.rounds_s[:third])
    last = workers / statistics.median(outcome.rounds_s[-third:])
    kept = {
        "republishes were refused": outcome.refused == 0,
        "requests timed out": outcome.timeouts == 0,
        "jobs were lost or doubled": outcome.remaining == case.messages,
        "the rounds slowed down": last * SLOWDOWN >= first,
        "the disk was not reclaimed": (
            replica_bytes < DISK_FACTOR * outcome.live_bytes + DISK_SLACK_BYTES
        ),
    }
    return Sample(
        workers * case.rounds / sum(outcome.rounds_s),
        note=(
            f"{outcome.refused:,} refused, {outcome.timeouts:,} timed out, "
            f"{outcome.remaining:,} remain; first rounds {first:,.0f}/s, last {last:,.0f}/s; "
            f"{replica_bytes / 1e6:.0f} MB a replica for {outcome.live_bytes / 1e6:.0f} MB live"
        ),
        faults=tuple(fault for fault, held in kept.items() if not held),
    )


def work_queue(broker: Broker, case: Case) -> Sample:
    before = _file_bytes(broker.directory)
    outcome = recycle_jobs(broker.urls[0], case)
    # File by file, so that an earlier run's files, deleted meanwhile, are no credit to this one.
    after = _file_bytes(broker.directory)
    grown_bytes = sum(max(size - before.get(path, 0), 0) for path, size in after.items())
    return judge(case, outcome, grown_bytes // case.replicas)
