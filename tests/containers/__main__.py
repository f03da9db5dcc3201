"""Lints the files in deploy/, builds the image, and runs their commands in namespaces as root."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.containers.docker_scenario import DockerScenario
from tests.containers.files import DOCKERFILE, TOOLS, run, tool
from tests.containers.image import Image, build_images
from tests.containers.kubernetes_scenario import KubernetesScenario
from tests.containers.network import Network
from tests.containers.systemd_scenario import SystemdScenario
from tests.deploy.hosts import ISOLATE

SCENARIOS = {"docker": DockerScenario, "systemd": SystemdScenario, "kubernetes": KubernetesScenario}


async def run_scenarios(directory, images, names, short, only_steps):
    network, started = Network(directory), time.monotonic()
    images = {name: Image.load(images / name) for name in ("jetray", "machine")}
    for name in names:
        (directory / name).mkdir()
        scenario = SCENARIOS[name](directory / name, network, images)
        first, *steps = scenario.SHORT_STEPS if short else scenario.STEPS
        for step in first, *(step for step in steps if step in (only_steps or steps)), "close":
            print(f"{time.monotonic() - started:4.0f} s  {name}: {step}", flush=True)
            await getattr(scenario, step)()
    print(f"{time.monotonic() - started:4.0f} s  done")


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(SCENARIOS), multiple=True, help="Run only these.")
@click.option("--step", "steps", multiple=True, help="After the first start, take only these.")
@click.option("--short", is_flag=True, help="Only start, stop and kill each.")
@click.option("--compiled", is_flag=True, help="Compile jetray in the image, as users do.")
@click.option(
    "--images",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the images in this directory. If it has them already, they are not built again.",
)
@click.option("--isolated-in", type=Path, hidden=True)
def main(only, steps, short, compiled, images, isolated_in):
    names = only or SCENARIOS
    if isolated_in:
        asyncio.run(run_scenarios(isolated_in, images or isolated_in, names, short, steps))
        return
    if os.geteuid() or not (TOOLS / "ready").exists():
        raise click.ClickException("this needs root, and what `make test-containers` sets up")
    if unknown := set(steps).difference(*(SCENARIOS[name].STEPS for name in names)):
        raise click.ClickException(f"no such step: {', '.join(unknown)}")
    run(tool("lint_dockerfile"), DOCKERFILE)
    directory = Path(tempfile.mkdtemp(prefix="jetray-containers-"))
    click.echo(f"The volumes and logs are in {directory}, and stay there if a step fails.")
    if not (images and (images / "machine").exists()):
        click.echo("Building the image")
        build_images((images or directory).absolute(), compiled)
    again = [sys.executable, "-m", "tests.containers", *sys.argv[1:], f"--isolated-in={directory}"]
    if code := subprocess.call(["setpriv", "--pdeathsig=KILL", *ISOLATE, *again]):
        sys.exit(code)
    shutil.rmtree(directory)


main()
