"""What `jetray host start` asks of the node that is already running on its host."""

from contextlib import suppress
from functools import partial

import click

from jetray.actors.admin_client import AdminClient, ClusterAccess
from jetray.actors.data_dir import bootstrap, identity
from jetray.actors.hosts import memory_replicas
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.hosts.limits import REJOIN_WAIT_S
from jetray.actors.spec import load_spec
from jetray.cli.cluster.restart import ClusterWaiter, why_needed
from jetray.link.directory import Endpoint
from jetray.meta.api.node_removal import summarize_reasons
from jetray.terminal import plain


async def may_be_serving(host: HostDir) -> bool:
    """Whether the host's node is ready, or runs a version that this one cannot ask."""
    if not host.spec.exists():
        return False
    spec = load_spec(host.spec)
    with AdminClient(spec.credentials) as admin:
        node = await admin.node_status(Endpoint(path=str(spec.node_socket)))
    return node.ready if node else bootstrap.is_listening(spec.node_socket)


async def stop_node_gracefully(host: HostDir) -> None:
    """Stop the host's node as `jetray restart` would, so that the host can join a new head.

    It waits only `REJOIN_WAIT_S` for other replicas, since those may need the new head to start.
    """
    if not host.spec.exists():
        return
    spec = load_spec(host.spec)
    endpoint = Endpoint(path=str(spec.node_socket))
    with AdminClient(spec.credentials) as admin:
        if node := await admin.node_status(endpoint):
            access = ClusterAccess(identity.FORMAT, spec.credentials, [endpoint], [], "")
            waiter = ClusterWaiter(admin, access, REJOIN_WAIT_S)
            with suppress(click.ClickException):
                await waiter.until(partial(why_needed, node), moving_off=node)
        await refuse_to_lose_memory(host, "`jetray host stop --force` on it loses them")
        await admin.stop(endpoint, graceful=True)


async def refuse_to_lose_memory(host: HostDir, advice: str) -> None:
    if last_copies := await memory_replicas.last_copies(host):
        names = plain(summarize_reasons(last_copies))
        raise click.ClickException(
            f"this host's memory may have the last copy of {names}. {advice}"
        )
