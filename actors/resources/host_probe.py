"""Measures a host for `jetray doctor`: its versions, its limits, and a data directory's disk.

The only thing that it writes is one small temporary file, and not on a disk that is full.
"""

import asyncio
import os
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from statistics import median
from threading import Thread
from typing import TypeVar

import psutil
from msgspec.structs import replace

from jetray import compiled
from jetray.actors.host_report import DiskReport, HostReport, SyncTimes
from jetray.actors.resources.system_memory import SystemMemory
from jetray.cgroups import usable_cores
from jetray.config.schema import Config
from jetray.files import sync_now

DISK_TIMEOUT_S = 5.0
MAX_SYNCS = 50
SYNCS_S = 1.0  # no sync starts after this long
APPEND_BYTES = 4096
_LEAST_FREE_BYTES = 4 * MAX_SYNCS * APPEND_BYTES  # beyond the reserve, for the syncs to be tried
_NO_BARRIERS = {"nobarrier", "barrier=0", "volatile", "fsync=volatile"}

T = TypeVar("T")


class HostProbe:
    """Measures in threads, so that a disk that hangs never holds up the caller's event loop.

    Calls that overlap share one measurement, so a disk that hangs keeps only one thread.
    """

    def __init__(self, data: Path, config: Config) -> None:
        self._data, self._config = data, config
        self._host: asyncio.Future[HostReport] | None = None
        self._disk: asyncio.Future[DiskReport | OSError] | None = None

    async def measure(self) -> HostReport:
        if self._host is None or self._host.done():
            self._host = _in_thread(self._measure_host)
        if self._disk is None or self._disk.done():
            self._disk = _in_thread(self._try_to_measure_disk)
        host, disk = self._host, self._disk
        await asyncio.wait([disk], timeout=DISK_TIMEOUT_S)
        report = await asyncio.shield(host)
        if not disk.done():
            return replace(report, disk_error=f"no answer in {DISK_TIMEOUT_S:g} s")
        if isinstance(result := disk.result(), OSError):
            return replace(report, disk_error=_reason(result))
        return replace(report, disk=result)

    def _measure_host(self) -> HostReport:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        memory = SystemMemory().read()
        return HostReport(
            python=platform.python_version(),
            ray=_ray_version(),
            compiled=compiled.in_use(),
            compiling_off=os.environ.get("JETRAY_COMPILED") == "0",
            open_files=None if most_files == resource.RLIM_INFINITY else most_files,
            cores=usable_cores(),
            memory_bytes=memory.total_bytes,
            available_bytes=memory.available_bytes,
            memory_reserve_bytes=self._config.resources.reserve_bytes(memory.total_bytes),
            monitored=bool(self._config.monitor_port_offset),
            data_dir=str(self._data),
        )

    def _try_to_measure_disk(self) -> DiskReport | OSError:
        try:
            return _measure_disk(self._data, self._config.replica.store.reserve_bytes)
        except OSError as error:
            return error


def _in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Run a function in a daemon thread. A pool's thread would keep the process from exiting."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    Thread(target=run, name="jetray-doctor", daemon=True).start()
    return asyncio.wrap_future(result)


def _ray_version() -> str:
    """Return the version of the Ray that this process runs, or else of the installed one."""
    try:
        return getattr(sys.modules.get("ray"), "__version__", "") or metadata.version("ray")
    except metadata.PackageNotFoundError:
        return ""


def _measure_disk(data: Path, reserve_bytes: int) -> DiskReport:
    """Measure the file system that holds `data`, or that would hold it if it were created."""
    data = Path(os.path.realpath(data))
    directory = next(each for each in (data, *data.parents) if each.exists())
    usage = os.statvfs(directory)
    file_system, options = _mount_of(directory)
    report = DiskReport(
        file_system=file_system,
        write_barriers=_NO_BARRIERS.isdisjoint(options.split(",")),
        total_bytes=usage.f_blocks * usage.f_frsize,
        free_bytes=usage.f_bavail * usage.f_frsize,
        free_inodes=usage.f_favail if usage.f_files else None,
        reserve_bytes=reserve_bytes,
    )
    if report.free_bytes < reserve_bytes + _LEAST_FREE_BYTES:
        return report
    try:
        return replace(report, syncs=_time_syncs(directory))
    except OSError as error:
        return replace(report, write_error=_reason(error))


def _mount_of(directory: Path) -> tuple[str, str]:
    """Return the type and options of a directory's file system."""
    # Of several mounts at one place, the last is on top.
    mounts = {each.mountpoint: each for each in psutil.disk_partitions(all=True)}
    for each in (directory, *directory.parents):
        if str(each) in mounts and os.path.ismount(each):
            return mounts[str(each)].fstype, mounts[str(each)].opts
    return "", ""


def _time_syncs(directory: Path) -> SyncTimes:
    times_s: list[float] = []
    end_s, block = time.monotonic() + SYNCS_S, os.urandom(APPEND_BYTES)
    # It has a name, since a file system may skip the sync of a file that has none.
    with tempfile.NamedTemporaryFile(prefix=".doctor-", dir=directory, buffering=0) as file:
        while not times_s or (len(times_s) < MAX_SYNCS and time.monotonic() < end_s):
            file.write(block)
            began_s = time.monotonic()
            sync_now(file.fileno())
            times_s.append(time.monotonic() - began_s)
    return SyncTimes(len(times_s), median(times_s), max(times_s))


def _reason(error: OSError) -> str:
    return error.strerror or str(error)
