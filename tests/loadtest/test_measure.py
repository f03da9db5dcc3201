"""The measurements run on a real `jetray up`, whose actors they really kill."""

import re

import pytest
from click.testing import CliRunner

from loadtest.brokers import JetrayUp
from loadtest.measure import backlogs
from loadtest.measure.__main__ import main


async def test_backlog_workloads_build_their_backlogs_and_fail_over(tmp_path, monkeypatch, capsys):
    for name, value in {"STEPS": 2, "MANY": 50, "PROBES": 3}.items():
        monkeypatch.setattr(backlogs, name, value)
    with JetrayUp(tmp_path) as broker:
        for workload, shown in [
            ("keys", "^300 waiting keys.*resumes"),
            ("stuck", "^300 messages behind.*resumes"),
            ("delayed", "^3 keys in retry delay.*resumes"),
            ("waiting", "pulls.*timers.*messages"),
        ]:
            await backlogs.measure(broker, workload, 300)
            assert re.search(shown, capsys.readouterr().out, re.DOTALL)
    logs = "".join(log.read_text() for log in broker.data.glob("*/jetray.log"))
    assert len(re.findall(r"the consumer actor with pid \d+ has died", logs)) == 3


@pytest.mark.parametrize("name", main.commands)
def test_each_measurement_says_what_it_does(name):
    assert main.commands[name].help
    assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0
