"""`$JETRAY.GROUP.STATE.>` and `$JETRAY.GROUP.OUTBOX.>`: a group's values and waiting outputs.

Keys are percent-encoded, as in `Jetray-Key`. In JSON, values are in base64.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from jetray.protocol.api import errors
from jetray.protocol.api.api_json import Strict
from jetray.protocol.api.group_api import STATE

VALUES_PAGE = 10_000
BLOCKED_EVENT = "$JETRAY.EVENT.GROUP.OUTBOX_BLOCKED"  # followed by the stream and the group

NO_STATE = errors.ErrorType(400, 10003, f"the group has no state: it was created without {STATE}")
NO_KEY = errors.ErrorType(400, 10003, "the request names no key")
NO_VALUE = errors.ErrorType(404, 10037, "key '{}' has no value")
VALUE_UNREADABLE = errors.ErrorType(503, 10051, "a value is being repaired, try again: {}")
CURSOR_EXPIRED = errors.ErrorType(
    410, 10003, "the listing has ended, since it was idle or its leader changed: start it again"
)
TOO_MANY_LISTINGS = errors.ErrorType(429, 10003, "the group has {} open listings already")
TARGET_NOT_FOUND = errors.ErrorType(404, 10003, "the group has no outputs for stream {}")
TARGET_NOT_BLOCKED = errors.ErrorType(
    400,
    10003,
    "the outputs for stream {} await no decision. If it was deleted, first create or restore it",
)

TargetState = Literal["flowing", "waiting", "blocked"]


class ValueRequest(Strict, frozen=True):
    """The body of `GROUP.STATE.GET`."""

    key: str = ""


class KeyValue(Struct, frozen=True, omit_defaults=True, gc=False):
    """One key and its value. It is the response to `GROUP.STATE.GET`."""

    key: str
    size: int  # of the value, in bytes
    updated: str  # when it was committed, in RFC 3339
    value: bytes | None = None  # absent under `keys_only`
    expires: str = ""  # in RFC 3339, if it has a lifetime


class ValuesRequest(Strict, frozen=True):
    """The body of `GROUP.STATE.LIST`."""

    cursor: str = ""  # from the page before; empty for the first page
    limit: Annotated[int, Meta(ge=1, le=VALUES_PAGE)] = 1000
    prefix: str = ""  # only keys that begin with this
    keys_only: bool = False
    close: bool = False  # end the cursor's listing early, with an empty page


class ValuesPage(Struct, frozen=True):
    """The response to `GROUP.STATE.LIST`.

    All pages of a listing show the moment of the first, with keys in the order of their last
    commits. A page may have fewer values than the limit, or none, and still not be the last.
    """

    total: int  # values at that moment, whatever the prefix
    values: list[KeyValue]
    cursor: str  # for the next page, or empty after the last


class TargetInfo(Struct, frozen=True, omit_defaults=True):
    """The outputs for one stream, as `GROUP.OUTBOX.INFO` shows them.

    They are `flowing`, or `waiting` for something that may end by itself, or `blocked` until an
    operator resumes or drops them.
    """

    stream: str
    state: TargetState
    outputs: int  # waiting
    bytes: int
    full: bool = False  # commits with outputs for this stream are told to try again
    reason: str = ""  # why they are waiting or blocked
    age_ns: int = 0  # of the oldest


class OutboxInfo(Struct, frozen=True):
    """The response to `GROUP.OUTBOX.INFO`."""

    targets: list[TargetInfo]


class TargetRequest(Strict, frozen=True):
    """The body of `GROUP.OUTBOX.RESUME` and `GROUP.OUTBOX.DROP`."""

    stream: str = ""
    first_only: bool = False  # for `DROP`: only the oldest output, and not all that wait


class TargetResponse(Struct, frozen=True):
    """The response to `GROUP.OUTBOX.RESUME` and `GROUP.OUTBOX.DROP`."""

    outputs: int  # that will be sent, or that were dropped
