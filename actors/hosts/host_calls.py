"""Encodes the calls that the supervisor makes to functions on a host, and their answers.

During an upgrade the two ends run different releases. So a call is MessagePack, with its arguments
by name, and each end ignores the arguments and fields that it does not know.
"""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_type_hints

from msgspec import DecodeError, Raw, Struct, field, msgpack

from jetray.actors.data_dir.identity import DataDirError

T = TypeVar("T")


class HostError(Exception):
    """A call failed on a host, or never reached it. The message is for the operator."""


class _Call(Struct):
    function: str = field(name="function")  # as `module:name`
    arguments: dict[str, Raw] = field(name="arguments")


class _Answer(Struct):
    result: Raw = field(name="result")
    error: str = field(name="error", default="")


def encode_call(function: Callable[..., Any], arguments: Sequence[Any]) -> bytes:
    """Encode a call to a function that is at the top of a module, and has type annotations."""
    named = inspect.signature(function).bind(*arguments).arguments
    encoded = {name: Raw(msgpack.encode(value)) for name, value in named.items()}
    return msgpack.encode(_Call(f"{function.__module__}:{function.__name__}", encoded))


def answer(request: bytes) -> bytes:
    """Carry out an encoded call on this host, and return the encoded answer."""
    call = msgpack.decode(request, type=_Call)
    try:
        function = pkgutil.resolve_name(call.function)
    except (ImportError, AttributeError) as error:
        return encode_error(f"its jetray cannot run {call.function}: {error}")
    known = {
        name: kind for name, kind in get_type_hints(function).items() if name in call.arguments
    }
    try:
        given = {
            name: msgpack.decode(call.arguments[name], type=kind) for name, kind in known.items()
        }
        result = function(**given)
    except (DataDirError, DecodeError, HostError, OSError) as error:
        return encode_error(str(error))
    return msgpack.encode(_Answer(Raw(msgpack.encode(result))))


def encode_error(error: str) -> bytes:
    return msgpack.encode(_Answer(Raw(msgpack.encode(None)), error))


def decode_answer(function: Callable[..., T], data: bytes) -> T:
    """Return what a function returned on a host. Raises `HostError` if it failed there."""
    found = msgpack.decode(data, type=_Answer)
    if found.error:
        raise HostError(found.error)
    kind = get_type_hints(function)["return"]
    result: T = msgpack.decode(found.result, type=kind)
    return result
