"""The end of `jetray deploy`: wait for the nodes, and restart those whose settings have changed."""

import asyncio
import time
from collections.abc import Sequence

import click

from jetray.actors.admin_client import AdminClient, ClusterAccess
from jetray.actors.existing_ray import connection
from jetray.actors.existing_ray.supervisor import Report, node_config
from jetray.cli.cluster.restart import rolling_restart
from jetray.cli.tables import counted
from jetray.config.schema import Config
from jetray.terminal import plain

POLL_S = 1.0
EXPLAIN_S = 15.0  # between lines that say what is being waited for
PROBLEM_WAIT_S = 15.0  # for the supervisor's problems to pass, once the other nodes are ready


async def finish(
    config: Config, nodes: int, problems: Sequence[str], deadline_s: float, wait_s: float
) -> None:
    """Wait until `nodes` nodes, and every usable host's, serve with `config`.

    `problems` has those that were found on hosts beforehand. Any problem makes the command fail,
    once the rest of the cluster is ready.
    """
    for problem in problems:
        click.echo(plain(problem), err=True)
    report, access = await _wait_until_ready(max(1, nodes - len(problems)), deadline_s, wait_s)
    await _restart_changed(access, node_config(config, access.token), wait_s)
    ready = f"{counted(len(report.configured), 'node')}: {','.join(access.urls)}"
    if left := [*problems, *report.problems]:
        raise click.ClickException(plain(f"jetray runs on only {ready}") + "\n" + "\n".join(left))
    click.echo(f"jetray is ready, on {ready}")
    click.echo("`jetray env` prints what clients need to connect.")


async def _wait_until_ready(
    nodes: int, deadline_s: float, wait_s: float
) -> tuple[Report, ClusterAccess]:
    supervisor, shown = connection.find_supervisor(), set[str]()
    explain_s, ready_s = time.monotonic() + EXPLAIN_S, None
    while True:
        report = connection.fetch_report(supervisor) or Report()
        for problem in sorted(set(report.problems) - shown):
            click.echo(plain(problem), err=True)
        shown.update(report.problems)
        why, now_s = await _why_not_ready(report, nodes), time.monotonic()
        if report.access and not why:
            ready_s = ready_s or now_s
            if not report.problems or now_s > min(ready_s + PROBLEM_WAIT_S, deadline_s):
                return report, report.access
        elif now_s > deadline_s:
            heading = (
                f"the cluster is not ready after {wait_s:g} s, since {why}. The supervisor keeps"
                " trying, until `jetray undeploy`. Each host's log is node/jetray.log in --data"
            )
            raise click.ClickException("\n".join([heading, *report.problems]))
        elif now_s > explain_s:
            explain_s = now_s + EXPLAIN_S
            click.echo(plain(f"Waiting, since {why}"))
        await asyncio.sleep(POLL_S)


async def _why_not_ready(report: Report, nodes: int) -> str | None:
    if report == Report():
        return "the supervisor is starting"
    if report.hosts < nodes:
        return f"Ray has {report.hosts} of the {counted(nodes, 'labelled host')} that are needed"
    if report.access is None or len(report.configured) < report.hosts:
        return f"{len(report.configured)} of {counted(report.hosts, 'node')} have started"
    with AdminClient(report.access.credentials) as admin:
        cluster = await admin.cluster_status(report.access.nodes)
    if cluster is None:
        return "no node answers"
    if not (cluster.meta and cluster.meta.leader):
        return "meta has no leader"
    ready = {node.id for node in cluster.nodes if node.ready}
    if starting := set(report.configured) - ready:
        names = {node.id: node.name for node in cluster.nodes}
        return f"{min(names.get(node, node) for node in starting)} is starting"
    return None


async def _restart_changed(access: ClusterAccess, config: Config, wait_s: float) -> None:
    """Restart, one at a time, the nodes that run with other settings than `config`."""
    nodes, keys = [], set()
    with AdminClient(access.credentials) as admin:
        for endpoint in access.nodes:
            answer = await admin.reload(endpoint, config, 0, dry_run=True)
            if answer and answer.unapplied and (node := await admin.node_status(endpoint)):
                nodes.append(node.id)
                keys.update(answer.unapplied)
    if nodes:
        click.echo(plain(f"Restarting the nodes one at a time, to apply {', '.join(sorted(keys))}"))
        await rolling_restart(access, nodes, wait_s, False)
