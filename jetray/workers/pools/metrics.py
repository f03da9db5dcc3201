"""A pool's Prometheus metrics, and the HTTP port that serves them.

Counters are sums over all the workers that the pool has had, so they do not fall when one ends.
"""

import os
import socket
from collections.abc import Iterator
from itertools import accumulate

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from jetray.workers.pools.limits import METRICS_IDLE_S
from jetray.workers.pools.supervisor import PoolSupervisor, WorkerCounts
from jetray.workers.settings import WorkerError
from jetray.workers.stats import LATENCY_BOUNDS_S, WorkerStats

LOOPBACK = "127.0.0.1"

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Each counter of `WorkerStats`, with its metric's name and help.
_COUNTERS = {
    "handled": ("handled", "Messages whose handler returned"),
    "errors": ("errors", "Messages whose handler failed or timed out"),
    "rejected": ("rejected", "Messages whose handler raised Reject"),
    "postponed": ("postponed", "Messages whose handler raised Retry"),
    "commits_refused": ("refused_commits", "Commits that the group refused"),
}


class PoolMetrics:
    """Gathers a pool's figures, as a collector for `prometheus_client`."""

    def __init__(self, pool: str) -> None:
        self.supervisors: list[PoolSupervisor] = []  # those that are running
        self._crashes = 0
        self._labels = {"pool": pool}
        self._living: dict[str, WorkerStats] = {}
        self._ended = WorkerStats()

    def worker_reported(self, worker: str, stats: WorkerStats) -> None:
        self._living[worker] = stats

    @property
    def counts(self) -> WorkerCounts:
        return WorkerCounts.total(each.counts for each in self.supervisors)

    def worker_ended(self, worker: str, crashed: bool) -> None:
        self._crashes += crashed
        self._ended.add(self._living.pop(worker, WorkerStats()))

    def total(self) -> WorkerStats:
        total = WorkerStats()
        for stats in (self._ended, *self._living.values()):
            total.add(stats)
        return total

    def collect(self) -> Iterator[Metric]:
        total, by_state = self.total(), self.counts
        is_up = any(not (each.outage or each.start_error) for each in self.supervisors)
        yield self._single("up", "1 while the pool can serve its group", "gauge", is_up)
        workers = Metric("jetray_pool_workers", "Workers, by state", "gauge")
        for state in ("running", "starting", "waiting", "stopping"):
            labels = self._labels | {"state": state}
            workers.add_sample(workers.name, labels, getattr(by_state, state))
        yield workers
        yield self._single("crashes", "Workers that died", "counter", self._crashes)
        for field, (name, text) in _COUNTERS.items():
            yield self._single(name, text, "counter", getattr(total, field))
        latency = Metric("jetray_pool_handler_seconds", "One call of the handler", "histogram")
        counts = list(accumulate(total.latency_counts))
        for bound, below in zip([*map(str, LATENCY_BOUNDS_S), "+Inf"], counts, strict=True):
            latency.add_sample(f"{latency.name}_bucket", self._labels | {"le": bound}, below)
        latency.add_sample(f"{latency.name}_count", self._labels, counts[-1])
        latency.add_sample(f"{latency.name}_sum", self._labels, total.latency_sum_s)
        yield latency

    def _single(self, name: str, text: str, kind: str, value: float) -> Metric:
        metric = Metric(f"jetray_pool_{name}", text, kind)
        metric.add_sample(metric.name + "_total" * (kind == "counter"), self._labels, value)
        return metric


def parse_address(text: str) -> tuple[str, int]:
    """Split `[HOST:]PORT`. The host is loopback unless one is given."""
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and int(port) < 1 << 16):
        raise WorkerError(f"the address for metrics must be PORT or HOST:PORT, not {text!r}")
    return host.strip("[]") or LOOPBACK, int(port)


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise WorkerError(f"cannot serve metrics at {_bracketed(host)}:{port}: {why}") from None


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


class MetricsServer:
    """Serves `/metrics` at one address at a time."""

    def __init__(self, metrics: PoolMetrics) -> None:
        self.url = ""
        self.port = 0
        self._metrics = metrics
        self._runner: web.AppRunner | None = None

    def check(self, host: str, port: int) -> None:
        """Raise `WorkerError` if `listen` would fail now. The present address is not disturbed."""
        _bind(host, 0 if self.url and port == self.port else port).close()

    async def listen(self, host: str, port: int) -> None:
        """Leave the present address, if any, and listen at this one. Raises `WorkerError`."""
        await self.close()
        listener = _bind(host, port)
        app = web.Application()
        app.router.add_get("/metrics", self._answer)
        self._runner = web.AppRunner(
            app, access_log=None, keepalive_timeout=METRICS_IDLE_S, shutdown_timeout=0
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()
        self.port = listener.getsockname()[1]
        self.url = f"http://{_bracketed(host)}:{self.port}/metrics"

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()
        self.url, self._runner = "", None

    async def _answer(self, request: web.Request) -> web.Response:
        body = generate_latest(self._metrics)
        return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})
