"""The JSON conventions that all of JetStream's API shares: requests, responses, times, events."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from random import Random
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, json

from jetray.protocol import headers
from jetray.protocol.api import errors, go_json

T = TypeVar("T")

NATS_VERSION = "2.15.3"  # the nats-server whose behaviour jetray follows
API_LEVEL = 5
NAME_BYTES = 255
DESCRIPTION_BYTES = 4 * 1024
METADATA_BYTES = 128 * 1024
NO_TIME = "0001-01-01T00:00:00Z"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_NAME = re.compile(r"[^ \t\r\n\f.*>\\/]+")
_EMPTY = re.compile(rb"|null|\{\s*\}")
_LEVEL = re.compile(rb"[+-]?\d{1,18}")
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*?)`", re.DOTALL)
_SERVER_METADATA = {"_nats.level": str(API_LEVEL), "_nats.ver": NATS_VERSION}

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Unsigned = Annotated[int, Meta(ge=0)]


class Strict(Struct, frozen=True, forbid_unknown_fields=True):
    """A request, or a part of one, in which an unknown field is an error."""


def decode_request(body: bytes, kind: type[T], *, ignore_unknown: bool = False) -> T:
    """Read a request as nats-server does. `ignore_unknown` relaxes a `Strict` one."""
    fields = request_fields(body, kind)
    if ignore_unknown and isinstance(fields, dict) and issubclass(kind, Struct):
        fields = {name: fields[name] for name in kind.__struct_encode_fields__ if name in fields}
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        unknown = _UNKNOWN_FIELD.match(str(error))
        reason = f'json: unknown field "{unknown[1]}"' if unknown else error
        raise errors.INVALID_JSON(reason) from None


def request_fields(body: bytes, kind: type) -> Any:
    """A request as plain values, spelled as `kind` declares them, with their types unchecked."""
    try:
        return go_json.loads(body.strip() or b"{}", kind)
    except ValueError as error:
        raise errors.INVALID_JSON(error) from None


def is_empty_request(body: bytes) -> bool:
    """Whether a body is blank, `null`, or an object without members."""
    return _EMPTY.fullmatch(body.strip()) is not None


def api_level_met(header: bytes) -> bool:
    """Whether a request's `Nats-Required-Api-Level`, if it has one, allows jetray to act on it."""
    level = headers.lookup(header, b"Nats-Required-Api-Level")
    return not level or (_LEVEL.fullmatch(level) is not None and int(level) <= API_LEVEL)


def encode_response(kind: str, fields: Mapping[str, object]) -> bytes:
    """`kind` is such as `stream_info_response`."""
    return json.encode({"type": f"io.nats.jetstream.api.v1.{kind}", **fields})


def encode_event(kind: str, fields: Mapping[str, object], wall_ns: int, random: Random) -> bytes:
    """`kind` is such as `advisory.v1.stream_action`."""
    head = {
        "type": f"io.nats.jetstream.{kind}",
        "id": f"{random.getrandbits(88):022X}",
        "timestamp": format_time(wall_ns),
    }
    return json.encode({**head, **fields})


def format_time(wall_ns: int) -> str:
    """RFC 3339 in UTC, to the nanosecond, without trailing zeros."""
    seconds, ns = divmod(wall_ns, 10**9)
    whole = (_EPOCH + timedelta(seconds=seconds)).isoformat().removesuffix("+00:00")
    return f"{whole}{f'.{ns:09}'.rstrip('0').rstrip('.')}Z"


def parse_time(text: str) -> int:
    """Nanoseconds since 1970, from RFC 3339. `datetime` alone would round to microseconds."""
    problem = errors.INVALID_JSON(f'time "{text}" is not like "2026-01-02T15:04:05Z"')
    parts = _TIME.fullmatch(text)
    if parts is None:
        raise problem
    try:
        whole = datetime.fromisoformat(parts[1] + parts[3]) - _EPOCH
    except ValueError:
        raise problem from None
    return whole // timedelta(seconds=1) * 10**9 + int((parts[2] or "")[:9].ljust(9, "0"))


def is_valid_name(name: str) -> bool:
    """Whether a stream or a consumer may have this name, its length apart."""
    return _NAME.fullmatch(name) is not None


def metadata_bytes(metadata: Mapping[str, str]) -> int:
    return sum(len(key.encode()) + len(value.encode()) for key, value in metadata.items())


def stored_metadata(metadata: Mapping[str, str], required_level: int) -> dict[str, str]:
    """A config's metadata without what describes the server, which clients echo back."""
    kept = {key: value for key, value in metadata.items() if key not in _SERVER_METADATA}
    return dict(sorted({**kept, "_nats.req.level": str(required_level)}.items()))


def added_jetray_keys(metadata: Mapping[str, str], before: Mapping[str, str]) -> list[str]:
    """The keys in jetray's own namespace, in any letter case, that a request would add.

    Those that an asset has already are never refused, so that it can still be updated.
    """
    return [key for key in metadata if key.lower().startswith("jetray.") and key not in before]


def shown_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    return {**metadata, **_SERVER_METADATA}
