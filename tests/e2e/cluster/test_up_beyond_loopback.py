"""`jetray up --listen`, with the server and its client in network namespaces of their own."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from loadtest.brokers import JETRAY
from tests.support import tools

CLIENT = """
import asyncio, json, sys, nats

async def main(url, token=None):
    client = await nats.connect(url, token=token, allow_reconnect=False)
    await client.jetstream(timeout=30).add_stream(name="A")
    ack = await client.jetstream(timeout=30).publish("A", b"")
    print(json.dumps([ack.seq, sorted({server.uri.netloc for server in client.server_pool})]))
    await client.close()

asyncio.run(main(*sys.argv[1:]))
"""
HTTP_STATUSES = """
import sys, http.client
for path, token in ("/healthz", ""), ("/varz", ""), ("/varz", sys.argv[2]):
    connection = http.client.HTTPConnection(sys.argv[1].removeprefix("http://"))
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
    print(connection.getresponse().status)
"""


class Machine:
    """A network namespace, and the commands that run in it."""

    def __init__(self, directory, stack):
        shell = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        holder = subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert stack.enter_context(holder).stdout.readline()
        self.pid, self.directory = holder.pid, directory
        self.log = directory / "log"
        self._enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

    def run(self, *command, check=True):
        command = [*self._enter, *map(str, command)]
        done = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        assert not (check and done.returncode), done
        return done.stdout + done.stderr

    def ip(self, *lines):
        for line in lines:
            self.run("ip", *line.split())

    def publish(self, *url_and_token):
        """Return the message's sequence and the servers that the client knows, or else None."""
        said = self.run(sys.executable, "-c", CLIENT, *url_and_token, check=False)
        return None if "Authorization Violation" in said else json.loads(said)

    @contextmanager
    def up(self, *options, **env):
        """Run `jetray up`, and yield what `jetray env` says."""
        with self.log.open("wb") as log:
            command = subprocess.Popen(
                [*self._enter, JETRAY, "up", *options],
                cwd=self.directory,
                env=os.environ | env,
                stdout=log,
                stderr=log,
            )
        try:
            self.run(JETRAY, "wait", "--data=data", "--timeout=150s")
            while "Press Ctrl-C" not in self.log.read_text():
                assert command.poll() is None, self.log.read_text()
                time.sleep(0.1)
            said = self.run(JETRAY, "env", "--data=data")
            yield {name: value.strip("'") for name, value in re.findall(r"(\w+)=(.*)", said)}
        finally:
            command.terminate()
            command.wait()


@pytest.fixture
def machines(tmp_path):
    tools.require_root()
    tools.require_program("ip")
    with ExitStack() as stack:
        server, client = Machine(tmp_path, stack), Machine(tmp_path, stack)
        server.ip("link add decoy up type bridge", "address add 10.8.0.1/24 dev decoy")
        server.ip(f"link add cable up type veth peer name cable netns {client.pid}")
        client.ip("link set cable up", "address add 10.9.0.2/24 dev cable")
        server.ip("address add 10.9.0.1/24 dev cable", "route add default dev cable")
        yield server, client


@pytest.mark.timeout(600)
def test_other_machines_always_need_a_login_and_loopback_needs_none_again(machines, tmp_path):
    server, client = machines
    (tmp_path / "none.yaml").write_text("domain: hub")
    (tmp_path / "user.yaml").write_text("accounts: {$G: {users: {u: {token: sesame}}}}")

    with server.up("--nodes=2", "--port=0", JETRAY_LISTEN="0.0.0.0") as env:
        token, urls = env["NATS_TOKEN"], env["NATS_URL"].split(",")
        pages = env["JETRAY_MONITOR_URL"].split(",")
        assert all(url in server.log.read_text() for url in urls + pages)
        assert client.publish(urls[0]) is None
        told = [url.removeprefix("nats://") for url in urls]
        assert client.publish(urls[0], token) == [1, told] and told[1].startswith("10.9.0.1:")
        statuses = client.run(sys.executable, "-c", HTTP_STATUSES, pages[1], token)
        assert statuses.split() == ["200", "401", "200"]
        listening = [line.split()[3] for line in server.run("ss", "-Hltn").splitlines()]
        exposed = {each for each in listening if "127.0.0.1" not in each}
        assert exposed == {f"0.0.0.0:{url.rpartition(':')[2]}" for url in urls + pages}

        assert "Reloaded 2 of 2" in server.run(JETRAY, "config", "reload", "none.yaml")
        assert client.publish(urls[1]) is None
    logs = [server.log, *tmp_path.glob("data/**/*.log")]
    assert len(logs) >= 4 and not any(token.encode() in log.read_bytes() for log in logs)

    with server.up() as env:
        assert "NATS_TOKEN" not in env and server.publish("nats://127.0.0.1:4222")[0] == 2

    server.ip("address flush dev cable", "address add fd00::1/64 dev cable nodad")
    client.ip("address add fd00::2/64 dev cable nodad")
    assert server.run(JETRAY, "up", "--listen=10.9.0.1", check=False).count("\n") == 1
    with server.up("--listen=::", "--advertise=[fd00::1]:5222") as env:
        url = "nats://[fd00::1]:4222"
        assert env["NATS_TOKEN"] == token
        told = ["[fd00::1]:4222", "[fd00::1]:5222", "[fd00::1]:5223"]
        assert client.publish(url, token) == [3, told]
        assert server.publish("nats://127.0.0.1:4222") is None

        assert "replace the generated" in server.run(JETRAY, "config", "reload", "user.yaml")
        refusal = server.run(JETRAY, "config", "reload", "none.yaml", check=False)
        assert "would let anyone in" in refusal
        assert client.publish(url, token) is None and client.publish(url, "sesame")[0] == 4
