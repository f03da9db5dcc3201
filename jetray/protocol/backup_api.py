"""JetStream's snapshot and restore requests, and what gateways ask of groups to serve them.

A stream is restored under an account that no client has, and takes its place in one step of meta.
"""

from typing import Annotated, Any

from msgspec import Struct

from jetray.protocol import go_json
from jetray.protocol.api_json import Strict
from jetray.protocol.errors import Declared
from jetray.protocol.stream_api import StreamConfig

SNAPSHOT_SUBJECT_INVALID = Declared(400, 10015, "deliver subject not valid")
RESTORE_FAILED = Declared(500, 10062, "restore failed: {}")
SNAPSHOT_FAILED = Declared(500, 10064, "snapshot failed: {}")
RESTORE_NAME_IN_USE = Declared(400, 10130, "stream name already in use, cannot restore")

AFTER_SEQUENCE = "Jetray-After-Sequence"  # on a snapshot request: leave out messages up to this one

# The first byte of the answer to `BACKUP.READ`, unless that is an error.
MORE, MORE_AND_BUSY, NO_MORE = b"\0", b"\1", b"\2"


class SnapshotRequest(Strict, frozen=True):
    deliver_subject: str = ""
    no_consumers: bool = False
    chunk_size: int = 0
    window_size: int = 0
    jsck: bool = False  # every message is checked as it is read, whatever this says


class RestoreRequest(Struct, frozen=True):
    # Plain values, since meta judges it later.
    config: Annotated[
        dict[str, Any], go_json.respelled(lambda config: go_json.canonical(config, StreamConfig))
    ] = {}


class Resume(Struct, frozen=True, array_like=True):
    """Where a restored consumer begins."""

    cursor: int
    delivery: int
    floor_seq: int
    floor_delivery: int
    pending: dict[int, int]  # how often each has been delivered
    exhausted: list[int]
    parked: dict[int, tuple[bytes, bytes]] = {}  # of those pending: the key, and the reason


def staging_account(account: str) -> str:
    return f"{account} (restoring)"
