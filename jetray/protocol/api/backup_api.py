"""JetStream's snapshot and restore requests, and jetray's headers for them.

A stream is restored under a staging account that no client has. One catalog update then moves it to
its own account.
"""

from typing import Annotated, Any

from msgspec import Struct

from jetray.protocol.api import go_json
from jetray.protocol.api.api_json import Strict
from jetray.protocol.api.errors import ErrorType
from jetray.protocol.api.stream_api import StreamConfig

SNAPSHOT_SUBJECT_INVALID = ErrorType(400, 10015, "deliver subject not valid")
RESTORE_FAILED = ErrorType(500, 10062, "restore failed: {}")
SNAPSHOT_FAILED = ErrorType(500, 10064, "snapshot failed: {}")
RESTORE_NAME_IN_USE = ErrorType(400, 10130, "stream name already in use, cannot restore")

AFTER_SEQUENCE = "Jetray-After-Sequence"  # on a snapshot request: leave out messages up to this one
# On a restore request, with a backup's fingerprint: only say whether it would be accepted.
DRY_RUN = "Jetray-Dry-Run"
# On `STREAM.NAMES`: also name the caller's account and, for an operator, all accounts.
LIST_ACCOUNTS = "Jetray-List-Accounts"
# On `STREAM.NAMES`: also name the streams to which each stream's groups have sent outputs.
LIST_TARGETS = "Jetray-List-Targets"
# In the metadata of a consumer that nats-server made for a source, until jetray's replaces it.
FROM_NATS_SERVER = "_nats.restored"

# The first byte of the answer to `BACKUP.READ`, unless that is an error.
MORE, MORE_AND_BUSY, NO_MORE = b"\0", b"\1", b"\2"

# In the claim of a group with state, once its stream is not staged. Until then it is 0.
SERVING_REVISION = 1

_STAGING = " (restoring)"


class SnapshotRequest(Strict, frozen=True):
    """The body of `STREAM.SNAPSHOT`."""

    deliver_subject: str = ""
    no_consumers: bool = False
    chunk_size: int = 0
    window_size: int = 0
    jsck: bool = False  # every message is checked as it is read, whatever this says


class RestoreRequest(Struct, frozen=True):
    """The body of `STREAM.RESTORE`."""

    # Plain values, since meta validates the config later.
    config: Annotated[
        dict[str, Any], go_json.respelled(lambda config: go_json.canonical(config, StreamConfig))
    ] = {}


class RestoredConsumerState(Struct, frozen=True, array_like=True):
    """The delivery state that a restored consumer starts from."""

    cursor: int
    delivery: int
    floor_seq: int
    floor_delivery: int
    pending: dict[int, int]  # how often each has been delivered
    exhausted: list[int]
    parked: dict[int, tuple[bytes, bytes]] = {}  # of those pending: the key, and the reason
    errors: dict[int, bytes] = {}  # of those parked: the last that a nak gave


def staging_account(account: str) -> str:
    """The hidden account that holds this account's streams while they are being restored."""
    return account + _STAGING


def is_staging_account(account: str) -> bool:
    return account.endswith(_STAGING)
