"""Checks this host before jetray runs on it: what is installed, and whether its ports are free."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

import click
import psutil
from packaging.requirements import Requirement

from jetray import version
from jetray.actors.host_report import HostReport
from jetray.actors.resources.host_probe import HostProbe
from jetray.cli.deploy import ports
from jetray.cli.doctor.findings import Finding
from jetray.cli.doctor.host_checks import check_host
from jetray.config.schema import Config


async def check_this_host(data: Path, config: Config, listen: str, clients: range) -> list[Finding]:
    """Check the host for nodes that would have these client ports, and their data in `data`."""
    report = await HostProbe(data, config).measure()
    port_findings = _ports(listen, clients, config.monitor_port_offset)
    return [_versions(report), *port_findings, *check_host(report)]


def _versions(report: HostReport) -> Finding:
    detail = f"jetray {version.running()}, Ray {report.ray or 'missing'}, Python {report.python}"
    required = map(Requirement, metadata.requires("jetray") or ())
    wanted = next(each for each in required if each.name == "ray")
    if report.ray and wanted.specifier.contains(report.ray, prereleases=True):
        return Finding("versions", "ok", detail)
    return Finding("versions", "failure", detail, f"Install the Ray that jetray needs: {wanted}.")


def _ports(listen: str, clients: range, monitor_offset: int) -> Iterator[Finding]:
    monitors = [port + monitor_offset for port in clients if monitor_offset]
    try:
        with ExitStack() as held:
            problems = {
                port: ports.try_to_reserve(listen, port, held) for port in [*clients, *monitors]
            }
    except click.ClickException:
        detail = f"this machine has no address {listen}"
        yield Finding("ports", "failure", detail, "Use --listen 0.0.0.0, or one of its addresses.")
        return
    for port, problem in problems.items():
        if problem and port in clients:
            advice = (
                "Stop what holds it, or choose another with --port. If it is the jetray that you"
                " want to check, name it with --data or --server."
            )
            yield Finding("ports", "failure", f"port {port} {problem}{_holder(port)}", advice)
        elif problem:
            detail = f"the monitoring port {port} {problem}{_holder(port)}"
            advice = "Free it, or change --port or monitor_port_offset."
            yield Finding("ports", "warning", detail, advice)
    if not any(problems.values()):
        yield Finding("ports", "ok", f"free on {listen}: {', '.join(map(str, problems))}")


def _holder(port: int) -> str:
    """Name the process that listens on a port, if this user may see it."""
    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if (
                each.status == psutil.CONN_LISTEN
                and each.laddr
                and each.laddr.port == port
                and each.pid
            ):
                return f" by {psutil.Process(each.pid).name()}, process {each.pid}"
    return ""
