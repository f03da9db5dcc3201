"""Measures how long pytest takes to set up the fixture `jetray_broker`."""

import re
import subprocess
import sys
from statistics import median

import click

from loadtest.brokers import scratch_directory

# Like any test that uses the broker, it has imported a NATS client.
TESTS = """
import nats
def test_first(jetray_broker): pass
def test_later(jetray_broker): pass
"""


@click.command()
@click.option("--runs", default=9)
def main(runs: int) -> None:
    """Time the first broker of a pytest run, which imports jetray, and a later one."""
    options = "-c", "/dev/null", "-p", "no:locust", "-p", "no:asyncio", "--durations=0"
    command = [sys.executable, "-m", "pytest", *options, "test_start.py"]
    with scratch_directory() as home:
        (home / "test_start.py").write_text(TESTS)
        reports = [subprocess.check_output(command, cwd=home, text=True) for _ in range(runs)]
    for test in "first", "later":
        times_s = [*map(float, re.findall(rf"([\d.]+)s setup .*test_{test}", "".join(reports)))]
        print(f"the {test} broker: {median(times_s):.2f} s, and at most {max(times_s):.2f} s")
