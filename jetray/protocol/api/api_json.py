"""The JSON conventions that all of JetStream's API shares: requests, times, names, events.

Every request body is read through `go_json`, so a permission check and a handler see the same
request.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from random import Random
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, json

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
_fields_of = cache(msgspec.structs.fields)

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Unsigned = Annotated[int, Meta(ge=0)]


class Strict(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of a request, or a part of one, in which an unknown field is an error."""


def decode_request(body: bytes, kind: type[T], *, ignore_unknown: bool = False) -> T:
    """Read a request by the rules of `go_json`, as nats-server does, or raise `INVALID_JSON`.

    So 0 and null leave a field at its default, whatever its bounds. `ignore_unknown` relaxes a
    `Strict` request.
    """
    fields = request_fields(body, kind)
    if ignore_unknown and isinstance(fields, dict) and issubclass(kind, Struct):
        fields = {name: fields[name] for name in kind.__struct_encode_fields__ if name in fields}
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        unknown = _UNKNOWN_FIELD.match(str(error))
        reason = f'json: unknown field "{unknown[1]}"' if unknown else error
        raise errors.INVALID_JSON(reason) from None


def decode_valid_fields(body: bytes, kind: type[T]) -> T:
    """Read a request for a permission check. Never fails: invalid parts keep their defaults.

    So the check sees all that a handler could act on, even a handler that forgives a bad field.
    """
    with suppress(errors.ApiError):
        return valid_part(request_fields(body, kind), kind) or kind()
    return kind()


def valid_part(value: Any, kind: Any) -> Any:
    """Convert plain values to `kind`, less the parts that do not fit. None if nothing does."""
    if kind is str:  # this and the next avoid an exception for each item of a long, bad list
        return value if isinstance(value, str) else None
    if isinstance(kind, type(Struct)) and not isinstance(value, dict):
        return None
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, kind)
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:  # an optional value
        return valid_part(value, inner[0])
    if origin is tuple and isinstance(value, list):
        return tuple(part for item in value if (part := valid_part(item, inner[0])) is not None)
    if origin is dict and isinstance(value, dict):
        return {key: item for key, item in value.items() if valid_part(item, inner[1]) is not None}
    if isinstance(kind, type(Struct)):
        given = (each for each in _fields_of(kind) if each.encode_name in value)
        parts = {each.name: valid_part(value[each.encode_name], each.type) for each in given}
        return kind(**{name: part for name, part in parts.items() if part is not None})
    return None


def request_fields(body: bytes, kind: type) -> Any:
    """Parse a request into plain values, spelled as `kind` declares them but not type-checked."""
    try:
        return go_json.loads(body.strip() or b"{}", kind)
    except ValueError as error:
        raise errors.INVALID_JSON(error) from None


def require_empty(body: bytes) -> None:
    """Refuse a body for a call that takes none."""
    if not is_empty_request(body):
        raise errors.REQUEST_NOT_EMPTY()


def is_empty_request(body: bytes) -> bool:
    """Whether a body is blank, `null`, or an object without members."""
    return _EMPTY.fullmatch(body.strip()) is not None


def api_level_met(level: bytes | None) -> bool:
    """Whether jetray may act on a message with this `Nats-Required-Api-Level`, or with none."""
    return not level or (_LEVEL.fullmatch(level) is not None and int(level) <= API_LEVEL)


def encode_advisory(
    event: str,
    kind: str,
    fields: Mapping[str, object],
    wall_ns: int,
    random: Random,
    family: str = "advisory",
) -> tuple[bytes, bytes]:
    """Return the subject and payload of an advisory or, with `family="metric"`, of a metric.

    `event` ends the subject, as `STREAM.CREATED.ORDERS` does. `kind` ends the type, as
    `stream_action` does.
    """
    type_, id_ = f"io.nats.jetstream.{family}.v1.{kind}", f"{random.getrandbits(88):022X}"
    payload = json.encode({"type": type_, "id": id_, "timestamp": format_time(wall_ns), **fields})
    return f"$JS.EVENT.{family.upper()}.{event}".encode(), payload


def format_time(wall_ns: int) -> str:
    """Format a time as RFC 3339 in UTC, to the nanosecond, without trailing zeros."""
    seconds, ns = divmod(wall_ns, 10**9)
    return f"{_format_second(seconds)}{f'.{ns:09}'.rstrip('0').rstrip('.')}Z"


@lru_cache(maxsize=1024)
def _format_second(seconds: int) -> str:
    return (_EPOCH + timedelta(seconds=seconds)).isoformat().removesuffix("+00:00")


def parse_time(text: str) -> int:
    """Parse RFC 3339 into nanoseconds since 1970. `datetime` alone would round to microseconds."""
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
    """Whether a stream or a consumer may have this name. Its length is checked elsewhere."""
    return _NAME.fullmatch(name) is not None


def metadata_bytes(metadata: Mapping[str, str]) -> int:
    return sum(len(key.encode()) + len(value.encode()) for key, value in metadata.items())


def stored_metadata(metadata: Mapping[str, str], required_level: int) -> dict[str, str]:
    """Return the metadata to store: without the keys about the server, which clients echo back."""
    kept = {key: value for key, value in metadata.items() if key not in _SERVER_METADATA}
    return dict(sorted({**kept, "_nats.req.level": str(required_level)}.items()))


def added_jetray_keys(metadata: Mapping[str, str], before: Mapping[str, str]) -> list[str]:
    """List the `jetray.*` keys, in any letter case, that a request would add.

    Keys that a stream or consumer has already are never refused, so that it can still be updated.
    """
    return [key for key in metadata if key.lower().startswith("jetray.") and key not in before]


def shown_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the metadata as responses show it, with the server's version and API level."""
    return {**metadata, **_SERVER_METADATA}
