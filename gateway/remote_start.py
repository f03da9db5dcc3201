"""Decides where to go on in a stream on another server, which may have been recreated.

A stream's identity comes from its `created`, but some versions of nats-server change that at a
restart. So when it has changed, the times of the messages decide: a stream that still holds a
message that was copied is the same stream.
"""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from jetray.gateway.remote_client import NoAnswer, RawClient, call
from jetray.protocol import errors
from jetray.protocol.api_json import parse_time
from jetray.stream.copy_letters import CopyAsk
from jetray.stream.entries import Place
from jetray.stream.source_header import remote_identity

Json = dict[str, Any]

_KEEPS_CREATED = (2, 15)  # the first nats-server that is known to


async def find_start(client: RawClient, ask: CopyAsk, info: Json) -> Place:
    """The place after which to read. `info` is the stream's."""
    identity, state, place = remote_identity(info["created"]), info["state"], ask.place
    if place is None:
        return Place(max(ask.start_seq - 1, 0), identity, 0)
    reaches = place.seq <= max(state["last_seq"], ask.start_seq)
    if place.identity not in ("", identity):
        same = reaches and await _is_same_stream(client, place, info, stopped=not ask.room_bytes)
        return replace(place, identity=identity) if same else Place(0, identity, 0)
    in_memory = info["config"]["storage"] == "memory"
    refilled = in_memory and _holds_any_upto(state, place.seq) and _begins_after(state, place)
    if reaches and not refilled:
        return replace(place, identity=identity)
    # The origin has lost messages, and will use their sequences again.
    forgot = in_memory or not place.identity
    return Place(0 if forgot else state["last_seq"], identity, place.epoch + 1)


async def with_time(client: RawClient, place: Place, info: Json) -> Place:
    """The place with the time of its message, if it lacks that and the origin can tell."""
    state = info["state"]
    if place.time_ns or not _holds_any_upto(state, place.seq):
        return place
    if place.seq == state["last_seq"]:
        return replace(place, time_ns=max(parse_time(state["last_ts"]), 0))
    return replace(place, time_ns=await _time_of(client, info, place.seq))


async def _is_same_stream(client: RawClient, place: Place, info: Json, stopped: bool) -> bool:
    """`stopped` is for a mirror that has already found the stream to be another."""
    state = info["state"]
    if not _holds_any_upto(state, place.seq):
        # Nothing is left to compare. A source gets the same messages whatever the answer.
        return client.is_before(*_KEEPS_CREATED) and not stopped
    if not place.time_ns:
        return parse_time(state["first_ts"]) < parse_time(info["created"])
    if _begins_after(state, place):
        return False
    return await _time_of(client, info, place.seq) in (0, place.time_ns)


def _holds_any_upto(state: Json, seq: int) -> bool:
    return bool(state["messages"] and state["first_seq"] <= seq)


def _begins_after(state: Json, place: Place) -> bool:
    """Whether the oldest message is newer than the last one that was read."""
    return 0 < place.time_ns < parse_time(state["first_ts"])


async def _time_of(client: RawClient, info: Json, seq: int) -> int:
    """0 if the message is gone, or the login may not get it."""
    request = f"STREAM.MSG.GET.{info['config']['name']}"
    with suppress(NoAnswer):
        if found := await call(client, request, {"seq": seq}, [errors.NO_MESSAGE_FOUND]):
            return parse_time(found["message"]["time"])
    return 0
