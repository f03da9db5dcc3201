"""Runs many seeds, and prints the shortest form of each kind of difference."""

import asyncio
import collections
import sys
import tempfile
from pathlib import Path

import click

from loadtest.brokers import NatsServer
from tests.cluster import Cluster
from tests.e2e.differential.compare import Comparison
from tests.e2e.differential.steps import steps_of
from tests.support.servers import Server


async def explore(directory, seeds, steps, replicas, shrink, **options):
    kinds = collections.defaultdict(list)
    with NatsServer(directory / "nats") as reference:
        async with (
            Cluster(directory / "jetray", nodes=replicas) as cluster,
            Server(cluster, is_jetray=True) as ours,
            Server(reference, is_jetray=False) as theirs,
        ):
            comparison = Comparison(ours, theirs, replicas=replicas, **options)
            for seed in seeds:
                if difference := await comparison.first_difference(steps_of(seed, steps)):
                    kinds[difference.kind].append(seed)
                    if len(kinds[difference.kind]) == 1:
                        shown = await comparison.shrink(difference) if shrink else difference
                        click.echo(f"seed {seed}: {shown}\n")
    for kind, found in kinds.items():
        click.echo(f"{kind}: seeds {found}")
    click.echo(f"{sum(map(len, kinds.values()))} of {len(seeds)} seeds differ")
    return bool(kinds)


@click.command(context_settings={"show_default": True}, help=__doc__)
@click.option("--first", default=0, help="The first seed.")
@click.option("--seeds", default=100, help="How many seeds.")
@click.option("--steps", default=80, help="Steps in each.")
@click.option("--replicas", default=1, help="Of jetray's stream; nats-server's has one.")
@click.option("--shrink/--no-shrink", default=True)
@click.option("--ignore", help="A regular expression for paths to ignore.")
@click.option("--settle-s", default=0.2, help="How long states may take to agree.")
def main(first, seeds, **options):
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(asyncio.run(explore(Path(directory), range(first, first + seeds), **options)))


main()
