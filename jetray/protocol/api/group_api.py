"""Message groups: their settings, how a message's key is found, and `$JETRAY.GROUP.>`.

A message's key depends only on the group's setting and on the message's subject or headers, so
every leader finds the same key.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import Annotated, Literal
from urllib.parse import quote_from_bytes

from msgspec import Meta, Struct, field

from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import Strict

KEY = "jetray.group.key"
ON_DEAD = "jetray.group.on_dead"
STATE = "jetray.group.state"

KEY_BYTES = 256  # a longer key is known by its beginning and a digest of the whole
MEMBER_CHARACTERS = 128
ERROR_BYTES = 1024  # kept of the error that a nak gives
MAX_LEASE_BATCH = 256
KEYS_PAGE = 1000
DEFAULT_MAX_DELIVER = 5  # with a dead-letter subject
MIN_SUPERVISED_LEASE_S = 10.0  # whatever `ack_wait` is, so that it outlasts an election

_DIGEST_BYTES = 16
_KEY_SETTING = re.compile(r"subject|header:[!-9;-~]{1,256}|tokens:[1-9]\d{0,2}(, ?[1-9]\d{0,2})*")
_UNQUOTED = bytes(range(48, 58)) + bytes(range(65, 91)) + bytes(range(97, 123)) + b"-._~"

KeyState = Literal["parked", "dead_letter", "delayed", "leased", "ready"]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


NOT_A_GROUP = errors.ErrorType(400, 10003, f"consumer is not a message group: it has no {KEY}")
KEY_NOT_PARKED = errors.ErrorType(400, 10003, "key '{}' is not parked")
MESSAGE_NOT_PARKED = errors.ErrorType(400, 10003, "no message without a key is parked at {}")
PARKED_ELSEWHERE = errors.ErrorType(400, 10003, "the key is parked at another message, {}")
REPLAY_FAILED = errors.ErrorType(500, 10051, "dead letters can not be replayed: {}")


class KeysRequest(Strict, frozen=True):
    """The body of `GROUP.KEYS`."""

    key: str = ""  # as in `Jetray-Key`; if given, only this key is shown
    offset: Count = 0
    limit: Annotated[int, Meta(ge=1, le=KEYS_PAGE)] = 100


class KeyRequest(Strict, frozen=True):
    """The body of `GROUP.RELEASE` and `GROUP.SKIP`, which names a parked key."""

    key: str = ""  # empty for a message without a key, which `sequence` then names
    sequence: Count = 0  # act only if the key is parked at this message, so a repeat is harmless


class EvictRequest(Strict, frozen=True):
    """The body of `GROUP.EVICT`."""

    member: str


class LeaseRenewal(Struct, frozen=True, omit_defaults=True):
    """The options that may follow `+WPI`. With them, the reply says whether the lease stands."""

    blame: bool = False  # if the lease ends with no answer, the delivery counts
    delay: Count = 0  # before the retry that follows such an end


class ReplayRequest(Strict, frozen=True):
    """The body of `GROUP.REPLAY`."""

    key: str = ""  # as in `Jetray-Key`; only its dead letters
    from_seq: Count = 1  # in the stream that holds the dead letters
    upto_seq: Count = 0  # 0 for that stream's last
    republish: bool = False  # store them in their stream as new messages, for every consumer


class MemberInfo(Struct, frozen=True, omit_defaults=True):
    """One member of a message group, as `GROUP.INFO` shows it."""

    name: str
    leases: int
    requested_messages: int = field(name="asking")  # by its waiting pulls
    isolating: bool = False  # it holds a suspect or a blamed message, so it starts no other work


class GroupInfo(Struct, frozen=True):
    """The response to `GROUP.INFO`."""

    ready_keys: int  # a message without a key counts as one
    leased_keys: int
    delayed_keys: int  # waiting to be retried, or for a dead letter to be stored
    parked_keys: int
    waiting_messages: int
    members: list[MemberInfo]
    keyless_messages: int  # waiting, or delivered since the group was created or reset
    paused: bool = False
    values: int = 0  # keys that have one, in a group with state
    outputs: int = 0  # committed, and yet to be stored in their streams


class KeyInfo(Struct, omit_defaults=True):
    """One key of a message group, as `GROUP.KEYS` shows it."""

    key: str
    state: KeyState
    depth: int
    sequence: int  # of its first message
    deliveries: int = 0
    holder: str = ""
    reason: str = field(name="why", default="")
    age_ns: int | None = None  # of its first message
    error: str = ""  # why its first message last failed, if its member said


class KeysPage(Struct, frozen=True):
    """The response to `GROUP.KEYS`."""

    total: int
    keys: list[KeyInfo]


class ReplayResponse(Struct, frozen=True):
    """The response to `GROUP.REPLAY`."""

    replayed: int
    next_seq: int  # where to go on from, or 0 once all is done
    upto_seq: int
    skipped: int = 0  # dead letters that the consumer can not take; they stay in their stream


def check_settings(metadata: Mapping[str, str]) -> None:
    """Refuse invalid `jetray.group.*` metadata."""
    if KEY in metadata and not _KEY_SETTING.fullmatch(metadata[KEY]):
        raise errors.CONSUMER_CREATE(
            f"{KEY} must be 'subject', 'header:NAME' or 'tokens:N,M', counting from 1"
        )
    if metadata.get(ON_DEAD, "continue") not in ("continue", "hold"):
        raise errors.CONSUMER_CREATE(f"{ON_DEAD} must be 'continue' or 'hold'")
    if ON_DEAD in metadata and KEY not in metadata:
        raise errors.CONSUMER_CREATE(f"{ON_DEAD} needs {KEY}")
    if metadata.get(STATE, "true") not in ("true", "false"):
        raise errors.CONSUMER_CREATE(f"{STATE} must be 'true' or 'false'")
    if STATE in metadata and KEY not in metadata:
        raise errors.CONSUMER_CREATE(f"{STATE} needs {KEY}")


def parks_on_failure(metadata: Mapping[str, str], has_dead_letters: bool) -> bool:
    """Whether a message that fails for good parks its key.

    The default is never stored, so it follows an update that adds or removes dead letters.
    """
    return metadata.get(ON_DEAD, "continue" if has_dead_letters else "hold") == "hold"


def token_numbers(setting: str) -> list[int]:
    """List the subject tokens that make the key, counted from 1. Empty for other kinds of key."""
    kind, _, detail = setting.partition(":")
    return [int(each) for each in detail.split(",")] if kind == "tokens" else []


def is_in_header(setting: str) -> bool:
    return setting.startswith("header:")


def key_reader(setting: str) -> Callable[[Sequence[bytes]], list[bytes]]:
    """Make a function that gives the key of each header block or subject, as the setting needs.

    A message without a key gives `b""`.
    """
    kind, _, detail = setting.partition(":")
    name = detail.encode()
    places = [number - 1 for number in token_numbers(setting)]
    last, lookup = max(places, default=0), headers.lookup

    def read(texts: Sequence[bytes]) -> list[bytes]:
        if kind == "header":
            keys = [lookup(block, name) or _lookup_in_any_case(block, name) for block in texts]
        elif kind == "subject":
            keys = list(texts)
        else:
            found = dict.fromkeys(texts, b"")
            for subject in found:
                if len(tokens := subject.split(b".")) > last:
                    found[subject] = b".".join([tokens[at] for at in places])
            keys = list(map(found.__getitem__, texts))
        return keys if max(map(len, keys), default=0) <= KEY_BYTES else list(map(_short, keys))

    return read


def stored_key(key: bytes) -> bytes:
    """Return a key as a group knows it. A long one may come whole, or as `Jetray-Key` has it."""
    is_short_form = len(key) == KEY_BYTES + 1 + 2 * _DIGEST_BYTES and key[KEY_BYTES] == ord("~")
    return key if is_short_form else _short(key)


def quote_key(key: bytes) -> bytes:
    """Percent-encode a key, as `Jetray-Key` and the API show it."""
    return quote_from_bytes(key, safe="").encode() if key.translate(None, _UNQUOTED) else key


def _lookup_in_any_case(block: bytes, name: bytes) -> bytes:
    start = block.lower().find(b"\r\n%b:" % name.lower())
    if start < 0:
        return b""
    return headers.lookup(block, block[start + 2 : start + 2 + len(name)]) or b""


def _short(key: bytes) -> bytes:
    if len(key) <= KEY_BYTES:
        return key
    return b"%b~%b" % (
        key[:KEY_BYTES],
        blake2b(key, digest_size=_DIGEST_BYTES).hexdigest().encode(),
    )
