"""What the head keeps in `ray-state/`, so that it is the same head after a restart.

A head without this state is a new head, with a new id. Ray's certificates derive from the id, so
the raylets of the old head cannot reach the new one, which would end them all at once. Their nodes
keep serving until the autoscaler moves their hosts over, one at a time.
"""

import secrets
import shutil
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from jetray.actors.data_dir import identity
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.reserve import save_file
from jetray.files import make_private_directory

# The id of the head that a host is to join. The host agent and all of Ray inherit it.
HEAD_ID_VARIABLE = "JETRAY_HEAD_ID"
RAY_TOKEN_FILE = "~/.ray/auth_token"  # where `ray up` puts the token of whoever runs it

# A host is "waiting" for other hosts, and "pending" while it is itself being set up.
HostState = Literal["pending", "waiting", "ready", "failed", "unreachable"]


class _Head(Struct):
    format: int = field(name="format")
    id: str = field(name="id")
    address: str | None = field(name="address")


class Launch(Struct):
    """The cluster's YAML, as of the last `ray up` whose setup of the head succeeded."""

    format: int = field(name="format")
    id: str = field(name="id")
    cluster: dict[str, Any] = field(name="cluster")


class HostReport(Struct):
    """How far the autoscaler has come with one host."""

    address: str
    state: HostState
    problem: str = ""


class SetupReport(Struct):
    """The autoscaler's progress with one `Launch`, which `jetray wait` follows."""

    format: int
    launch: str
    hosts: list[HostReport]


class HeadState:
    """Reads and writes the files in the head's `ray-state/`."""

    def __init__(self, host: HostDir) -> None:
        self._root = host.ray_state
        self.gcs = self._root / "gcs"
        self.token = self._root / "auth_token"
        self._hosts = self._root / "hosts-in-use.txt"
        self._head = self._root / "head.json"
        self._launch = self._root / "launch.json"
        self._report = self._root / "setup.json"

    def head_id(self, address: str | None) -> str | None:
        """Return the head's id, or None if it has none for this address."""
        head = identity.read_json(self._head, _Head)
        is_same = head and head.address == address and self.gcs.is_dir() and self.token.exists()
        return head.id if head and is_same else None

    def create(self, address: str | None, token: str) -> str:
        """Become a new head that keeps this token of Ray's, and return the new id."""
        self.forget_ray()
        make_private_directory(self._root)
        make_private_directory(self.gcs)
        save_file(self.token, token.encode())
        head = _Head(identity.FORMAT, secrets.token_hex(8), address)
        identity.write_json(self._head, head)
        return head.id

    def forget_ray(self) -> None:
        """Delete the id, the token, and Ray's record of its hosts and actors."""
        for path in self._head, self.token, self._report:
            path.unlink(missing_ok=True)
        shutil.rmtree(self.gcs, ignore_errors=True)

    def record_launch(self, cluster: dict[str, Any]) -> None:
        make_private_directory(self._root)
        identity.write_json(self._launch, Launch(identity.FORMAT, secrets.token_hex(8), cluster))

    def launch(self) -> Launch | None:
        """Return the last launch. There is none on any machine but the head of `ray up`."""
        return identity.read_json(self._launch, Launch)

    def hosts_in_use(self) -> list[str]:
        """Return the entries of `worker_ips` that have been started and not let go."""
        return self._hosts.read_text().split() if self._hosts.exists() else []

    def save_hosts_in_use(self, hosts: list[str]) -> None:
        save_file(self._hosts, "".join(f"{host}\n" for host in hosts).encode())

    def write_report(self, launch: Launch, hosts: list[HostReport]) -> None:
        identity.write_json(self._report, SetupReport(identity.FORMAT, launch.id, hosts))

    def report(self, launch: Launch) -> list[HostReport] | None:
        """Return the hosts' progress, or None if the autoscaler has not begun with this launch."""
        report = identity.read_json(self._report, SetupReport)
        return report.hosts if report and report.launch == launch.id else None

    def host_log(self, address: str, step: str) -> Path:
        """Return the file with the output of the last `setup` or `start` of a host."""
        return self._root.with_name("host-logs") / f"{address}.{step}.log"
