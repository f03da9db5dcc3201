import os
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from jetray.actors.ray import agent_on_demand, agent_port
from tests.support.waiting import eventually

# Binds its port as Ray's agent does, answers once, and dies.
AGENT = """
import socket, sys

with socket.create_server(("127.0.0.1", int(sys.argv[-1].split("=")[1]))) as listener:
    listener.accept()[0].sendall(b"agent")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems share ports by other rules")
@pytest.mark.parametrize("script", [agent_port, agent_on_demand])
async def test_the_agents_port_is_never_free_and_yet_the_agent_can_bind_it(tmp_path, script):
    address = "127.0.0.1", agent_port.reserve("127.0.0.1")
    (tmp_path / "main.py").write_text(AGENT)
    options = f"--node-ip-address={address[0]}", f"--runtime-env-agent-port={address[1]}"

    def is_answered():
        for host in (address[0], ""):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                other.bind((host, address[1]))
        with suppress(ConnectionError), socket.create_connection(address) as connection:
            return connection.recv(5) == b"agent"

    assert not is_answered()
    command = [sys.executable, *script.ARGUMENTS, os.fspath(tmp_path / "main.py"), *options]
    with subprocess.Popen(command) as process:
        try:
            for _ in range(2 if script is agent_on_demand else 1):  # which replaces a dead one
                await eventually(is_answered)
        finally:
            process.kill()
    assert not is_answered()
