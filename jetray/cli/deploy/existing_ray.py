"""`jetray deploy` and `jetray undeploy`: run jetray on a Ray cluster that already exists.

Ray is imported only once a command runs, since it reads its settings at that moment.
"""

import asyncio
import os
import re
import time
from pathlib import Path

import click

from jetray.actors.existing_ray import last_deployment
from jetray.actors.ray import ray_settings
from jetray.cli.deploy import memory_loss
from jetray.cli.target import Duration
from jetray.config import config_file, unused_settings
from jetray.terminal import plain

POLL_S = 1.0
_LABEL = re.compile(r"([\w./-]+)=([\w.-]+)", re.ASCII)
_DRIVER_SETTINGS = ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "RAY_COLOR_PREFIX")

_ray_option = click.option(
    "--ray",
    "address",
    metavar="ADDRESS",
    default="auto",
    show_default=True,
    help="The HOST:PORT of Ray's head, or `auto` for the Ray that this machine is in.",
)


def _parse_label(_: click.Context, __: click.Parameter, text: str) -> tuple[str, str]:
    if not (match := _LABEL.fullmatch(text)):
        raise click.BadParameter("give one label, as in storage=jetray")
    return match[1], match[2]


def _check_data(_: click.Context, __: click.Parameter, text: str) -> str:
    if not text.startswith(("/", "~/")) or "${" in text:  # Ray would expand a variable in it
        raise click.BadParameter("give a path on the hosts that starts with / or ~/")
    return text


@click.command()
@_ray_option
@click.option(
    "--label",
    metavar="KEY=VALUE",
    required=True,
    callback=_parse_label,
    help="The Ray label of the hosts that get a storage node.",
)
@click.option(
    "--data",
    metavar="DIR",
    envvar="JETRAY_DATA",
    required=True,
    callback=_check_data,
    help="The data directory on each of those hosts [env: JETRAY_DATA]",
)
@click.option("--config", "file", type=click.Path(path_type=Path), help="A YAML file of settings.")
@click.option(
    "--nodes",
    type=click.IntRange(min=1),
    help="How many labelled hosts to wait for.  [default: those that Ray has now]",
)
@click.option("--wait", type=Duration(), default="10m", show_default=True, help="How long to wait.")
def deploy(
    address: str,
    label: tuple[str, str],
    data: str,
    file: Path | None,
    nodes: int | None,
    wait: float,
) -> None:
    """Run a storage node on each host of an existing Ray that has a label.

    It returns once the cluster is ready, and the cluster keeps running. Run it again to apply
    changed settings. Run it on a machine of the Ray cluster.
    """
    config = config_file.load(file)
    for line in unused_settings.anywhere(config):
        click.echo(plain(line))
    _join(address)
    from jetray.actors.existing_ray.deployment import Deployment, describe_labels
    from jetray.actors.existing_ray.labelled_hosts import Placement
    from jetray.cli.deploy import rollout

    deadline_s, placement = time.monotonic() + wait, Placement(*label, data)
    deployment = Deployment(placement)
    if nodes and not deployment.labelled():
        click.echo(plain(f"Waiting for a Ray node with the label {placement.label}"))
    while not (hosts := deployment.labelled()):
        if not nodes or time.monotonic() > deadline_s:
            advice = describe_labels(placement.key)
            raise click.ClickException(f"no Ray node has the label {placement.label}. {advice}")
        time.sleep(POLL_S)
    click.echo(f"Checking {', '.join(host.address for host in hosts)}")
    deployment.start(config, nodes or len(hosts))
    last_deployment.save(address, data)
    problems = deployment.describe_problems()
    asyncio.run(rollout.finish(config, nodes or 1, problems, deadline_s, wait))


@click.command()
@_ray_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--force", is_flag=True, help="With --yes, stop even if memory streams are emptied.")
def undeploy(address: str, yes: bool, force: bool) -> None:
    """Stop the actors that `jetray deploy` started, and nothing else. The data on disk stays.

    Streams and consumers that are kept in memory are emptied, so they are listed first.
    """
    _join(address)
    from jetray.actors.existing_ray import deployment as deployments

    deployments.refuse_ray_up()
    if not deployments.own_actors():
        last_deployment.forget(address)
        click.echo("jetray is not deployed on this Ray")
        return
    deployment = deployments.find_deployment()
    in_memory, unknown = (
        deployment.memory_replicas() if deployment else ([], deployments.addresses_with_actors())
    )
    loss = memory_loss.warning(in_memory, unknown)
    if loss and yes and not force:
        raise click.ClickException(f"{loss} Back them up, or pass --force")
    if loss:
        click.echo(loss)
    if not yes:
        click.confirm("Stop every node of jetray on this Ray?", abort=True)
    if deployment:
        deployment.stop_nodes()
    deployments.kill_all()
    last_deployment.forget(address)
    for line in deployment.describe_problems() if deployment else ():
        click.echo(plain(f"Its actors were killed without notice on {line}"))
    click.echo("jetray has stopped. Its data stays on the hosts, for the next `jetray deploy`.")


def _join(address: str) -> None:
    os.environ.update({name: ray_settings.COMMON[name] for name in _DRIVER_SETTINGS})
    from jetray.actors.existing_ray import connection

    connection.connect(address)
