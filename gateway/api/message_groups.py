"""`$JETRAY.GROUP.>`. A group answers for itself, but dead letters are sent back from here."""

import asyncio
from base64 import b64decode
from collections.abc import Awaitable

from msgspec import json, msgpack, to_builtins

from jetray.gateway.api.groups import Fields, Groups, fields_of
from jetray.gateway.desk import Query
from jetray.protocol import dead_letters, errors, headers
from jetray.protocol.api_json import decode_request
from jetray.protocol.consumer_api import DEAD_LETTER
from jetray.protocol.errors import ApiError
from jetray.protocol.group_api import REPLAY_FAILED, Replayed, ReplayRequest
from jetray.protocol.subjects import is_valid_literal, matches

_REPLAY_S = 2.0  # of work for one request


def ask(groups: Groups, query: Query) -> Awaitable[Fields]:
    async def answered(answer: Awaitable[bytes]) -> Fields:
        return fields_of(await answer)

    return answered(groups.consumer(query))


async def replay(groups: Groups, query: Query) -> Fields:
    """Each dead letter is stored in its old stream, and then deleted, before the next is read."""
    request = decode_request(query.body, ReplayRequest)
    stream, group = query.names
    subject, holder = await _find_dead_letters(groups, query)

    async def ask_holder(action: str, body: Fields) -> Fields:
        asked = Query(f"STREAM.{action}", query.account, [holder], json.encode(body))
        return fields_of(await groups.stream(asked))

    upto_seq = request.upto_seq or (await ask_holder("INFO", {}))["state"]["last_seq"]
    loop, seq, count = asyncio.get_running_loop(), max(request.from_seq, 1), 0
    end_s = loop.time() + _REPLAY_S
    while seq <= upto_seq and loop.time() < end_s:
        try:
            found = (await ask_holder("MSG.GET", {"seq": seq, "next_by_subj": subject}))["message"]
        except ApiError as error:
            if error.body.err_code != errors.NO_MESSAGE_FOUND.err_code:
                raise
            found = {"seq": upto_seq + 1}
        seq, block = found["seq"] + 1, b64decode(found.get("hdrs", ""))
        if found["seq"] <= upto_seq and dead_letters.is_from(block, stream, group, request.key):
            await _send_back(groups, query, block, b64decode(found.get("data", "")))
            await ask_holder("MSG.DELETE", {"seq": found["seq"], "no_erase": True})
            count += 1
    return dict(to_builtins(Replayed(count, seq if seq <= upto_seq else 0, upto_seq)))


async def _find_dead_letters(groups: Groups, query: Query) -> tuple[str, str]:
    """Their subject, and the stream that holds them."""
    info = fields_of(await groups.consumer(Query("CONSUMER.INFO", query.account, query.names)))
    subject = info["config"]["metadata"].get(DEAD_LETTER)
    if subject is None:
        raise REPLAY_FAILED(f"the consumer has no {DEAD_LETTER}")
    search = Query("STREAM.NAMES", query.account, [], json.encode({"subject": subject}))
    names = (await groups.meta(search))["streams"]
    if not names:
        raise REPLAY_FAILED(f"no stream stores {subject}")
    return subject, names[0]


async def _send_back(groups: Groups, query: Query, block: bytes, payload: bytes) -> None:
    subject = headers.lookup(block, dead_letters.SUBJECT) or b""
    route = groups.stream_route(query.account, query.names[0])
    if route is None:
        raise errors.CLUSTER_UNAVAILABLE()
    if not is_valid_literal(subject) or not any(matches(each, subject) for each in route.subjects):
        raise REPLAY_FAILED(f"the stream does not listen to {subject.decode(errors='replace')}")
    revival = msgpack.encode(dead_letters.Revival(subject, dead_letters.revived(block), payload))
    body = await groups.consumer(Query(dead_letters.REVIVE, query.account, query.names, revival))
    if problem := dead_letters.refusal(body):
        raise REPLAY_FAILED(problem)
