"""Asks the hosts of `ray up`, over ssh, which jetray they have installed, and switches to it."""

from pathlib import Path
from typing import Any, Self

import click

from jetray.actors.admin_client import ClusterAccess, read_access
from jetray.actors.hosts import ssh
from jetray.actors.hosts.head_state import HeadState
from jetray.actors.hosts.host_dir import HostDir
from jetray.cli.target import data_directories
from jetray.terminal import plain

VERSION_PREFIX = "jetray-installed="  # marks the answer among a login shell's own lines


class HostVersions:
    """Runs `jetray host version` on hosts. It needs no running node."""

    def __init__(self, auth: dict[str, Any]) -> None:
        self._auth = auth

    @classmethod
    def of(cls, access: ClusterAccess, data: Path | None) -> Self | None:
        """Return one for this cluster's hosts, or None unless this is the head of `ray up`."""
        for directory in data_directories(data):
            if read_access(directory) == access:
                launch = HeadState(HostDir(directory)).launch()
                return cls(launch.cluster["auth"]) if launch and launch.cluster else None
        return None

    def installed(self, address: str) -> str:
        return self._ask(address, "jetray host version")

    def activate(self, address: str) -> str:
        """Have the host start its next processes from what it has installed, and return that."""
        return self._ask(address, "jetray host version --activate")

    def _ask(self, address: str, command: str) -> str:
        result = ssh.run(self._auth, address, command)
        _, found, answer = result.stdout.rpartition(VERSION_PREFIX)
        if result.returncode or not found:
            why = (ssh.problem(result) or "no answer").removeprefix("Error: ")
            raise click.ClickException(plain(f"on the host {address}: {why}"))
        return answer.split()[0]
