"""Asks the fork server to run a Python script in this process's place, and exits.

The raylet starts this in place of each worker, with the server's socket, the script and its
arguments. The worker also gets this process's environment and standard streams.

A worker whose `runtime_env` sets `NO_FORK_VARIABLE` is started as a new interpreter instead.

This file runs as a script, without the installed packages.
"""

import json
import os
import socket
import sys

ARGUMENTS = ["-I", "-S", __file__]  # to go between the interpreter and the server's socket
STREAMS = [0, 1, 2]
NO_FORK_VARIABLE = "JETRAY_NO_FORK"

if __name__ == "__main__":
    if os.environ.get(NO_FORK_VARIABLE):
        script = os.path.join(os.path.dirname(__file__), "die_with_parent.py")
        os.execv(sys.executable, [sys.executable, "-I", "-S", script, *sys.argv[2:]])
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [b"\0"], STREAMS)
        server.sendall(json.dumps([sys.argv[2:], dict(os.environ)]).encode())
