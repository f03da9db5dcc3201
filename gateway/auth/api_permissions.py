"""Keeps a user from having JetStream do what its own permissions forbid.

An API call can make the server publish somewhere, listen somewhere, or read a stream. What it would
publish to must be open to the user, and what it would listen to or read must not be denied.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from jetray.gateway.auth.permissions import PermissionSet, allows_reply
from jetray.protocol import publish_headers
from jetray.protocol.api import go_json
from jetray.protocol.api.api_json import request_fields
from jetray.protocol.api.backup_api import RestoreRequest, SnapshotRequest
from jetray.protocol.api.consumer_api import DEAD_LETTER, ConsumerConfig, CreateRequest
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import ReplayRequest
from jetray.protocol.api.stream_api import InfoRequest, StreamConfig
from jetray.wire.gateway import LeaderClaim

PUBLISH, SUBSCRIBE = "Publish", "Subscription"
SCHEDULE_HEADER_PREFIX = b"\nNats-Schedule"  # in any header block that `of_schedule` could refuse

Violation = tuple[str, bytes]  # what would be done, and to which subject

_CALL = re.compile(
    rb"\$JS\.API\.(STREAM\.(?:CREATE|UPDATE|RESTORE|SNAPSHOT|INFO|MSG\.GET)|DIRECT\.GET"
    rb"|CONSUMER\.(?:CREATE|DURABLE\.CREATE|MSG\.NEXT))\.([^.]+)|\$JETRAY\.(GROUP\.[^.]+)\.([^.]+)"
)
# The calls whose bodies matter here, and what their handlers read them as.
_REQUESTS: dict[bytes, type] = {
    b"STREAM.CREATE": StreamConfig,
    b"STREAM.UPDATE": StreamConfig,
    b"STREAM.RESTORE": RestoreRequest,
    b"STREAM.SNAPSHOT": SnapshotRequest,
    b"STREAM.INFO": InfoRequest,
    b"CONSUMER.CREATE": CreateRequest,
    b"CONSUMER.DURABLE.CREATE": CreateRequest,
    b"GROUP.REPLAY": ReplayRequest,
}
_ONE_TOKEN = re.compile(rb"\$\d+|\{\{ *(wildcard|partition|random) *\([^.]*\) *\}\}", re.IGNORECASE)


def call_violations(
    permit: PermissionSet,
    subject: bytes,
    body: bytes,
    stream_named: Callable[[str], LeaderClaim | None],
) -> Iterator[Violation]:
    """Each thing that the call would do against the rules."""
    call = _CALL.match(subject)
    if call is None:
        return
    action, stream = call[1] or call[3], (call[2] or call[4]).decode(errors="replace")
    fields = _fields(body, _REQUESTS[action]) if action in _REQUESTS else {}
    read, listened, written = [stream], [], []
    if action in (b"STREAM.CREATE", b"STREAM.UPDATE", b"STREAM.RESTORE"):
        config = _part(fields, "config") if action == b"STREAM.RESTORE" else fields
        read = [stream] if action == b"STREAM.UPDATE" else []
        listened = [each.encode() for each in _items(config, "subjects", str)] or [stream.encode()]
        for origin in filter(None, [_part(config, "mirror"), *_items(config, "sources", dict)]):
            # In NATS, a source is a consumer of its origin.
            api, name = _text(_part(origin, "external"), "api"), _text(origin, "name")
            written.append(b"%b.CONSUMER.CREATE.%b.>" % (api or b"$JS.API", name))
            if api:
                listened.append(b">")
            else:
                read.append(name.decode())
        if config.get("republish") is not None:
            written.append(_any_result(_text(_part(config, "republish"), "dest") or b">"))
    elif action.startswith(b"CONSUMER."):
        yield from consumer_violations(permit, _part(fields, "config"))
    elif action == b"GROUP.REPLAY":
        # It delivers messages as this stream's, from another that only the consumer can name.
        written += _held([stream], stream_named)
        listened.append(b">")
    elif action == b"STREAM.INFO" and not fields.get("subjects_filter"):
        return

    yield from _sent(permit, written, _text(fields, "deliver_subject"))
    if permit.has_subscribe_denies:
        for each in [*listened, *_held(read, stream_named)]:
            for rule in permit.denied_within(each):
                yield SUBSCRIBE, rule


def consumer_violations(permit: PermissionSet, config: dict[str, Any]) -> Iterator[Violation]:
    config = go_json.canonical(config, ConsumerConfig)
    dead_letters = _text(_part(config, "metadata"), DEAD_LETTER)
    return _sent(permit, [dead_letters], _text(config, "deliver_subject"))


def schedule_violations(permit: PermissionSet, header: bytes) -> Iterator[Violation]:
    """A schedule publishes on one subject, may copy from another, and may end that of a third."""
    found = publish_headers.parse_nats_headers(header)
    yield from _sent(
        permit,
        [
            found.get(publish_headers.SCHEDULE_TARGET, b""),
            found.get(publish_headers.SCHEDULER, b""),
        ],
    )
    if source := found.get(publish_headers.SCHEDULE_SOURCE):
        for rule in permit.denied_within(source):
            yield SUBSCRIBE, rule


def _sent(
    permit: PermissionSet, written: list[bytes], answered: bytes = b""
) -> Iterator[Violation]:
    for each in filter(None, written):
        if not permit.may_publish_all(each):
            yield PUBLISH, each
    if answered and not allows_reply(permit.match_run([answered], 0, 1)[0], answered):
        yield PUBLISH, answered


def _held(streams: list[str], stream_named: Callable[[str], LeaderClaim | None]) -> Iterator[bytes]:
    """Filters for all that these streams take in, through any chain of sources."""
    waiting, seen = list(streams), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if (route := stream_named(name)) is None:
            yield b">"  # with no leader, nobody here knows what it holds
        else:
            yield from route.subjects + route.imported_subjects
            waiting += route.copied_streams


def _any_result(transform: bytes) -> bytes:
    """A filter that every result of a subject transform passes."""
    tokens = []
    for token in transform.split(b"."):
        if _ONE_TOKEN.fullmatch(token):
            tokens.append(b"*")
        elif b"{{" in token:
            return b".".join([*tokens, b">"])
        else:
            tokens.append(token)
    return b".".join(tokens)


def _fields(body: bytes, kind: type) -> dict[str, Any]:
    """Read as the API reads it. What is not of the right type here, the API refuses."""
    try:
        fields = request_fields(body, kind)
    except ApiError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _part(fields: dict[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key)
    return value if isinstance(value, dict) else {}


def _text(fields: dict[str, Any], key: str) -> bytes:
    value = fields.get(key)
    return value.encode() if isinstance(value, str) else b""


def _items(fields: dict[str, Any], key: str, kind: type) -> list[Any]:
    value = fields.get(key)
    return [each for each in value if isinstance(each, kind)] if isinstance(value, list) else []
