"""cluster.yaml on test hosts, handled with the commands that an operator has."""

import asyncio
import itertools
import json
import shlex
import subprocess
import sys

import yaml

from tests.deploy import checkout
from tests.deploy.hosts import KEY, USER, Host, Network

WORKERS = 4
IDLE_TIMEOUT_MINUTES = 0.1
COMMAND_TIMEOUT_S = 1800
PASSWORD, LINK_SECRET = "planted-password", "planted-link-secret"
TOKENS = ["first", "second", "third", "fourth"]  # of users that steps revoke
PROFILE = f"export JETRAY_VENV={sys.prefix} PATH={sys.prefix}/bin:$PATH"
# For hosts that install jetray themselves. Five builds of the hot path would take too long.
INSTALLING_PROFILE = (
    f"export PATH={sys.base_prefix}/bin:$PATH JETRAY_COMPILED=0"
    f" PIP_NO_INDEX=1 PIP_FIND_LINKS={checkout.WHEELS}"
)


def add_to_profile(host, line):
    with (host.home / ".bashrc").open("a") as profile:
        profile.write(f"{line}\n")


def remove_from_profile(host, line):
    profile = host.home / ".bashrc"
    profile.write_text(profile.read_text().replace(f"{line}\n", ""))


class Deployment:
    """An operator's machine, a head, and one more worker than the cluster starts with."""

    def __init__(self, directory, installs):
        """With `installs`, hosts install jetray. Otherwise they use this process's virtualenv."""
        self.network = Network(directory, INSTALLING_PROFILE if installs else PROFILE)
        self.hosts, self._numbers = [], itertools.count(1)
        self.launcher = self.add_launcher()
        self.head = self.add_host()
        self.workers = {host.address: host for host in (self.add_host() for _ in range(WORKERS))}
        self.listed = list(self.workers)  # as `worker_ips`
        self.tokens = list(TOKENS)  # that are not revoked
        self.more_settings = {}
        checkout.copy_source(self.checkout)

    @property
    def checkout(self):
        return self.launcher.home / "checkout"

    def add_host(self):
        host = Host(self.network, next(self._numbers))
        self.hosts.append(host)
        host.boot()
        return host

    def add_launcher(self):
        host = self.add_host()
        add_to_profile(host, PROFILE)
        return host

    def settings(self):
        users = {"planted": {"password": PASSWORD}} | {at: {"token": at} for at in self.tokens}
        own = {"link_secret": LINK_SECRET, "accounts": {"A": {"users": users}}}
        return yaml.safe_dump(own | self.more_settings)

    def _fill_in(self):
        """Edit the checkout's two YAML files, as the docs say."""
        cluster = yaml.safe_load((self.checkout / "cluster.yaml").read_text())
        cluster["provider"] |= {"head_ip": self.head.address, "worker_ips": self.listed}
        cluster["auth"] |= {"ssh_user": USER, "ssh_private_key": KEY}
        cluster["idle_timeout_minutes"] = IDLE_TIMEOUT_MINUTES
        (self.checkout / "cluster.yaml").write_text(yaml.safe_dump(cluster))
        (self.checkout / "jetray.yaml").write_text(self.settings())

    async def revoke_by_reload(self):
        """Revoke a token with `jetray config reload`, and return the command's output.

        The command fails if a node is down, which is not an error here.
        """
        self.tokens.pop()
        (self.head.home / "new.yaml").write_text(self.settings())
        return await asyncio.to_thread(self.head.run, "jetray config reload new.yaml 2>&1; true")

    async def launch(self, command, succeeds=True):
        """Run a command in the operator's checkout, and return all of its output."""
        self._fill_in()
        output = self.launcher.disk / "launch.log"  # a file, since ssh's masters keep a pipe open
        with output.open("w") as file:
            process = self.launcher.start(
                f"cd checkout && {command}", stdout=file, stderr=subprocess.STDOUT
            )
        status = await asyncio.to_thread(process.wait, COMMAND_TIMEOUT_S)
        text = output.read_text()
        assert (status == 0) == succeeds, f"{command} exited with {status}:\n{text}"
        return text

    async def up(self):
        return await self.launch("ray up --yes --disable-usage-stats cluster.yaml")

    async def down(self):
        return await self.launch("jetray down --yes cluster.yaml")

    async def jetray(self, *arguments):
        return await asyncio.to_thread(self.head.run, shlex.join(["jetray", *arguments]))

    async def environment(self):
        """The variables that `jetray env` prints, such as NATS_URL and NATS_TOKEN."""
        words = shlex.split(await self.jetray("env"))
        return dict(word.split("=", 1) for word in words if "=" in word)

    async def nodes(self):
        status = json.loads(await self.jetray("status", "--json"))
        return {node["name"]: node for node in status["nodes"]}

    async def serving(self):
        """The nodes that are ready and not removed, by name."""
        nodes = (await self.nodes()).items()
        return {at: node for at, node in nodes if node["ready"] and node["state"] != "removed"}


def runs_ray(host):
    return any(name in ("raylet", "gcs_server") for name in host.programs())
