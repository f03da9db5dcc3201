"""Runs the real `ray up cluster.yaml` on hosts in network namespaces. It needs root and sshd."""

import asyncio
import shutil
import tempfile
from pathlib import Path

import click

from tests.deploy.hosts import isolate
from tests.deploy.scenario import SHORT_STEPS, STEPS, Scenario


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--head-outage-s", default=180, help="How long the head stays off.")
@click.option("--short", is_flag=True, help="Leave out the pool, restart, new disk and return.")
@click.option("--step", "steps", type=click.Choice(STEPS), multiple=True, help="Take only these.")
def main(head_outage_s, short, steps):
    isolate("tests.deploy")
    directory = Path(tempfile.mkdtemp(prefix="jetray-hosts-"))
    click.echo(f"The hosts' disks are in {directory}, and stay there if a step fails.")
    steps = steps or (SHORT_STEPS if short else STEPS)
    scenario = Scenario(directory, head_outage_s, steps, comes_back=not short)
    asyncio.run(scenario.run())
    for host in scenario.deployment.hosts:
        host.cut_power()
    shutil.rmtree(directory)


main()
