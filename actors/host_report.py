"""What `jetray doctor` learns of a node's host. These are measurements, and hold no verdict.

The field names are part of the wire format, and the JSON of `$JETRAY.DOCTOR`.
"""

from msgspec import Struct


class SyncTimes(Struct, frozen=True):
    """How long the syncs of small appends to a file took."""

    count: int
    median_s: float
    longest_s: float


class DiskReport(Struct, frozen=True, kw_only=True):
    """The file system of a data directory."""

    file_system: str  # its type, such as ext4, or "" if unknown
    write_barriers: bool  # it is not mounted with an option that skips flushes
    total_bytes: int
    free_bytes: int
    free_inodes: int | None  # None if it has no fixed number
    reserve_bytes: int  # with less free than this, streams refuse writes
    syncs: SyncTimes | None = None  # None if it is too full to try, or the try failed
    write_error: str = ""


class ClockOffset(Struct, frozen=True):
    """How far a node's wall clock is ahead of the clock of the node that asked it."""

    offset_s: float = 0.0
    error_s: float = 0.0  # the true offset is within this of it


class HostReport(Struct, frozen=True, kw_only=True, tag_field="type", tag="host"):
    """One host, as one process on it finds it."""

    python: str
    ray: str  # "" if it is not installed
    compiled: bool
    compiling_off: bool  # by JETRAY_COMPILED=0
    open_files: int | None  # the hard limit, or None if there is none
    cores: int
    memory_bytes: int
    available_bytes: int
    memory_reserve_bytes: int  # with less available than this, memory streams refuse writes
    monitored: bool  # the configuration asks for a monitoring port
    data_dir: str
    disk: DiskReport | None = None
    disk_error: str = ""  # why there is no `disk`
    # The wall clock when the request came, and when the report was sent.
    asked_ns: int = 0
    answered_ns: int = 0
    clock: ClockOffset = ClockOffset()


class HostReports(Struct, frozen=True, tag_field="type", tag="hosts"):
    """The report of each node that gave one, by the node's id."""

    nodes: dict[str, HostReport]
