"""A Ray cluster as its users start one, with `ray start` and none of jetray's settings."""

import asyncio
import json
import secrets
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.deploy.hosts import SUBNET, Host, Network

LABEL = "storage=jetray"
BARE_LABEL = "installed=nothing"  # of the host that lacks jetray
START_TRIES = 3  # `ray start` gives up on a machine that is starved of CPU
COMMAND_TIMEOUT_S = 600

# What Ray's owner runs on it: an actor that counts its calls, and a request to the autoscaler.
OWNER = """
import json, os, ray
from ray.autoscaler.sdk import request_resources

ray.init("auto", namespace="owner", log_to_driver=False)

@ray.remote(num_cpus=0, label_selector={"installed": "nothing"})
class Counter:
    calls = 0

    def call(self):
        self.calls += 1
        return self.calls, os.nice(0)

counter = Counter.options(name="counter@home", lifetime="detached", get_if_exists=True).remote()
calls, niceness = ray.get(counter.call.remote())
if calls == 1:
    request_resources(bundles=[{"owned": 1}] * 7)
print(json.dumps({
    "calls": calls,
    "niceness": niceness,
    "actors": ray.util.list_named_actors(all_namespaces=True),
    "dead": [node["NodeManagerAddress"] for node in ray.nodes() if not node["Alive"]],
    "all_free": ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"],
}))
"""


class MovingHost(Host):
    """A test host that may boot with another address than it had."""

    is_on = False

    def boot(self, number=None):
        if number is not None:
            self.address, self._mac = f"{SUBNET}.{number}", f"02:00:00:00:00:{number:02x}"
        super().boot()
        self.is_on = True

    def cut_power(self):
        super().cut_power()
        self.is_on = False

    async def attempt(self, command):
        """Returns the exit code of a shell command, and all that it printed."""
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output, _ = await asyncio.to_thread(process.communicate, timeout=COMMAND_TIMEOUT_S)
        return process.returncode, output

    async def output(self, command):
        return await asyncio.to_thread(self.run, command)


class StockRay:
    """A head, a host without jetray, three labelled hosts, and a spare that is off."""

    def __init__(self, directory):
        token = secrets.token_hex(32)
        network = Network(directory, f"export PATH={sys.prefix}/bin:$PATH RAY_AUTH_TOKEN={token}")
        self.hosts = [MovingHost(network, number) for number in range(1, 7)]
        self.head, self.bare, *self.storage, self.spare = self.hosts
        for host in self.hosts:
            # With this file, a head does not look for a cloud's metadata service.
            (host.home / "ray_bootstrap_config.yaml").write_text("{}")
        (self.head.home / "owner.py").write_text(OWNER)

    @property
    def address(self):
        return f"{self.head.address}:6379"

    async def start(self, numbers=(None,) * 5):
        """Boots every host but the spare, at the addresses that end in `numbers`."""
        head, bare, *storage = numbers
        self.head.boot(head)
        await self._ray_start(self.head, "--head --include-dashboard=false")
        self.bare.boot(bare)
        site_packages = Path(sysconfig.get_path("purelib"))
        [installed] = site_packages.glob("*jetray*.pth")
        await self.bare.output(f"mount --bind /dev/null {shlex.quote(str(installed))}")
        await self.start_raylet(self.bare, BARE_LABEL)
        for host, number in zip(self.storage, storage, strict=True):
            await self.join(host, number)

    async def join(self, host, number=None):
        host.boot(number)
        await self.start_raylet(host, LABEL)

    async def start_raylet(self, host, label):
        await self._ray_start(host, f"--address={self.address} --labels={label}")

    async def _ray_start(self, host, options):
        sizes = "--num-cpus=1 --object-store-memory=100000000"
        command = f"ray start {options} --node-ip-address={host.address} {sizes}"
        for _ in range(START_TRIES):
            code, output = await host.attempt(f"{command} --disable-usage-stats > ray.out 2>&1")
            if code == 0:
                return
        raise AssertionError(output + (host.home / "ray.out").read_text())

    async def owners_view(self):
        """Calls the owner's actor, and returns what the owner sees of the cluster."""
        return json.loads((await self.head.output("python owner.py")).splitlines()[-1])
