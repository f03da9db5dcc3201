"""The files of one deployed pool, through which the commands and its controller talk.

They hold the pool's secrets, so only their owner can read them. A new version is a *candidate*
until a worker of it has started. One rename then makes it the current one, so a crash at any point
leaves either the old version or the new.
"""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, json

from jetray.actors.data_dir import identity
from jetray.files import (
    is_locked,
    make_private_directory,
    open_private,
    replace_file,
    sync_directory,
)
from jetray.workers.pools.environment import Environment
from jetray.workers.pools.limits import NAME_CHARACTERS
from jetray.workers.pools.saved_settings import SavedSettings
from jetray.workers.pools.supervisor import WorkerCounts
from jetray.workers.settings import WorkerError

# What a file of this name asks of the controller: to stop but keep its version, or not to wait.
Request = Literal["suspend", "kill"]
# The controller holds its lock for as long as it runs, and so does `jetray worker deploy`.
Lock = Literal["controller", "deploy"]

_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_-]{{0,{NAME_CHARACTERS - 1}}}")


class Version(Struct, frozen=True, kw_only=True):
    """What one `jetray worker deploy` asked for. Its code is in a file of its own."""

    format: int = field(name="format", default=identity.FORMAT)
    id: str = field(name="id")
    number: int = field(name="number")
    deployed: str = field(name="deployed")  # a time, in ISO 8601
    handler: str = field(name="handler")
    settings: SavedSettings = field(name="settings")
    environment: Environment = field(name="environment")
    metrics: str | None = field(name="metrics")  # an address, or "" for any port on loopback
    ray: str = field(name="ray")  # its address, or "" for the Ray of `jetray up`
    # The data directory whose cluster it serves, if its URLs and token are to be read there.
    data: str = field(name="data")


class Refusal(Struct, frozen=True):
    """Why a candidate did not become the current version."""

    format: int = field(name="format")
    id: str = field(name="id")
    reason: str = field(name="reason")


class Status(Struct, kw_only=True):
    """What the controller last saw. It holds no secret."""

    workers: WorkerCounts = field(default_factory=WorkerCounts)
    candidate: WorkerCounts | None = None  # its own workers, which `workers` counts too
    problem: str = ""
    handled: int = 0
    errors: int = 0
    metrics_url: str = ""
    metrics_port: int = 0  # the last one that was picked for it
    members: list[str] = []


class PoolDirectory:
    """Reads and writes a pool's files."""

    def __init__(self, parent: Path, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise WorkerError(
                f"{name!r} is not a pool's name: use up to {NAME_CHARACTERS} letters, digits,"
                " - and _, starting with a letter or a digit"
            )
        self.name = name
        self.path = parent.absolute() / name
        self.log = self.path / "pool.log"
        self._current = self.path / "current.json"
        self._refusal = self.path / "refusal.json"
        self._status = self.path / "status.json"

    @classmethod
    def all_in(cls, parent: Path) -> list["PoolDirectory"]:
        names = sorted(os.listdir(parent)) if parent.is_dir() else []
        return [cls(parent, name) for name in names if _NAME.fullmatch(name)]

    def create(self) -> None:
        make_private_directory(self.path.parent)
        make_private_directory(self.path)

    @property
    def is_deployed(self) -> bool:
        return self._current.exists()

    @property
    def is_in_use(self) -> bool:
        """Whether the pool is deployed, or is on its way there or back."""
        return self.is_deployed or self.is_locked("controller") or self.candidate() is not None

    # Versions.

    def current(self) -> Version | None:
        return identity.read_json(self._current, Version)

    def candidate(self) -> Version | None:
        """Return the version that a running `jetray worker deploy` waits for, if any."""
        paths = list(self.path.glob("candidate-*.json"))
        return identity.read_json(paths[0], Version) if paths and self.is_locked("deploy") else None

    def code(self, version: Version) -> bytes:
        return self._code(version).read_bytes()

    def propose(self, version: Version, code: bytes) -> None:
        replace_file(self._code(version), code)
        replace_file(self._candidate(version), json.encode(version))

    def is_proposed(self, version: Version) -> bool:
        return self._candidate(version).exists()

    def promote(self, version: Version) -> bool:
        """Make a candidate the current version. Returns False if it has been withdrawn."""
        try:
            self._candidate(version).replace(self._current)
        except FileNotFoundError:
            return False
        sync_directory(self.path)
        return True

    def refuse(self, version: Version, reason: str) -> None:
        with suppress(OSError):  # the log has the reason too
            identity.write_json(self._refusal, Refusal(identity.FORMAT, version.id, reason))
        self._candidate(version).unlink(missing_ok=True)

    def refusal(self, version: Version) -> str | None:
        found = identity.read_json(self._refusal, Refusal)
        return found.reason if found and found.id == version.id else None

    def withdraw_candidates(self) -> None:
        """Delete all versions but the current one."""
        for path in self.path.glob("candidate-*"):
            path.unlink(missing_ok=True)
        current = self.current()
        for path in self.path.glob("code-*"):
            if current is None or path != self._code(current):
                path.unlink(missing_ok=True)

    def remove_versions(self) -> None:
        """Delete every version, and so every secret. The log stays."""
        for pattern in ("candidate-*", self._current.name, "code-*"):  # so none is promoted later
            for path in self.path.glob(pattern):
                path.unlink(missing_ok=True)
        sync_directory(self.path)

    def _candidate(self, version: Version) -> Path:
        return self.path / f"candidate-{version.id}.json"

    def _code(self, version: Version) -> Path:
        return self.path / f"code-{version.id}"

    # The controller.

    def status(self) -> Status:
        try:
            return json.decode(self._status.read_bytes(), type=Status)
        except (OSError, ValueError):
            return Status()

    def write_status(self, status: Status) -> None:
        """Replace the status. It is not synced, since it changes often and is soon rewritten."""
        staged = self._status.with_suffix(".new")
        with open(staged, "wb", opener=open_private) as file:
            file.write(json.encode(status))
        staged.replace(self._status)

    def request(self, request: Request) -> None:
        os.close(open_private(self.path / request, os.O_CREAT))

    def is_requested(self, request: Request) -> bool:
        return (self.path / request).exists()

    def clear(self, request: Request) -> None:
        (self.path / request).unlink(missing_ok=True)

    # Locks.

    @contextmanager
    def locked(self, lock: Lock, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        with open(self.path / f"{lock}.lock", "wb", opener=open_private) as file:
            if self.is_locked(lock):
                on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def is_locked(self, lock: Lock) -> bool:
        return is_locked(self.path / f"{lock}.lock")
