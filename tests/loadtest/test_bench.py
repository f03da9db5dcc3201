import asyncio
from types import SimpleNamespace

import pytest

from loadtest.bench import groups, report, work_queue
from loadtest.bench.case import Case, Sample
from loadtest.bench.workloads import WORKLOADS
from tests.support import tools

JOB = Case("workqueue", replicas=3, size_bytes=128, messages=1000, rounds=6)
SOUND = {"rounds_s": [1] * 6, "refused": 0, "timeouts": 0, "remaining": 1000, "live_bytes": 10**8}


@pytest.mark.parametrize("name", ["async", "sync", "atomic", "consume", "kv-get"])
async def test_nats_bench_runs_to_its_end(server, tmp_path, name):
    tools.pinned("nats")
    broker = SimpleNamespace(urls=server.urls, directory=tmp_path)

    sample = await asyncio.to_thread(WORKLOADS[name].run, broker, Case(name, 1, 128, 200))

    assert sample.per_s > 0


@pytest.mark.parametrize(("name", "stored"), [("connections", [401]), ("streams", [5] * 100)])
async def test_publishers_spread_their_messages(jetray_server, name, stored):
    """Each stream also takes one message to warm up."""
    tools.require_program("go")

    sample = await asyncio.to_thread(WORKLOADS[name].run, jetray_server, Case(name, 1, 128, 400))

    streams = (await (await jetray_server.raw()).api("STREAM.LIST"))["streams"]
    assert [stream["state"]["messages"] for stream in streams] == stored
    assert 0 < sample.p50_us <= sample.p99_us


async def test_partitions_keep_each_key_in_order(jetray_server):
    tools.require_program("go")

    sample = await asyncio.to_thread(groups.keyed, jetray_server, Case("group", 1, 128, 40))

    assert (sample.note, sample.faults) == ("8 partitions", ())


@pytest.mark.parametrize("replicas", [1, 3])
async def test_acked_job_can_be_published_again_at_once(jetray_cluster, replicas):
    tools.require_program("go")
    case = Case("workqueue", replicas, size_bytes=128, messages=2000, rounds=7)

    outcome = await asyncio.to_thread(work_queue.recycle_jobs, jetray_cluster.url, case)

    assert (outcome.refused, outcome.timeouts, outcome.remaining) == (0, 0, 2000)


@pytest.mark.parametrize(
    ("change", "disk_bytes", "faults"),
    [
        ({}, 2 * 10**8, ()),
        ({}, 10**9, ("the disk was not reclaimed",)),
        ({"refused": 1}, 0, ("republishes were refused",)),
        ({"timeouts": 1}, 0, ("requests timed out",)),
        ({"remaining": 999}, 0, ("jobs were lost or doubled",)),
        ({"rounds_s": [1, 1, 1, 2, 2, 2]}, 0, ("the rounds slowed down",)),
    ],
)
def test_work_queue_names_what_went_wrong(change, disk_bytes, faults):
    outcome = work_queue.Outcome(**SOUND | change)
    assert work_queue.judge(JOB, outcome, disk_bytes).faults == faults


def test_ratio_is_of_medians_and_absent_after_a_failure():
    results = {
        "jetray": {JOB: [Sample(10), Sample(3000), Sample(9000)]},
        "rival": {JOB: [Sample(1000), Sample(1200), Sample(1300)]},
        "broken": {JOB: []},
    }
    assert list(report.rows(results)) == [
        ["workqueue, R3, 128 B", "msgs/s", "3,000", "1,200", "2.50", "failed", ""]
    ]
