"""Decides where reading resumes in a stream on another server, which may have been recreated.

A stream's identity comes from its `created`, but some versions of nats-server change that at a
restart. So when it has changed, the times of the messages decide: a stream that still holds a
message that was copied is the same stream.
"""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from jetray.gateway.remote.client import RawClient, RemoteTimeout, api_request
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.source_header import remote_identity
from jetray.wire.sources import SourceCursor, SourceFetch

Json = dict[str, Any]

_KEEPS_CREATED = (2, 15)  # the first nats-server that keeps `created` across a restart


async def find_start(client: RawClient, fetch: SourceFetch, info: Json) -> SourceCursor:
    """Return the cursor after which to read. `info` is the stream's."""
    identity, state, cursor = remote_identity(info["created"]), info["state"], fetch.cursor
    if cursor is None:
        return SourceCursor(max(fetch.start_seq - 1, 0), identity, 0)
    reaches = cursor.seq <= max(state["last_seq"], fetch.start_seq)
    if cursor.identity not in ("", identity):
        same = reaches and await _same_stream(client, cursor, info, stopped=not fetch.max_bytes)
        return replace(cursor, identity=identity) if same else SourceCursor(0, identity, 0)
    in_memory = info["config"]["storage"] == "memory"
    refilled = in_memory and _holds_any_upto(state, cursor.seq) and _begins_after(state, cursor)
    if reaches and not refilled:
        return replace(cursor, identity=identity)
    # The origin has lost messages, and will use their sequences again.
    forgot = in_memory or not cursor.identity
    return SourceCursor(0 if forgot else state["last_seq"], identity, cursor.epoch + 1)


async def with_time(client: RawClient, cursor: SourceCursor, info: Json) -> SourceCursor:
    """Return the cursor with its message's time filled in, if the origin still has the message."""
    state = info["state"]
    if cursor.time_ns or not _holds_any_upto(state, cursor.seq):
        return cursor
    if cursor.seq == state["last_seq"]:
        return replace(cursor, time_ns=max(parse_time(state["last_ts"]), 0))
    return replace(cursor, time_ns=await _time_of(client, info, cursor.seq))


async def _same_stream(client: RawClient, cursor: SourceCursor, info: Json, stopped: bool) -> bool:
    """Whether a stream whose `created` has changed is still the one that the cursor is in.

    `stopped` is for a mirror that has already found the stream to be another.
    """
    state = info["state"]
    if not _holds_any_upto(state, cursor.seq):
        # Nothing is left to compare. A source gets the same messages whatever the answer.
        return client.is_older_than(*_KEEPS_CREATED) and not stopped
    if not cursor.time_ns:
        return parse_time(state["first_ts"]) < parse_time(info["created"])
    if _begins_after(state, cursor):
        return False
    return await _time_of(client, info, cursor.seq) in (0, cursor.time_ns)


def _holds_any_upto(state: Json, seq: int) -> bool:
    return bool(state["messages"] and state["first_seq"] <= seq)


def _begins_after(state: Json, cursor: SourceCursor) -> bool:
    """Whether the oldest message is newer than the last one that was read."""
    return 0 < cursor.time_ns < parse_time(state["first_ts"])


async def _time_of(client: RawClient, info: Json, seq: int) -> int:
    """Return a message's time, or 0 if it is gone or the login may not get it."""
    request = f"STREAM.MSG.GET.{info['config']['name']}"
    with suppress(RemoteTimeout):
        if found := await api_request(client, request, {"seq": seq}, [errors.NO_MESSAGE_FOUND]):
            return parse_time(found["message"]["time"])
    return 0
