"""Reserves the port of Ray's runtime environment agent, and lets that agent bind it.

The raylet sends Ray's token to whatever listens there. So the port is never free, not even while no
agent runs: only a socket of the same user, with `SO_REUSEPORT`, can share the reservation.

As a script, this file runs the agent's script that follows it, and sets that option for it.
"""

import runpy
import socket
import sys
from typing import Any

ARGUMENTS = ["-u", "-P", __file__]  # to go between the interpreter and the agent's script


def reserve(host: str) -> int:
    """Return a port that stays bound, but not listened on, until this process ends."""
    with socket.socket() as holder:  # without SO_REUSEADDR, which would let any user share it
        holder.bind((host, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        port: int = holder.getsockname()[1]
        holder.detach()
    return port


def _share(port: int) -> None:
    """Set `SO_REUSEPORT` on any socket of this process that is about to bind the port."""

    def before(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.bind" and arguments[1][1:2] == (port,):
            arguments[0].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)

    sys.addaudithook(before)


if __name__ == "__main__":
    options = dict(each.split("=", 1) for each in sys.argv if "=" in each)
    _share(int(options["--runtime-env-agent-port"]))
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
