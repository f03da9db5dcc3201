"""`ApiCall`: the one declaration of an API call, written as a decorator on its handler.

    @ApiCall("$JETRAY.STREAM.COUNT.<stream>", reads_stream, Retry.READ_ONLY)
    def count(self, request: ApiRequest) -> Fields:
        wanted = decode_request(request.body, CountRequest)
        return {"count": ...}

To add a call, add such a method to the class of whoever answers it. No other source file changes:
the gateway collects the declarations, checks the permission, and forwards the call.

    a stream's leader      `StreamCalls`, in `stream/api/calls.py`
    a consumer's leader    `ConsumerCalls`, or `GroupCalls` for a message group, in `consumer/api/`
    meta's leader          a class in `meta/api/`, or `CatalogQueries` if any catalog can answer
    the gateway itself     a function `(context, call)` in a module of `gateway/api/calls/`

`permission` and `retry` have no defaults, so every call states both. A call that shows messages
or subjects takes `api_effects.reads_stream`. Declare the request's struct beside the handler, as an
`api_json.Strict`. `python -m tests.formats schemas` then adds it to the snapshot of schemas.
A subject is under `$JS.API.` only if NATS defines the call; jetray's own are under `$JETRAY.`.
"""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

from msgspec import Struct, json, to_builtins
from msgspec.structs import replace

from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError
from jetray.wire.api_effects import EffectsCheck

RESPONSE_BYTES = 112 << 20  # fits an envelope, and holds the largest message as base64

Fields = dict[str, Any]
"""The members of a JSON response."""

EMPTY_PAGE: Fields = {"total": 0, "offset": 0, "limit": 0}

Result = Fields | Struct | ApiError | bytes
"""What a call is answered with. Bytes are a whole response, which is sent as it is."""

Deferred = Callable[[Callable[[Result | None], None]], None]
"""What a stream's handler returns to respond later. It is given the function that responds.

Responding with None tells the gateway that the call was not acted on, and may be sent again.
"""


class Permission(Enum):
    """Who may make a call that has no `Effects` to check."""

    USER = auto()
    """Any user who may publish to its subject. It stays in the account, and shows no message."""
    OPERATOR = auto()
    """Only an operator: the call reaches beyond the caller's account."""
    INTERNAL = auto()
    """No client. Only jetray's own actors send it, so its `subject` is just an action."""


class Retry(Enum):
    """Whether the gateway may send a call again when it cannot tell if a leader acted on it."""

    READ_ONLY = auto()
    """Yes, since it changes nothing. A stream's leader runs such a call beside later writes."""
    NEVER = auto()
    """No. Unless its handler can find out, the client is told that the outcome is unknown."""


def _no_handler(*_: object) -> Result:
    raise errors.BAD_REQUEST()


class ApiCall(Struct, frozen=True, dict=True):
    """Declares one API call. Used as a decorator, it takes the place of its handler."""

    subject: str
    """With `<name>` for each token that the client fills in, and `[.>]` if more may follow."""
    permission: Permission | EffectsCheck
    """Or a function of the names and the body, whose `Effects` the user must be allowed."""
    retry: Retry
    response: str = ""
    """The response's type, such as `stream_info`, if that is not the action in lower case."""
    on_error: Fields = {}
    """Fields that nats-server's response has even when it holds an error."""
    rate_limited: bool = True
    """False for calls that carry messages, which go as fast as publishes do."""
    audited: bool = True
    """Whether the gateway publishes an audit advisory with each response."""
    handler: Callable[..., Any] = _no_handler

    def with_handler(self, handler: Callable[..., Any]) -> "ApiCall":
        """Return the same call with another handler.

        A gateway function decorated with this does more than forward a leader's call.
        """
        return replace(self, handler=handler)

    __call__ = with_handler

    @cached_property
    def prefix(self) -> str:
        """The subject up to its first name. It ends in a dot if names follow."""
        return re.split("[<>]", self.subject)[0]

    @cached_property
    def action(self) -> str:
        """The call's name between actors, such as `STREAM.PURGE`."""
        return self.prefix.removeprefix("$JS.API.").removeprefix("$JETRAY.").removesuffix(".")

    @cached_property
    def response_type(self) -> str:
        family = "io.jetray" if self.subject.startswith("$JETRAY.") else "io.nats.jetstream"
        return f"{family}.api.v1.{self.response or self.action.lower().replace('.', '_')}_response"

    def accepts(self, names: list[str]) -> bool:
        """Whether a subject with these tokens after the prefix has as many as the call takes."""
        extra = len(names) - self.subject.count("<")
        return extra == 0 or (extra > 0 and ".>" in self.subject)

    def run(self, *args: object) -> Any:
        """Call the handler. An `ApiError` is returned as its result, not raised."""
        try:
            return self.handler(*args)
        except ApiError as error:
            return error

    def encode(self, result: Result) -> bytes:
        """Encode a result as the call's JSON response."""
        if isinstance(result, bytes):
            return result
        if isinstance(result, ApiError):
            result = {"error": result.body, **self.on_error}
        fields = result if isinstance(result, dict) else to_builtins(result)
        body = json.encode({"type": self.response_type, **fields})
        if len(body) > RESPONSE_BYTES:
            cause = f"the response of {len(body)} bytes is over the limit of {RESPONSE_BYTES}"
            return self.encode(errors.STREAM_GENERAL(cause))
        return body


UNKNOWN_CALL = ApiCall("SYSTEM", Permission.INTERNAL, Retry.NEVER)
"""Stands for an action that a leader does not know. Its handler refuses the request."""


def encode_result(result: Result) -> bytes:
    """Encode a result without a `type`, as meta does. The gateway adds the type."""
    return json.encode({"error": result.body} if isinstance(result, ApiError) else result)


def declared_in(*owners: object) -> Iterator[ApiCall]:
    """Yield the calls that these classes or modules declare."""
    return (each for owner in owners for each in vars(owner).values() if isinstance(each, ApiCall))


def bound_calls(*instances: object) -> dict[str, ApiCall]:
    """Map each action that these objects' classes declare to its call, bound to the object."""
    return {
        call.action: call.with_handler(partial(call.handler, instance))
        for instance in instances
        for call in declared_in(type(instance))
    }
