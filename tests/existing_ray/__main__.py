"""Runs `jetray deploy` on a stock Ray, on hosts in network namespaces. It needs root and sshd."""

import asyncio
import shutil
import tempfile
from pathlib import Path

import click

from tests.deploy.hosts import isolate
from tests.existing_ray.scenario import STEPS, Scenario


@click.command(help=__doc__)
@click.option("--step", "steps", type=click.Choice(STEPS), multiple=True, help="Take only these.")
def main(steps):
    isolate("tests.existing_ray")
    directory = Path(tempfile.mkdtemp(prefix="jetray-hosts-"))
    click.echo(f"The hosts' disks are in {directory}, and stay there if a step fails.")
    scenario = Scenario(directory, steps or STEPS)
    asyncio.run(scenario.run())
    for host in scenario.ray.hosts:
        if host.is_on:
            host.cut_power()
    shutil.rmtree(directory)


main()
