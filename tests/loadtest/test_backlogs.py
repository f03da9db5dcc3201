import re
from types import SimpleNamespace

import psutil
import pytest

from loadtest.measure import backlogs


@pytest.mark.parametrize(
    ("workload", "shown"),
    [
        ("keys", "^300 waiting keys.*resumes"),
        ("stuck", "^300 messages behind.*resumes"),
        ("delayed", "^3 keys in retry delay.*resumes"),
        ("waiting", "pulls.*timers.*messages"),
    ],
)
async def test_workload_builds_its_backlog(jetray_server, monkeypatch, capsys, workload, shown):
    here = psutil.Process()
    actor = SimpleNamespace(cpu_times=here.cpu_times, memory_info=here.memory_info, kill=list)

    async def leading_actors(bench):
        return {"stream": actor, "consumer": actor}

    async def one_replica(client, subject, body=None, **options):
        if subject.startswith("STREAM.CREATE"):
            body["num_replicas"] = 1
        return await api(client, subject, body, **options)

    api = backlogs.api
    monkeypatch.setattr(backlogs.Backlog, "leading_actors", leading_actors)
    for name, value in {"api": one_replica, "STEPS": 2, "MANY": 50, "PROBES": 3}.items():
        monkeypatch.setattr(backlogs, name, value)
    await backlogs.measure(jetray_server, workload, 300)
    assert re.search(shown, capsys.readouterr().out, re.DOTALL)
