"""`$JETRAY.GROUP.>`. A group answers for itself, but a replay's dead letters are found here."""

import asyncio
from base64 import b64decode
from collections.abc import Awaitable

from msgspec import Struct, convert, json, msgpack, to_builtins

from jetray.gateway.api.context import Query
from jetray.gateway.api.leader_client import Fields, LeaderClient, response_fields
from jetray.protocol import headers
from jetray.protocol.api import dead_letters, errors
from jetray.protocol.api.api_json import decode_request, parse_time
from jetray.protocol.api.consumer_api import DEAD_LETTER
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import REPLAY_FAILED, ReplayRequest, ReplayResponse
from jetray.protocol.subjects import matches
from jetray.protocol.transforms import Transform
from jetray.wire.api_bodies import QueueReplaysRequest, QueueReplaysResponse, RepublishRequest

_REPLAY_S = 2.0  # of work for one request
_REPLAY_LETTERS = 1024  # that one request queues
_REPLAY_HEADER_BYTES = 1 << 20  # and about the most that their headers take


class _DeadLetters(Struct, frozen=True):
    """Where a consumer's dead letters are."""

    leaders: LeaderClient
    account: str
    stream: str
    filter: str
    last_seq: int

    async def first_from(self, seq: int) -> Fields | None:
        try:
            found = await self._ask("MSG.GET", {"seq": seq, "next_by_subj": self.filter})
        except ApiError as error:
            if error.body.err_code != errors.NO_MESSAGE_FOUND.err_code:
                raise
            return None
        return dict(found["message"])

    async def delete(self, seq: int) -> None:
        await self._ask("MSG.DELETE", {"seq": seq, "no_erase": True})

    async def _ask(self, action: str, body: Fields) -> Fields:
        query = Query(f"STREAM.{action}", self.account, [self.stream], json.encode(body))
        return response_fields(await self.leaders.stream(query))


def ask(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    async def answered(answer: Awaitable[bytes]) -> Fields:
        return response_fields(await answer)

    return answered(leaders.consumer(query))


async def replay(leaders: LeaderClient, query: Query) -> Fields:
    """Queue the consumer's next dead letters with it, or publish them anew and delete them."""
    request = decode_request(query.body, ReplayRequest)
    holder = await _find_dead_letters(leaders, query, request.republish)
    upto_seq, seq = request.upto_seq or holder.last_seq, max(request.from_seq, 1)
    loop, letters = asyncio.get_running_loop(), list[tuple[int, int, bytes]]()
    end_s, header_bytes, republished = loop.time() + _REPLAY_S, 0, 0
    while seq <= upto_seq and loop.time() < end_s:
        found = await holder.first_from(seq)
        if found is None or found["seq"] > upto_seq:
            seq = upto_seq + 1
            break
        seq, block = found["seq"] + 1, b64decode(found.get("hdrs", ""))
        if not dead_letters.is_from(block, query.names[0], query.names[1], request.key):
            continue
        if request.republish:
            await _republish(leaders, query, block, b64decode(found.get("data", "")))
            await holder.delete(found["seq"])
            republished += 1
            continue
        letters.append((found["seq"], parse_time(found["time"]), block))
        header_bytes += len(block)
        if len(letters) >= _REPLAY_LETTERS or header_bytes >= _REPLAY_HEADER_BYTES:
            break
    done = QueueReplaysResponse(republished, 0)
    if letters:
        body = json.encode(QueueReplaysRequest(holder.stream, letters))
        answer = await leaders.consumer(Query(dead_letters.QUEUE, query.account, query.names, body))
        done = convert(response_fields(answer), QueueReplaysResponse)
    next_seq = seq if seq <= upto_seq else 0
    return dict(to_builtins(ReplayResponse(done.replayed, next_seq, upto_seq, done.skipped)))


async def _find_dead_letters(leaders: LeaderClient, query: Query, republish: bool) -> _DeadLetters:
    info = response_fields(
        await leaders.consumer(Query("CONSUMER.INFO", query.account, query.names))
    )
    subject = info["config"]["metadata"].get(DEAD_LETTER)
    if subject is None:
        raise REPLAY_FAILED(f"the consumer has no {DEAD_LETTER}")
    if republish and info.get("jetray", {}).get("replays"):
        raise REPLAY_FAILED("the consumer has unfinished replays, which it would get twice")
    search = Query("STREAM.NAMES", query.account, [], json.encode({"subject": subject}))
    names = (await leaders.meta(search))["streams"]
    if not names:
        raise REPLAY_FAILED(f"no stream stores {subject}")
    holder = response_fields(await leaders.stream(Query("STREAM.INFO", query.account, names[:1])))
    config = holder["config"]
    if config.get("deny_delete") or config.get("sealed"):
        raise REPLAY_FAILED(
            f"stream {names[0]} does not permit deletes, so every replay would repeat the last"
        )
    rule = config.get("subject_transform") or {}
    if rule.get("dest"):
        transform = Transform(rule.get("src", ""), rule["dest"])
        if matches(transform.source, subject.encode()):
            subject = transform.result_filter.decode()
    return _DeadLetters(leaders, query.account, names[0], subject, holder["state"]["last_seq"])


async def _republish(leaders: LeaderClient, query: Query, block: bytes, payload: bytes) -> None:
    subject = headers.lookup(block, dead_letters.SUBJECT) or b""
    body = msgpack.encode(RepublishRequest(subject, dead_letters.republish_headers(block), payload))
    asked = Query(dead_letters.REPUBLISH, query.account, query.names[:1], body)
    response_fields(await leaders.stream(asked))
