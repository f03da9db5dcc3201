"""Asks a stream's leader for its config and state, and for single messages."""

from typing import Any

from msgspec import Struct

from jetray.data.connection import Connection
from jetray.data.errors import Interrupted, StreamError
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StoredMessage


class Config(Struct, frozen=True):
    """The parts of a stream's config that a bulk read or write depends on."""

    name: str
    retention: str
    subjects: tuple[str, ...] = ()
    allow_direct: bool = False
    allow_atomic: bool = False
    duplicate_window: int = 0
    max_msg_size: int = -1
    no_ack: bool = False


class State(Struct, frozen=True):
    """What a stream holds."""

    messages: int
    bytes: int
    first_seq: int
    last_seq: int


class _Cluster(Struct, frozen=True):
    leader: str = ""


class StreamInfo(Struct, frozen=True):
    """The answer to `STREAM.INFO`. A recreated stream has another `created`."""

    config: Config
    state: State
    created: str
    cluster: _Cluster | None = None


class Message(StoredMessage, kw_only=True):
    """A message as `STREAM.MSG.GET` gives it."""

    subject: str


class GetReply(Struct):
    """The answer to `STREAM.MSG.GET`."""

    message: Message


async def stream_info(connection: Connection, stream: str, created: str = "") -> StreamInfo:
    """Return a stream's info. Given `created`, raise `StreamError` if it is now another stream."""
    if not is_valid_name(stream):
        raise ValueError(f"{stream!r} is not a stream's name")
    info = await connection.request(f"STREAM.INFO.{stream}", StreamInfo)
    if info.cluster and not info.cluster.leader:
        raise Interrupted("the stream has no leader")  # so the state may be an old one
    if created and info.created != created:
        raise StreamError(f"stream {stream} has been deleted and created again")
    return info


async def get_message(connection: Connection, stream: str, **request: Any) -> Message | None:
    """Return the message that a `STREAM.MSG.GET` finds, if any."""
    try:
        return (await connection.request(f"STREAM.MSG.GET.{stream}", GetReply, request)).message
    except ApiError as error:
        if error.body.err_code == errors.NO_MESSAGE_FOUND.err_code:
            return None
        raise
