"""A worker pool's settings.

Settings are checked when they are made, and frozen, so a pool never sees a number that is out of
range.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jetray.login import DEFAULT_URL, Login
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.api.group_api import MAX_LEASE_BATCH

MAX_WORKERS = 10_000
MAX_CONCURRENCY = 10_000
MAX_BATCH = 10_000
DEFAULT_CONCURRENCY = 16


class WorkerError(Exception):
    """The pool cannot run as it was asked to."""


class UnusableHandler(WorkerError):
    """The handler cannot handle this consumer's messages, and no other worker would do better."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Which group a pool serves, and how. docs/guides/workers.md describes each field."""

    stream: str
    group: str  # or a plain pull consumer
    servers: Sequence[str] = field(default=(DEFAULT_URL,), repr=False)
    login: Login = field(default_factory=Login)  # its files must be on the workers' machines
    min_workers: int = 0
    max_workers: int = 10
    concurrency: int | None = None  # a worker's calls at once: by default 16, or 1 with `batch`
    # The most messages of one key in a lease: by default 1, or more for a quick handler with state.
    run: int | None = None
    batch: int = 0  # if not 0, the handler takes a list of up to so many messages
    batch_wait_s: float = 0.01  # for a batch to fill
    handler_timeout_s: float = 300.0
    retry_s: float = 1.0  # the delay after a first failure; it doubles with each further one
    max_retry_s: float = 300.0
    idle_s: float = 30.0  # how long workers must have been surplus before they are stopped
    resources: Mapping[str, float] = field(default_factory=lambda: {"CPU": 1.0})  # each worker's

    def __post_init__(self) -> None:
        if isinstance(self.servers, str):
            object.__setattr__(self, "servers", self.servers.split(","))
        for name in ("stream", "group"):
            if not is_valid_name(getattr(self, name)):
                raise WorkerError(f"{getattr(self, name)!r} is not a valid {name} name")
        ranges = {
            "max_workers": (1, MAX_WORKERS),
            "min_workers": (0, self.max_workers),
            "concurrency": (1, MAX_CONCURRENCY),
            "run": (1, MAX_LEASE_BATCH),
            "batch": (0, MAX_BATCH),
            "batch_wait_s": (0, 3600),
            "handler_timeout_s": (0.001, 1e9),
            "retry_s": (0, 1e9),
            "max_retry_s": (self.retry_s, 1e9),
            "idle_s": (0, 1e9),
        }
        for name, (least, most) in ranges.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise WorkerError(f"{name} must be from {least:g} to {most:g}, not {value:g}")
        for name, amount in self.resources.items():
            if not amount >= 0:
                raise WorkerError(f"the resource {name} must be at least 0, not {amount:g}")

    @property
    def calls_per_worker(self) -> int:
        """How many calls of the handler one worker runs at once."""
        return self.concurrency or (1 if self.batch else DEFAULT_CONCURRENCY)

    @property
    def keys_per_worker(self) -> int:
        """How many keys one worker handles at once."""
        return self.calls_per_worker * max(self.batch, 1)

    @property
    def leases_per_worker(self) -> int:
        """How many leases one worker wants: those that it handles, and its next batch."""
        return self.keys_per_worker + self.batch

    def retry_delay_s(self, deliveries: int) -> float:
        """Return the delay before a retry, which doubles with each delivery."""
        return min(self.max_retry_s, self.retry_s * 2.0 ** min(deliveries - 1, 60))
