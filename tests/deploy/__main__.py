"""Runs the real `ray up cluster.yaml` on hosts in network namespaces. It needs root and sshd.

With no options it runs a cluster's whole life under load, on hosts that install jetray themselves,
and then upgrades another cluster from the last release.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.deploy import checkout, from_release
from tests.deploy.hosts import isolate
from tests.deploy.scenario import SHORT_STEPS, STEPS, Scenario


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--head-outage-s", default=180, help="How long the head stays off.")
@click.option("--host-outage-s", default=960, help="How long a storage host stays off, at least.")
@click.option("--short", is_flag=True, help=f"Install nothing, and take {', '.join(SHORT_STEPS)}.")
@click.option("--step", "steps", type=click.Choice(STEPS), multiple=True, help="Take only these.")
@click.option("--from-release", "release", is_flag=True, help="Only upgrade from the last release.")
def main(head_outage_s, host_outage_s, short, steps, release):
    if os.getpid() != 1 and not short:
        fetch_wheels(release)
        if not (steps or release):  # each part needs a network of its own
            command = [sys.executable, "-m", "tests.deploy", *sys.argv[1:]]
            every_step = [f"--step={step}" for step in STEPS]
            status = subprocess.call([*command, *every_step])
            sys.exit(status or subprocess.call([*command, "--from-release"]))
    isolate("tests.deploy")
    directory, began_s = Path(tempfile.mkdtemp(prefix="jetray-hosts-")), time.monotonic()
    click.echo(f"The hosts' disks are in {directory}, and stay there if a step fails.")

    def log(text):
        print(f"{time.monotonic() - began_s:4.0f} s  {text}", flush=True)

    if release:
        deployment = asyncio.run(from_release.run(directory, log))
    else:
        scenario = Scenario(directory, log, head_outage_s, host_outage_s, short)
        asyncio.run(scenario.run(steps or SHORT_STEPS))
        deployment = scenario.deployment
    for host in deployment.hosts:
        host.cut_power()
    shutil.rmtree(directory)


def fetch_wheels(for_release):
    checkout.fetch_wheels()
    if for_release:
        with tempfile.TemporaryDirectory() as source:
            checkout.extract_release(Path(source))
            checkout.fetch_wheels(Path(source))


main()
