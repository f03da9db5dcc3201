"""cluster.yaml on test hosts, handled with the commands that an operator has."""

import asyncio
import json
import shlex
import sys

import yaml

from loadtest.brokers import ROOT
from tests.deploy.hosts import HOME, KEY, USER, Host, Network

WORKERS = 4
IDLE_TIMEOUT_MINUTES = 0.1
PASSWORD, LINK_SECRET = "planted-password", "planted-link-secret"
TOKENS = ["first", "second", "third"]  # of users that steps revoke
PROFILE = f"export JETRAY_VENV={sys.prefix} PATH={sys.prefix}/bin:$PATH"


def settings(tokens):
    users = {"planted": {"password": PASSWORD}} | {each: {"token": each} for each in tokens}
    return yaml.safe_dump({"link_secret": LINK_SECRET, "accounts": {"A": {"users": users}}})


class Deployment:
    """A launcher, a head, and one more worker than the cluster starts with."""

    def __init__(self, directory):
        network = Network(directory, PROFILE)
        self.hosts = [Host(network, number) for number in range(1, WORKERS + 3)]
        self.launcher, self.head, *workers = self.hosts
        self.workers = {host.address: host for host in workers}
        for host in self.hosts:
            host.boot()

        cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        cluster["provider"] |= {"head_ip": self.head.address, "worker_ips": list(self.workers)}
        cluster["auth"] |= {"ssh_user": USER, "ssh_private_key": KEY}
        cluster["idle_timeout_minutes"] = IDLE_TIMEOUT_MINUTES
        cluster["file_mounts"] = {
            remote: f"{HOME}/jetray.yaml" if local == "./jetray.yaml" else local
            for remote, local in cluster["file_mounts"].items()
        }
        (self.launcher.home / "cluster.yaml").write_text(yaml.safe_dump(cluster))
        self.tokens = list(TOKENS)  # that are not revoked
        (self.launcher.home / "jetray.yaml").write_text(settings(self.tokens))

    async def revoke_by_reload(self):
        """Revoke a token with `jetray config reload`, and return the command's output.

        The command fails if a node is down, which is not an error here.
        """
        self.tokens.pop()
        (self.head.home / "new.yaml").write_text(settings(self.tokens))
        return await asyncio.to_thread(self.head.run, "jetray config reload new.yaml 2>&1; true")

    def revoke_in_the_file(self):
        """Remove a token from the config file that the next `ray up` sends, and return it."""
        revoked = self.tokens.pop()
        (self.launcher.home / "jetray.yaml").write_text(settings(self.tokens))
        return revoked

    async def _launch(self, command):
        line = f"cd {shlex.quote(str(ROOT))} && {command} {HOME}/cluster.yaml"
        await asyncio.to_thread(self.launcher.run, line)

    async def up(self):
        await self._launch("ray up --yes --disable-usage-stats")

    async def down(self):
        await self._launch("jetray down --yes")

    async def jetray(self, *arguments):
        return await asyncio.to_thread(self.head.run, shlex.join(["jetray", *arguments]))

    async def environment(self):
        """The variables that `jetray env` prints: NATS_URL and NATS_TOKEN."""
        words = shlex.split(await self.jetray("env"))
        return dict(word.split("=", 1) for word in words if "=" in word)

    async def nodes(self):
        status = json.loads(await self.jetray("status", "--json"))
        return {node["name"]: node for node in status["nodes"]}


def runs_ray(host):
    return any(name in ("raylet", "gcs_server") for name in host.programs())
