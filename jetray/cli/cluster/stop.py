"""`jetray node stop`: stop the node on this host in good order, before the host goes away."""

import asyncio
from functools import partial
from pathlib import Path

import click
from msgspec.structs import replace

from jetray.actors.admin_client import AdminClient, ClusterAccess, read_access
from jetray.actors.data_dir.bootstrap import is_listening
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.spec import load_spec
from jetray.cli.cluster.restart import ClusterWaiter, why_needed
from jetray.cli.target import Duration
from jetray.link.directory import Endpoint
from jetray.terminal import plain


@click.command()
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    envvar="JETRAY_DATA",
    required=True,
    help="This host's data directory [env: JETRAY_DATA]",
)
@click.option("--wait", type=Duration(), default="10m", help="Time for the others to be ready.")
@click.option("--force", is_flag=True, help="After --wait, stop even if the node is still needed.")
def stop(data: Path, wait: float, force: bool) -> None:
    """Stop the node on this host, which `jetray deploy` started.

    It first waits until every stream can do without the node, and moves its clients and leaderships
    away. The node starts again with the next Ray on this host, or the next `jetray deploy`.
    """
    directory = HostDir(data.expanduser())
    spec = load_spec(directory.spec) if directory.spec.exists() else None
    if spec is None or not is_listening(spec.node_socket):
        click.echo(plain(f"No node is running on {data}"))
        return
    access = read_access(directory.data)
    if access is None or not access.deployed:
        raise click.ClickException(
            "`jetray deploy` did not start this node; use `jetray host stop`"
        )
    asyncio.run(_stop(replace(access, nodes=[Endpoint(path=str(spec.node_socket))]), wait, force))
    click.echo(plain(f"{spec.name} has stopped"))


async def _stop(access: ClusterAccess, wait_s: float, force: bool) -> None:
    [endpoint] = access.nodes
    with AdminClient(access.credentials) as admin:
        try:
            node = await admin.node_status(endpoint)
            if node is None:
                raise click.ClickException("the node does not answer")
            waiter = ClusterWaiter(admin, access, wait_s)
            await waiter.until(partial(why_needed, node), moving_off=node)
        except click.ClickException as error:
            if not force:
                raise
            click.echo(f"Stopping anyway: {error.message}")
        await admin.stop(endpoint, graceful=True)
