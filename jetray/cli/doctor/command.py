"""`jetray doctor`: check a running cluster, or else this host."""

import asyncio
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from jetray.actors.admin_client import LinkVersionMismatch
from jetray.actors.data_dir.bootstrap import LOCAL_NODES, MAX_LOCAL_NODES, count_nodes
from jetray.cli.deploy import addresses, ports
from jetray.cli.doctor.before_start import check_this_host
from jetray.cli.doctor.cluster_checks import check_cluster
from jetray.cli.doctor.findings import Finding, show
from jetray.cli.tables import print_json
from jetray.cli.target import Target, data_directories, with_optional_target
from jetray.config import config_file
from jetray.terminal import plain

_OF_A_HOST = ("host", "nodes", "port", "listen", "file")


@click.command()
@click.option("--host", is_flag=True, help="Check this host, even if a cluster is found.")
@click.option(
    "--nodes",
    type=click.IntRange(1, MAX_LOCAL_NODES),
    help="Check the ports of this many nodes.  [default: as many as the directory has, or 3]",
)
@click.option(
    "--port",
    type=click.IntRange(1, ports.MAX_PORT),
    default=4222,
    show_default=True,
    help="The first node's port for clients.",
)
@addresses.listen_option
@click.option("--config", "file", type=click.Path(path_type=Path), help="A YAML file of settings.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@with_optional_target
def doctor(
    target: Target | None,
    host: bool,
    nodes: int | None,
    port: int,
    listen: str,
    file: Path | None,
    as_json: bool,
) -> None:
    """Check a running cluster or this host, and say what to do about each problem.

    It checks this host if it finds no cluster, or if it is given --host or an option of
    `jetray up`. It exits with 1 if any check fails.
    """
    context = click.get_current_context()
    sources = map(context.get_parameter_source, _OF_A_HOST)
    if target is None or ParameterSource.COMMANDLINE in sources:
        if context.params["server"]:
            raise click.ClickException(
                "--server names a cluster, so it cannot go with a host's options"
            )
        directories = [each.expanduser() for each in data_directories(context.params["data"])]
        data = next(filter(Path.exists, directories), directories[0]).absolute()
        nodes = nodes or count_nodes(data) or LOCAL_NODES
        config, listen = config_file.load(file), addresses.parse_listen(listen)
        checked, heading = "host", f"Checking this host, with data in {data}"
        checks = check_this_host(data, config, listen, range(port, port + nodes))
    else:
        checked, heading = "cluster", "Checking the running cluster"
        checks = _check_cluster(target)
    if not as_json:
        click.echo(plain(heading))
    findings = asyncio.run(checks)
    failed = any(each.result == "failure" for each in findings)
    if as_json:
        print_json({"checked": checked, "ok": not failed, "findings": findings})
    else:
        show(findings)
    sys.exit(int(failed))


async def _check_cluster(target: Target) -> list[Finding]:
    """Check a cluster. One that cannot be asked is a finding too, so that --json has it."""
    try:
        return await check_cluster(target)
    except LinkVersionMismatch as error:
        detail = "the nodes run a release that this one cannot talk to"
        return [Finding("versions", "failure", detail, str(error))]
    except click.ClickException as error:
        advice = (
            "Start the cluster, or check the address and that the login is an operator's."
            " `jetray doctor --host` checks this host without it."
        )
        return [Finding("nodes", "failure", str(error), advice)]
