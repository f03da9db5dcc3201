"""Chooses and reserves the ports of the nodes that `jetray up` runs, before any node starts."""

import errno
import random
from contextlib import ExitStack, suppress

import click

from jetray.actors.ports import reserve_port

MAX_PORT = 65535
# Above the ports that most services use, and below those that outgoing connections get.
FREE_PORTS = range(20_000, 32_768)
FREE_PORT_TRIES = 100
_FIRST_UNPRIVILEGED_PORT = 1024


def reserve_for_nodes(
    host: str, first: int, nodes: int, monitor_offset: int, stack: ExitStack
) -> tuple[range, list[str]]:
    """Reserve the nodes' client and monitoring ports. With a `first` of 0, choose free ones.

    Returns the client ports, and a line for each monitoring port that cannot be had. A node serves
    its clients without one.
    """
    if 0 < monitor_offset < nodes:
        raise click.ClickException(
            f"with a monitor_port_offset of {monitor_offset}, one node's monitoring port would be"
            f" another's client port; make it at least {nodes}"
        )
    if not first:
        return _reserve_free(host, nodes, monitor_offset, stack), []
    ports, notes = range(first, first + nodes), []
    if ports[-1] > MAX_PORT:
        raise click.ClickException(f"{nodes} nodes from port {first} would go past port {MAX_PORT}")
    for port in ports:
        if problem := try_to_reserve(host, port, stack):
            raise click.ClickException(f"port {port} {problem}; choose another with --port")
    for port in (port + monitor_offset for port in ports if monitor_offset):
        if problem := try_to_reserve(host, port, stack):
            notes.append(
                f"The node on port {port - monitor_offset} serves no monitoring, since port {port}"
                f" {problem}; change --port or monitor_port_offset"
            )
    return ports, notes


def try_to_reserve(host: str, port: int, stack: ExitStack) -> str:
    """Reserve a port, or return why not, as in "is in use". An unusable address is an error."""
    if port > MAX_PORT:
        return "does not exist"
    try:
        reserve_port(host, port, stack)
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL):
            raise click.ClickException(
                f"cannot listen on {host}, since this machine has no such address. To be reached"
                " at an address that is forwarded here, pass it as --advertise, with"
                " --listen 0.0.0.0"
            ) from None
        return "is in use" if error.errno == errno.EADDRINUSE else f"is refused: {error.strerror}"
    return ""


def _reserve_free(host: str, nodes: int, monitor_offset: int, stack: ExitStack) -> range:
    """Reserve free ports in a row, whose monitoring ports are free too."""
    stop = min(FREE_PORTS.stop, MAX_PORT + 1 - monitor_offset) - nodes + 1
    start = FREE_PORTS.start if stop > FREE_PORTS.start else _FIRST_UNPRIVILEGED_PORT
    with suppress(ValueError):  # the offset leaves no port to choose
        for _ in range(FREE_PORT_TRIES):
            first = random.SystemRandom().randrange(start, stop)
            ports = range(first, first + nodes)
            wanted = {*ports, *(port + monitor_offset for port in ports)}
            with ExitStack() as held:
                if not any(try_to_reserve(host, port, held) for port in wanted):
                    stack.enter_context(held.pop_all())
                    return ports
    raise click.ClickException(
        f"found no free ports for the nodes with a monitor_port_offset of {monitor_offset}"
    )
