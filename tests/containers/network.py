"""A bridge with no route out, the network namespaces on it, their names, and forwarded ports."""

import asyncio
import itertools
import os
import random
import subprocess
from contextlib import suppress

import psutil

from tests.containers.files import run

SUBNET = "10.78.0"
GATEWAY = f"{SUBNET}.254"
SERVICES = f"{SUBNET}.224/28"  # Kubernetes picks from these


class Network:
    """The bridge, and one hosts file that stands in for DNS, here and in every container."""

    def __init__(self, directory):
        connected = any(interface.isup for interface in psutil.net_if_stats().values())
        assert os.getpid() == 1 and not connected, "this needs namespaces of its own"
        self.hosts_file = directory / "hosts"
        self.numbers = itertools.count(2)
        self._addresses = {}
        self.set_address("localhost", "127.0.0.1")
        run("mount", "--bind", self.hosts_file, "/etc/hosts")
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "bridge0", "up", "address", "02:00:00:00:00:fe", "type", "bridge")
        self.add_address(GATEWAY)

    def add_address(self, address):
        run("ip", "address", "replace", f"{address}/24", "dev", "bridge0")

    def set_address(self, name, address):
        """Makes a name resolve to an address, or with None to nothing."""
        if self._addresses.get(name) == address:
            return
        self._addresses[name] = address
        lines = (f"{address} {name}\n" for name, address in self._addresses.items() if address)
        with open(os.open(self.hosts_file, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
            file.write("".join(lines))  # in place, since it is mounted
            file.truncate()


class Sandbox:
    """The network and host name that a pod's containers share. No address is ever used twice."""

    def __init__(self, network, hostname, shares_pids=False):
        """With `shares_pids`, it also has the process 1 of all its containers, which reaps."""
        number = next(network.numbers)
        self.network = network
        self.hostname = hostname
        self.address = f"{SUBNET}.{number}"
        self._link = f"veth{number}"
        self.shares_pids = shares_pids
        script = 'hostname "$0" && echo && while :; do sleep 3600 & wait; done'
        namespaces = ["--net", "--uts", "--ipc"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "--pid", "--kill-child", "bash", "-c", script, hostname],
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self._holder.pid}", *namespaces]
        if shares_pids:
            self.enter.append(f"--pid=/proc/{self._holder.pid}/ns/pid_for_children")
        inside = ["peer", "name", "eth0", "netns", self._holder.pid]
        run("ip", "link", "add", self._link, "type", "veth", *inside)
        run("ip", "link", "set", self._link, "master", "bridge0", "up")
        commands = f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up\n"
        run(*self.enter, "ip", "-batch", "-", input=commands)
        network.set_address(hostname, self.address)

    def unplug(self):
        run("ip", "link", "set", self._link, "down")

    def remove(self):
        self.network.set_address(self.hostname, None)
        run("ip", "link", "delete", self._link)
        self._holder.kill()
        self._holder.communicate()


async def forward(host, port, targets):
    """Serves a port by passing each connection to one of `targets()`, which are (host, port)."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def serve(reader, writer):
        with suppress(OSError, IndexError, asyncio.CancelledError):  # the last comes at exit
            far_reader, far_writer = await asyncio.open_connection(*random.choice(targets()))
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        writer.close()

    return await asyncio.start_server(serve, host, port)
