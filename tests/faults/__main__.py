"""Loads five nodes on test hosts, injects faults, and checks the promises. It needs root and Go."""

import asyncio
import secrets
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from tests.deploy.hosts import Network, isolate
from tests.faults import programs
from tests.faults.scenarios import SCENARIOS
from tests.faults.testbed import systems
from tests.faults.testbed.planted import BUGS
from tests.faults.trial import Trial

SYSTEMS = {
    "ray": systems.OnRay,
    "forked": systems.Forked,
    "nats": systems.NatsServer,
    "nats-sync": partial(systems.NatsServer, sync_always=True),
}
SHOWN = 3  # findings for each promise


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--system", type=click.Choice(list(SYSTEMS)), default="ray", help="What to run.")
@click.option("--scenario", "names", type=click.Choice(list(SCENARIOS)), multiple=True)
@click.option("--faults", "goal", default=100, help="The storm ends at this many in all,")
@click.option("--storm-s", default=3600, help="or after this long.")
@click.option("--patience-s", default=90, help="How long a recovery may take.")
@click.option("--seed", type=int, help="Picks the faults, though not how they interleave.")
@click.option("--plant", type=click.Choice(list(BUGS)), help="Succeed if this bug is caught.")
@click.option("--keep", is_flag=True, help="Keep the logs and the history of a run that passes.")
def main(system, names, goal, storm_s, patience_s, seed, plant, keep):
    isolate("tests.faults", ["mkfs.ext4"])
    seed = secrets.randbelow(10**6) if seed is None else seed
    directory = Path(tempfile.mkdtemp(prefix="jetray-faults-"))
    click.echo(f"Seed {seed}. The logs and the history are in {directory}.")

    network = Network(directory, systems.PROFILE)
    running = systems.Forked(network, plant) if plant else SYSTEMS[system](network)
    possible = [
        name for name, (_, needs) in SCENARIOS.items() if needs in {"", *running.capabilities}
    ]
    if impossible := set(names) - set(possible):
        raise click.UsageError(f"{system} cannot run {', '.join(impossible)}")
    trial = Trial(running, directory, programs.build(), seed, goal, storm_s, patience_s)
    violations = asyncio.run(trial.run(names or ([BUGS[plant].scenario] if plant else possible)))

    click.echo(trial.summary())
    for promise, findings in violations.items():
        click.echo("\n  ".join([f"BROKEN, {len(findings)} times: {promise}", *findings[:SHOWN]]))
    if plant:
        passed = BUGS[plant].symptom in violations
        click.echo(f"The planted bug was {'caught' if passed else 'MISSED'}.")
    elif passed := not violations:
        click.echo("Every promise held.")
    if passed and not keep:
        shutil.rmtree(directory)
    sys.exit(not passed)


main()
