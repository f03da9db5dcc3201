"""The body that may come with `STREAM.DELETE` and `CONSUMER.DELETE`, and their refusal.

A group with state must have stored all its outputs before it is deleted, unless that is forced.
"""

from msgspec import DecodeError, Struct, json

from jetray.protocol.api import errors
from jetray.protocol.api.api_json import is_empty_request

FORCED = b'{"jetray_force": true}'

NOT_DRAINED = errors.ErrorType(409, 10051, "nothing was deleted, since {}")


class DeleteRequest(Struct, forbid_unknown_fields=True):
    """The only body that a deletion may have. NATS defines none."""

    jetray_force: bool


def is_forced(body: bytes) -> bool:
    """Whether a deletion gives up waiting outputs. Any other body is refused, as by nats-server."""
    if is_empty_request(body):
        return False
    try:
        return json.decode(body, type=DeleteRequest).jetray_force
    except (DecodeError, UnicodeError, RecursionError):
        raise errors.REQUEST_NOT_EMPTY() from None
