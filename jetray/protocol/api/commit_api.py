"""The `+COMMIT` of a group with state: an ack that carries a key's new value and outputs.

docs/reference/keyed-state-protocol.md describes it for those who write a client.
"""

from base64 import b64decode
from binascii import b2a_base64
from typing import Annotated, Final, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, json

from jetray.protocol.api.group_api import MAX_LEASE_BATCH

COMMIT: Final = b"+COMMIT"
STATE_HEADER: Final = b"Jetray-State"

VALUE_BYTES: Final = 512 << 10
SUBJECT_BYTES: Final = 2048  # of an output
MAX_OUTPUTS: Final = 4096  # of one commit
MAX_TTL_NS: Final = 100 * 365 * 86_400 * 10**9
DEFAULT_DELAY_NS: Final = 10**9

_EMPTY_VALUE: Final = b"="  # since some clients cannot tell an empty header from an absent one

Outcome = Literal["committed", "refused", "retry", "unknown"]
_Nanoseconds = Annotated[int, Meta(ge=0, le=MAX_TTL_NS)]


class Output(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A message that a commit publishes. In JSON, its `data` is in base64."""

    subject: str
    data: bytes = b""
    headers: dict[str, str] | None = None


class Commit(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The options that follow `+COMMIT`. In JSON, `state` is in base64."""

    state: bytes | UnsetType | None = UNSET  # None deletes the value, and UNSET leaves it
    ttl: _Nanoseconds = 0  # the new value's lifetime; 0 for no end
    count: Annotated[int, Meta(ge=1, le=MAX_LEASE_BATCH)] = 1  # the messages that it finishes
    delay: _Nanoseconds = DEFAULT_DELAY_NS  # before the next delivery, if the commit is refused
    outputs: list[Output] = []


class CommitReply(Struct, frozen=True, omit_defaults=True):
    """The reply to a `+COMMIT`.

    - `committed`: it is on the disks of a majority.
    - `refused`: it has not taken effect and never will.
    - `retry`: it has not taken effect, and the lease goes on. Send it again.
    - `unknown`: the lease has ended, and the group no longer knows how.
    """

    outcome: Outcome
    reason: str = ""


_encode: Final = json.Encoder().encode
decode_options: Final = json.Decoder(Commit).decode
decode_reply: Final = json.Decoder(CommitReply).decode

COMMITTED: Final = _encode(CommitReply("committed"))


def encode_commit(commit: Commit) -> bytes:
    return b"+COMMIT " + _encode(commit)


def encode_reply(outcome: Outcome, reason: str) -> bytes:
    return _encode(CommitReply(outcome, reason))


def encode_state(value: bytes) -> bytes:
    """Return a value as the `Jetray-State` header gives it."""
    return b2a_base64(value, newline=False) or _EMPTY_VALUE


def decode_state(text: bytes | str) -> bytes:
    """Return the value that a `Jetray-State` header gives."""
    return b64decode(text)
