"""`jetray worker run`, with real worker actors on its private Ray."""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from examples import order_pipeline
from jetray.cli.main import main
from tests.support.waiting import eventually
from tests.workers.rig import Rig, is_gone

ROOT = Path(__file__).parents[3]
CRASHER = """
import os, pathlib, signal, subprocess

class Crasher:
    def __init__(self, path="seen"):
        self.seen = open(path, "a", buffering=1)

    def __call__(self, message):
        print(message.data.decode(), message.deliveries, os.getpid(), file=self.seen)
        if (message.data, message.deliveries) == (b"1", 1):
            pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            os.kill(os.getpid(), signal.SIGKILL)
        if (message.data, message.deliveries) == (b"2", 1):
            raise ValueError("bad payload: " + chr(27) + "[2J")
"""


@asynccontextmanager
async def worker_run(server, output, *arguments, cwd):
    with output.open("w") as file:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "jetray.cli", "worker", "run", "-s", server.url, *arguments),
            cwd=cwd,
            stdout=file,
            stderr=file,
        )
    try:
        yield
    finally:
        process.send_signal(signal.SIGINT)
        code = await process.wait()
    assert code == 0, output.read_text()


async def test_a_killed_worker_is_replaced_and_its_key_goes_on_in_order(jetray_server, tmp_path):
    rig = await Rig.create(jetray_server, ack_wait=3600)
    await rig.publish("a", count=3)
    (tmp_path / "crasher.py").write_text(CRASHER)
    arguments = ("crasher:Crasher", "--stream", "S", "--group", "G")
    async with worker_run(jetray_server, tmp_path / "log", *arguments, cwd=tmp_path):
        await eventually(rig.is_drained, timeout_s=120, poll_s=0.2)
        assert is_gone(int((tmp_path / "child").read_text()))
        await eventually(lambda: r"bad payload: \x1b[2J" in (tmp_path / "log").read_text())
    seen = [line.split() for line in (tmp_path / "seen").read_text().splitlines()]
    assert [each[:2] for each in seen[-4:]] == [["1", "1"], ["1", "2"], ["2", "1"], ["2", "2"]]
    assert len({each[2] for each in seen}) == 2


async def test_the_order_pipeline_ships_all_but_the_bad_order(jetray_server, tmp_path):
    await order_pipeline.place_orders(jetray_server.url, orders=20)
    log = tmp_path / "log"
    arguments = ("examples.order_pipeline:handle", "--stream", "PIPELINE", "--group", "steps")
    async with worker_run(jetray_server, log, *arguments, "--max", "1", cwd=ROOT):
        await eventually(lambda: log.read_text().count("shipped") == 19, 120, poll_s=0.2)
    printed = [line.split()[-2:] for line in log.read_text().splitlines() if " order " in line]
    for order in range(1, 21):
        steps = tuple(step for number, step in printed if number == str(order))
        assert steps == (("placed",) if order == 13 else order_pipeline.STEPS)


def test_bad_options_are_one_line():
    arguments = ["worker", "run", "m:f", "--stream", "S", "--group", "G", "-s", "127.0.0.1:1"]
    result = CliRunner().invoke(main, [*arguments, "--min", "3", "--max", "2"])
    assert result.output == "Error: min_workers must be from 0 to 2, not 3\n"


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--resource=CPU=inf", "not like CPU=0.5"),
        ("--env=NOT_SET_HERE", "NOT_SET_HERE is not set"),
        ("--env=a:secret", "takes NAME or NAME=VALUE"),
        ("--runtime-env={env_vars: {A: 'secret}", "not valid JSON or YAML"),
        ("--runtime-env={env_vars: {A: [secret]}}", "the value of A must be a string"),
        ("--metrics=99999", "PORT or HOST:PORT"),
        ("--batch=-1", "batch must be from"),
    ],
)
def test_a_bad_option_of_deploy_is_named_before_ray_is_joined(option, words):
    arguments = ["deploy", "p", "m:f", "--stream=S", "--consumer=C", "-s", "127.0.0.1:1", option]
    result = CliRunner().invoke(main, ["worker", *arguments])
    assert result.exit_code and words in result.output and "secret" not in result.output
