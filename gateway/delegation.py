"""Keeps a user from having JetStream do what its own permissions forbid.

An API call can make the server publish somewhere, listen somewhere, or read a stream. What it would
publish to must be open to the user, and what it would listen to or read must not be denied.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from jetray.gateway.permissions import Permit, lets_answer
from jetray.protocol.api_json import decode_request
from jetray.protocol.consumer_api import DEAD_LETTER
from jetray.protocol.errors import ApiError
from jetray.protocol.traffic import Route
from jetray.stream import marks

PUBLISH, SUBSCRIBE = "Publish", "Subscription"
SCHEDULING = b"\nNats-Schedule"  # in any header block that `of_schedule` could refuse

Violation = tuple[str, bytes]  # what would be done, and to which subject

_CALL = re.compile(
    rb"\$JS\.API\.(STREAM\.(?:CREATE|UPDATE|RESTORE|SNAPSHOT|INFO|MSG\.GET)|DIRECT\.GET"
    rb"|CONSUMER\.(?:CREATE|DURABLE\.CREATE|MSG\.NEXT))\.([^.]+)|\$JETRAY\.(GROUP\.[^.]+)\.([^.]+)"
)
_ONE_TOKEN = re.compile(rb"\$\d+|\{\{ *(wildcard|partition|random) *\([^.]*\) *\}\}", re.IGNORECASE)


def violations(
    permit: Permit, subject: bytes, body: bytes, stream_named: Callable[[str], Route | None]
) -> Iterator[Violation]:
    """Each thing that the call would do against the rules."""
    call = _CALL.match(subject)
    if call is None:
        return
    action, stream = call[1] or call[3], (call[2] or call[4]).decode(errors="replace")
    fields = _fields(body) if body and action != b"CONSUMER.MSG.NEXT" else {}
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
        yield from of_consumer(permit, _part(fields, "config"))
    elif action == b"GROUP.REPLAY":
        # It moves messages into the stream from another, which only the consumer can name.
        route = stream_named(stream)
        written += route.subjects if route else [b">"]
        listened.append(b">")
    elif action == b"STREAM.INFO" and not fields.get("subjects_filter"):
        return

    yield from _sent(permit, written, _text(fields, "deliver_subject"))
    if permit.hides:
        for each in [*listened, *_held(read, stream_named)]:
            for rule in permit.hidden(each):
                yield SUBSCRIBE, rule


def of_consumer(permit: Permit, config: dict[str, Any]) -> Iterator[Violation]:
    dead_letters = _text(_part(config, "metadata"), DEAD_LETTER)
    return _sent(permit, [dead_letters], _text(config, "deliver_subject"))


def of_schedule(permit: Permit, header: bytes) -> Iterator[Violation]:
    """A schedule publishes on one subject, may copy from another, and may end that of a third."""
    found = marks.read_marks(header)
    yield from _sent(
        permit, [found.get(marks.SCHEDULE_TARGET, b""), found.get(marks.SCHEDULER, b"")]
    )
    if source := found.get(marks.SCHEDULE_SOURCE):
        for rule in permit.hidden(source):
            yield SUBSCRIBE, rule


def _sent(permit: Permit, written: list[bytes], answered: bytes = b"") -> Iterator[Violation]:
    for each in filter(None, written):
        if not permit.may_publish_all(each):
            yield PUBLISH, each
    if answered and not lets_answer(permit.judge([answered], 0, 1)[0], answered):
        yield PUBLISH, answered


def _held(streams: list[str], stream_named: Callable[[str], Route | None]) -> Iterator[bytes]:
    """Filters for all that these streams take in, through any chain of sources."""
    waiting, seen = list(streams), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if (route := stream_named(name)) is None:
            yield b">"  # with no leader, nobody here knows what it holds
        else:
            yield from route.subjects + route.brings
            waiting += route.origins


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


def _fields(body: bytes) -> dict[str, Any]:
    """Read as the API reads it. What is not of the right type here, the API refuses."""
    try:
        return decode_request(body, dict[str, Any])
    except ApiError:
        return {}


def _part(fields: dict[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key)
    return value if isinstance(value, dict) else {}


def _text(fields: dict[str, Any], key: str) -> bytes:
    value = fields.get(key)
    return value.encode() if isinstance(value, str) else b""


def _items(fields: dict[str, Any], key: str, kind: type) -> list[Any]:
    value = fields.get(key)
    return [each for each in value if isinstance(each, kind)] if isinstance(value, list) else []
