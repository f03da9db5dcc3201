"""Checks a running cluster: each node's host, and what must agree between the nodes."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from msgspec.structs import replace

from jetray import version
from jetray.actors.admin_client import AdminClient
from jetray.actors.host_report import HostReport, HostReports
from jetray.actors.status import ClusterStatus, NodeStatus
from jetray.cli.cluster import status
from jetray.cli.doctor.findings import Finding, Result, duration
from jetray.cli.doctor.host_checks import check_host
from jetray.cli.doctor.outbox_checks import check_outboxes
from jetray.cli.tables import counted
from jetray.cli.target import Target
from jetray.replica.limits import CLOCK_TOLERANCE_S

CONNECT_TIMEOUT_S = 3.0
FAILING_SKEW_S = 60.0  # the default of `replica.clock_ahead`, beyond which moves are held up

_SEE_LOG = "See jetray.log in the node's data directory."
_UPGRADE = "`jetray restart`, or for the hosts of `ray up`, `jetray upgrade cluster.yaml`"


async def check_cluster(target: Target) -> list[Finding]:
    """Check every node that has not been removed."""
    cluster = await status.fetch(target)
    nodes = [node for node in cluster.nodes if node.state != "removed"]
    # A release that gives no version gives no report either.
    reports = await _fetch_reports(target) if any(node.version for node in nodes) else {}
    by_name = {node.name: reports[node.id] for node in nodes if node.id in reports}
    installed = version.running() if target.access else None
    findings = [
        *_nodes(cluster, nodes),
        *_versions(nodes, reports, installed),
        *_clocks(by_name),
        *await check_outboxes(target, cluster),
    ]
    gateways = sum(bool(actor.gateway) for node in cluster.nodes for actor in node.actors)
    running = [node for node in nodes if node.up]
    checks = (_check_node(node, reports.get(node.id), gateways) for node in running)
    for node, found in zip(running, await asyncio.gather(*checks), strict=True):
        findings += [replace(each, node=node.name) for each in found]
    return findings


async def _fetch_reports(target: Target) -> dict[str, HostReport]:
    if target.access is None:
        return (await target.request("$JETRAY.DOCTOR", HostReports)).nodes
    with AdminClient(target.access.credentials) as admin:
        reports = await admin.host_reports(target.access.nodes)
    return reports.nodes if reports else {}


def _nodes(cluster: ClusterStatus, nodes: list[NodeStatus]) -> Iterator[Finding]:
    if not (leader := cluster.meta and cluster.meta.leader):
        advice = "Bring back a majority of the nodes. Until then, no stream can be created."
        yield Finding("nodes", "failure", "meta has no leader", advice)
    elif all(node.up for node in nodes):
        yield Finding(
            "nodes", "ok", f"{len(nodes)} of {len(nodes)} are up; meta is led by {leader}"
        )
    for node in nodes:
        if not node.up:
            advice = (
                "Start it, and check that the other hosts can reach it. If it is gone for good,"
                " use `jetray node remove`."
            )
            yield Finding("nodes", "failure", "it does not answer", advice, node.name)


def _versions(
    nodes: list[NodeStatus], reports: Mapping[str, HostReport], installed: str | None
) -> Iterator[Finding]:
    """Compare the nodes' versions with one another, and with that `installed` beside them."""
    names: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in (node for node in nodes if node.up):
        names["jetray"][node.version or "of an earlier release"].append(node.name)
        if report := reports.get(node.id):
            names["Ray"][report.ray].append(node.name)
            names["Python"][report.python].append(node.name)
    differing = {part: found for part, found in names.items() if len(found) > 1}
    for part, found in differing.items():
        detail = "; ".join(f"{part} {each} on {', '.join(where)}" for each, where in found.items())
        advice = f"Install the same {part} on every host, and restart the nodes with it."
        if part == "jetray":
            advice = f"Finish the upgrade: {_UPGRADE}."
        # Releases of jetray work together during an upgrade, and so do patch releases of Python.
        minors = {each.rpartition(".")[0] for each in found}
        is_fatal = part == "Ray" or (part == "Python" and len(minors) > 1)
        yield Finding("versions", "failure" if is_fatal else "warning", detail, advice)
    if differing:
        return
    detail = ", ".join(f"{part} {next(iter(found))}" for part, found in names.items())
    if installed is None or installed in names["jetray"]:
        yield Finding("versions", "ok", detail)
    else:
        detail += f"; but jetray {installed} is installed here"
        yield Finding("versions", "warning", detail, f"To run what is installed: {_UPGRADE}.")


def _clocks(reports: Mapping[str, HostReport]) -> Iterator[Finding]:
    """Compare each clock with the median one. Only a difference beyond the error counts."""
    if len(reports) < 2:
        return
    clocks = sorted(reports, key=lambda name: reports[name].clock.offset_s)
    middle = clocks[(len(clocks) - 1) // 2]
    reference, agree = reports[middle].clock, True
    for name in clocks:
        clock = reports[name].clock
        skew_s = clock.offset_s - reference.offset_s
        least_s = abs(skew_s) - clock.error_s - reference.error_s
        if least_s > CLOCK_TOLERANCE_S:
            agree, side = False, "ahead of" if skew_s > 0 else "behind"
            detail = f"{duration(abs(skew_s))} {side} {middle}"
            advice = (
                "Keep every host's clock set by NTP, with chrony or systemd-timesyncd. Messages'"
                " times and their expiry depend on the clocks."
            )
            result: Result = "failure" if least_s > FAILING_SKEW_S else "warning"
            yield Finding("clock skew", result, detail, advice, name)
    if agree:
        first, last = reports[clocks[0]].clock, reports[clocks[-1]].clock
        spread_s, error_s = last.offset_s - first.offset_s, first.error_s + last.error_s
        yield Finding("clock skew", "ok", f"{duration(spread_s)}, give or take {duration(error_s)}")


async def _check_node(node: NodeStatus, report: HostReport | None, gateways: int) -> list[Finding]:
    """Check a node that is up. `gateways` is how many the whole cluster has."""
    findings = await _ports(node, bool(report and report.monitored), gateways)
    if report is None:
        detail, advice = "it gave no report on its host", _SEE_LOG
        if not node.version:
            detail, advice = "its release cannot report on its host", f"Upgrade it: {_UPGRADE}."
        return [*findings, Finding("nodes", "failure", detail, advice)]
    # A gateway knows what it loaded, while the node actor looks at the files as they are now.
    if loaded := [actor.gateway.compiled for actor in node.actors if actor.gateway]:
        report = replace(report, compiled=all(loaded))
    return [*findings, *check_host(report)]


async def _ports(node: NodeStatus, monitored: bool, gateways: int) -> list[Finding]:
    if not node.url:
        advice = f"Unless it is starting, another program may hold its port. {_SEE_LOG}"
        return [Finding("ports", "failure", "it takes no clients", advice)]
    findings = []
    if problem := await _try_to_connect(node.url):
        detail = f"clients are told of {node.url}, which this machine cannot reach: {problem}"
        advice = (
            "If clients cannot reach it either, open the port in the firewall, or correct"
            " --advertise or the node's `advertise` setting."
        )
        findings.append(Finding("ports", "warning", detail, advice))
    if monitored and not any(actor.monitor_url for actor in node.actors):
        advice = f"Free the monitoring port, and restart the node. {_SEE_LOG}"
        findings.append(Finding("ports", "warning", "it serves no monitoring", advice))
    linked = min((actor.gateway.peers for actor in node.actors if actor.gateway), default=gateways)
    if linked < gateways - 1:
        detail = f"it is linked to {linked} of {counted(gateways - 1, 'other gateway')}"
        advice = "Unless a node has just started, allow all TCP ports between the hosts."
        findings.append(Finding("ports", "warning", detail, advice))
    return findings or [Finding("ports", "ok", f"it takes clients at {node.url}")]


async def _try_to_connect(address: str) -> str:
    """Open and close a TCP connection to a host:port. Returns why that failed, or ""."""
    try:
        url = urlsplit(f"//{address}")
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(url.hostname, url.port)
    except TimeoutError:
        return f"no answer in {CONNECT_TIMEOUT_S:g} s"
    except ConnectionRefusedError:
        return "the connection is refused"
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", None) or str(error)
    writer.close()
    return ""
