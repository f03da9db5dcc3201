"""Listens in place of Ray's runtime environment agent, and starts that agent when a request comes.

The agent takes the memory of a process that has imported Ray, and most clusters never need it. The
raylet repeats a request whose connection is closed or refused, so the first one is only delayed.
The raylet would exit with its agent, so the agent is a child here, and is replaced if it dies.
The port stays reserved throughout: see `agent_port.py`.

This file runs as a script, without the installed packages.
"""

import os
import socket
import sys
import time

ARGUMENTS = ["-I", "-S", __file__]  # to go between the interpreter and the agent's script

_RETRY_S = 1.0

if __name__ == "__main__":
    options = dict(each.split("=", 1) for each in sys.argv if "=" in each)
    address = options["--node-ip-address"], int(options["--runtime-env-agent-port"])
    script = os.path.join(os.path.dirname(__file__), "die_with_parent.py")
    sharing = os.path.join(os.path.dirname(__file__), "agent_port.py")
    command = [sys.executable, "-I", "-S", script, "-u", "-P", sharing, *sys.argv[1:]]
    environment = os.environ | {"RAY_RAYLET_PID": str(os.getpid())}  # the parent that it watches
    while True:
        try:
            with socket.create_server(address, reuse_port=True) as listener:
                listener.accept()[0].close()
            os.spawnve(os.P_WAIT, sys.executable, command, environment)
        except OSError as error:
            print(f"cannot start the runtime environment agent: {error}", file=sys.stderr)
        time.sleep(_RETRY_S)
