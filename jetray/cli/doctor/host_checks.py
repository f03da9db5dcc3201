"""Judges one host's report: its limits, its disk, and whether the compiled path is in use."""

from collections.abc import Iterator

from jetray.actors.host_report import DiskReport, HostReport, SyncTimes
from jetray.actors.limits import MAX_OPEN_FILES, OPEN_FILES_WANTED
from jetray.cli.doctor.findings import Finding, duration, size
from jetray.cli.tables import counted

LEAST_OPEN_FILES = 1024
ENOUGH_OPEN_FILES = 2 * MAX_OPEN_FILES  # for an actor to keep as many files open as it would
LOW_SPACE_SHARE = 0.1
LOW_SPACE_MAX_BYTES = 10 << 30  # more than this is never low
LOW_INODES = 10_000
SLOW_SYNC_S = 0.01  # the median
STALLED_SYNC_S = 0.5  # the longest

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs", "rootfs"}
_OF_A_CONTAINER = {"overlay", "aufs", "fuse.fuse-overlayfs"}
_REMOTE = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "ceph", "lustre", "gpfs"),
    *("beegfs", "9p", "virtiofs", "vboxsf"),
}
_MOVE = "Put the data directory on a local disk or a block volume, with --data or JETRAY_DATA."
_CHECK_DISK = (
    "Check that jetray's user may write there, and look for disk errors in the kernel's log."
)


def check_host(report: HostReport) -> Iterator[Finding]:
    yield _open_files(report.open_files)
    yield _memory(report)
    if (disk := report.disk) is None:
        yield Finding("disk", "failure", f"{report.data_dir}: {report.disk_error}", _CHECK_DISK)
    else:
        yield _file_system(report.data_dir, disk)
        yield _free_space(disk)
        if disk.write_error:
            detail = f"cannot write to {report.data_dir}: {disk.write_error}"
            yield Finding("sync latency", "failure", detail, _CHECK_DISK)
        elif disk.syncs is None:
            detail, advice = "not measured, since the disk is full", "Free space, and check again."
            yield Finding("sync latency", "warning", detail, advice)
        else:
            yield _sync_latency(disk.syncs)
    yield _compiled(report)


def _open_files(most: int | None) -> Finding:
    detail = "no limit" if most is None else f"the hard limit is {most:,}"
    if most is None or most >= ENOUGH_OPEN_FILES:
        return Finding("open files", "ok", detail)
    advice = (
        f"Raise the hard limit to {OPEN_FILES_WANTED}, and start jetray again: `nofile` in"
        " /etc/security/limits.conf, `LimitNOFILE=` under systemd, or `--ulimit nofile=` for"
        " a container. Each client and each open file of a replica takes one."
    )
    return Finding(
        "open files", "failure" if most < LEAST_OPEN_FILES else "warning", detail, advice
    )


def _memory(report: HostReport) -> Finding:
    available, reserve_bytes = max(report.available_bytes, 0), report.memory_reserve_bytes
    detail = (
        f"{size(available)} available of {size(report.memory_bytes)},"
        f" with {counted(report.cores, 'core')}"
    )
    if available >= reserve_bytes:
        return Finding("memory", "ok", detail)
    advice = (
        "Free memory, or raise the container's limit. Memory streams refuse writes with less than"
        f" resources.memory_reserve, {size(reserve_bytes)}, and all do with under a quarter of it."
    )
    return Finding(
        "memory", "failure" if available < reserve_bytes // 4 else "warning", detail, advice
    )


def _file_system(data: str, disk: DiskReport) -> Finding:
    kind = disk.file_system
    detail = f"{data} is on {kind or 'a file system of unknown type'}"
    if kind in _IN_MEMORY:
        return Finding("disk", "failure", f"{detail}, which a reboot empties", _MOVE)
    if kind in _OF_A_CONTAINER:
        advice = "Mount a volume at the data directory."
        return Finding("disk", "warning", f"{detail}, which ends with its container", advice)
    if kind in _REMOTE or kind.startswith("fuse"):
        detail += ", whose syncs and locks depend on a server that replicas may share"
        return Finding("disk", "warning", detail, _MOVE)
    if not disk.write_barriers:
        detail += " without write barriers, so a power cut may lose what was synced"
        return Finding("disk", "warning", detail, "Mount it without `nobarrier` or `barrier=0`.")
    return Finding("disk", "ok", detail)


def _free_space(disk: DiskReport) -> Finding:
    detail = f"{size(disk.free_bytes)} free of {size(disk.total_bytes)}"
    advice = (
        "Purge or delete streams, or enlarge the disk. Streams refuse writes with less free than"
        f" replica.store.reserve_bytes, {size(disk.reserve_bytes)}."
    )
    if disk.free_bytes < disk.reserve_bytes:
        return Finding("free space", "failure", detail, advice)
    if (inodes := disk.free_inodes) is not None and inodes < LOW_INODES:
        detail += f", but room for only {counted(inodes, 'more file')}"
        advice = "Delete other programs' files, or use a file system with more inodes."
        return Finding("free space", "warning" if inodes else "failure", detail, advice)
    low_bytes = min(disk.total_bytes * LOW_SPACE_SHARE, LOW_SPACE_MAX_BYTES)
    if disk.free_bytes < disk.reserve_bytes + low_bytes:
        return Finding("free space", "warning", detail, advice)
    return Finding("free space", "ok", detail)


def _sync_latency(syncs: SyncTimes) -> Finding:
    detail = (
        f"median {duration(syncs.median_s)}, longest {duration(syncs.longest_s)},"
        f" of {counted(syncs.count, 'sync')}"
    )
    if syncs.median_s <= SLOW_SYNC_S and syncs.longest_s <= STALLED_SYNC_S:
        return Finding("sync latency", "ok", detail)
    advice = (
        "Use an SSD, or move other programs' writes off this disk. By default, each ack of a"
        " publish to a file stream waits for a sync."
    )
    return Finding("sync latency", "warning", detail, advice)


def _compiled(report: HostReport) -> Finding:
    if report.compiled:
        return Finding("compiled path", "ok", "in use")
    if report.compiling_off:
        detail = "turned off by JETRAY_COMPILED=0, so jetray is slower"
        return Finding("compiled path", "warning", detail, "Unset it, and start jetray again.")
    advice = (
        "Install a C compiler and Python's headers (gcc and python3-dev on Debian). Then install"
        " jetray again and restart it: `make install` in a checkout, or"
        " `jetray upgrade cluster.yaml` for the hosts of `ray up`."
    )
    return Finding(
        "compiled path", "warning", "not built for this source, so jetray is slower", advice
    )
