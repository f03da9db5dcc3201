import asyncio
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from loadtest.bench import groups, half_load, load, python_client, report, work_queue
from loadtest.bench.__main__ import applicable, main
from loadtest.bench.case import Case, RunError, Sample
from loadtest.bench.workloads import WORKLOADS, Workload, measure
from tests.support import tools

JOB = Case("workqueue", replicas=3, size_bytes=128, messages=1000, rounds=6)
SOUND = {"rounds_s": [1] * 6, "refused": 0, "timeouts": 0, "remaining": 1000, "live_bytes": 10**8}


@pytest.fixture
def broker(jetray_server, tmp_path, monkeypatch):
    """One node of jetray as the benchmark sees a broker, and no pauses."""
    tools.require_program("go")
    monkeypatch.setattr(load, "SETTLE_S", 0)
    monkeypatch.setattr(half_load, "PACED_S", 0.05)
    return SimpleNamespace(urls=jetray_server.urls, directory=tmp_path, processes=[])


def tiny(workload, client="wire"):
    return Case(workload, 1, 128, messages=11, clients=3, batch=5, client=client)


@pytest.mark.parametrize("client", load.CLIENTS)
async def test_each_workload_passes_its_checks(broker, client):
    for name in python_client.WORKLOADS if client == "nats.py" else load.LOADS:
        results = await asyncio.to_thread(measure, {"jetray": broker}, tiny(name, client), 1)

        [sample] = results["jetray"]
        assert sample.per_s > 0
        assert name in ("consume", "core", "fanout") or 0 < sample.p50_us <= sample.p99_us


@pytest.mark.parametrize("name", ["kv-put", "half-load"])
async def test_workload_with_its_own_client_runs_to_its_end(broker, name):
    tools.pinned("nats")

    sample = await asyncio.to_thread(WORKLOADS[name].run, broker, Case(name, 1, 128, 200))

    assert 0 < sample.p50_us <= sample.p99_us


@pytest.mark.parametrize("client", load.CLIENTS)
async def test_each_message_has_its_own_trace_header(broker, jetray_server, client):
    await asyncio.to_thread(load.run, broker, replace(tiny("events", client), trace_header=True))

    js = (await jetray_server.connect()).jetstream()
    traces = {(await js.get_msg("LOAD", seq)).headers["traceparent"] for seq in range(1, 34)}
    assert len(traces) == 33
    assert all(re.fullmatch("00-[0-9a-f]{32}-[0-9a-f]{16}-01", trace) for trace in traces)


@pytest.mark.parametrize(
    ("client", "config", "complaint"),
    [
        *(
            (client, {"max_msgs": 5, "discard": "new"}, "maximum messages")
            for client in load.CLIENTS
        ),
        ("wire", {"max_msgs": 5}, "LOAD holds 5 messages, not 11"),
    ],
)
async def test_refused_or_missing_message_fails_the_run(
    broker, monkeypatch, client, config, complaint
):
    monkeypatch.setitem(load.LOADS, "sync", load.Load(11, config=config))
    monkeypatch.setattr(load, "CHECK_TRIES", 1)

    with pytest.raises(RunError, match=complaint):
        await asyncio.to_thread(load.run, broker, tiny("sync", client))


async def test_brokers_take_turns_until_one_fails(broker, monkeypatch):
    good, bad, turns = broker, SimpleNamespace(urls=broker.urls), []

    def run(each, case):
        turns.append(each)
        if len(turns) == 3:
            raise RunError("broken")
        return Sample(len(turns))

    monkeypatch.setitem(WORKLOADS, "sync", Workload(run, 11))
    results = await asyncio.to_thread(measure, {"bad": bad, "good": good}, tiny("sync"), 3)

    assert turns == [bad, good, bad, good, good]
    assert results == {"bad": [], "good": [Sample(2), Sample(4), Sample(5)]}


@pytest.mark.parametrize(
    ("name", "label", "messages"),
    [
        ("service", "`service`, nats.go, 200 clients, 16,384 B, traced", 16_384),
        ("atomic", "`atomic`, nats.go, batches of 10, 16,384 B, traced", 16_384),
        ("large", "`large`, nats.go, traced", 4_000),
        ("kv-put", "`kv-put`, 16,384 B", 3_000),
    ],
)
def test_row_has_only_the_parameters_of_its_workload(name, label, messages):
    asked = Case(name, 3, 16_384, 0, clients=200, batch=10, client="nats.go", trace_header=True)
    case = applicable(asked, None)
    assert (report.label(case), case.messages) == (label, messages)


def test_workload_that_the_client_lacks_is_refused():
    result = CliRunner().invoke(main, ["core", "--client", "nats.py"])
    assert result.exit_code == 2
    assert "core needs --client wire or nats.go" in result.output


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


def test_ratio_is_of_medians_and_higher_when_jetray_is_faster():
    ours = [Sample(rate, 500, 2000, cpu_us=(("a", 7), ("b", 5))) for rate in (10, 3000, 9000)]
    theirs = [Sample(rate, 1500, 12_345) for rate in (1000, 1200, 1300)]
    by_broker = {"jetray": ours, "always": theirs, "default": []}
    grouped = {"jetray": [Sample(300, plain_per_s=400)], "always": [Sample(2)], "default": []}
    results = {
        Case.usual("service", 1): by_broker,
        Case.usual("sync", 1): by_broker,
        Case.usual("group", 1): grouped,
    }
    assert [line.replace(report.ABSENT, "-") for line in report.lines(results)] == [
        "| Workload | jetray | always | default | Ratio to always | Ratio to default "
        "| p99, ms | CPU, µs |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
        "| `service` | 3,000/s | 1,200/s | failed | 2.50 | - | 2 / 12.3 / - | 12 / - / - |",
        "| `sync` | 0.5 ms | 1.5 ms | failed | 3.00 | - | 2 / 12.3 / - | 12 / - / - |",
        "| `group` | 300/s | 2/s | failed | 150.00 | - | - | - |",
        "\n`group`: 0.75 times the rate of a plain consumer on jetray.",
    ]
