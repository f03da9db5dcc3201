"""Reserves a TCP port for a node that has yet to start.

On Linux a reserved port stays bound, with no listener, so the kernel gives it only to a socket that
names it. By BSD's rules, as on macOS, that would keep the node out too, unless both sockets had
`SO_REUSEPORT`, which would let a second server in. So there a port is only checked.
"""

import socket
import sys
from contextlib import ExitStack


def reserve_port(host: str, port: int, stack: ExitStack) -> int:
    """Reserve a port, or any free one if it is 0, until `stack` closes. Raises `OSError`."""
    with ExitStack() as held:
        holder = held.enter_context(
            socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        )
        # Without this, the connections of the previous run would keep the port for a minute.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if host == "::":
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.bind((host, port))
        port = int(holder.getsockname()[1])
        if sys.platform == "linux":
            # Two holders can share a port, so a name keeps out another jetray that is starting.
            # Like a port, an abstract socket is per network namespace, and ends with its process.
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0jetray-port-{host}-{port}")
            stack.enter_context(held.pop_all())
    return port
