"""`$JETRAY.GROUP.>`. A group answers for itself, but a replay's dead letters are found here."""

import asyncio
from base64 import b64decode
from collections.abc import Awaitable

from msgspec import Struct, convert, json, msgpack, to_builtins

from jetray.gateway.api.groups import Fields, Groups, fields_of
from jetray.gateway.desk import Query
from jetray.protocol import dead_letters, errors, headers
from jetray.protocol.api_json import decode_request, parse_time
from jetray.protocol.consumer_api import DEAD_LETTER
from jetray.protocol.dead_letters import Queued, QueueRequest, Republication
from jetray.protocol.errors import ApiError
from jetray.protocol.group_api import REPLAY_FAILED, Replayed, ReplayRequest
from jetray.protocol.subjects import matches
from jetray.protocol.transforms import Transform

_REPLAY_S = 2.0  # of work for one request
_REPLAY_LETTERS = 1024  # that one request queues
_REPLAY_HEADER_BYTES = 1 << 20  # and about the most that their headers take


class _DeadLetters(Struct, frozen=True):
    """Where a consumer's dead letters are."""

    groups: Groups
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
        return fields_of(await self.groups.stream(query))


def ask(groups: Groups, query: Query) -> Awaitable[Fields]:
    async def answered(answer: Awaitable[bytes]) -> Fields:
        return fields_of(await answer)

    return answered(groups.consumer(query))


async def replay(groups: Groups, query: Query) -> Fields:
    """Queue the consumer's next dead letters with it, or publish them anew and delete them."""
    request = decode_request(query.body, ReplayRequest)
    holder = await _find_dead_letters(groups, query, request.republish)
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
            await _republish(groups, query, block, b64decode(found.get("data", "")))
            await holder.delete(found["seq"])
            republished += 1
            continue
        letters.append((found["seq"], parse_time(found["time"]), block))
        header_bytes += len(block)
        if len(letters) >= _REPLAY_LETTERS or header_bytes >= _REPLAY_HEADER_BYTES:
            break
    done = Queued(republished, 0)
    if letters:
        body = json.encode(QueueRequest(holder.stream, letters))
        answer = await groups.consumer(Query(dead_letters.QUEUE, query.account, query.names, body))
        done = convert(fields_of(answer), Queued)
    next_seq = seq if seq <= upto_seq else 0
    return dict(to_builtins(Replayed(done.replayed, next_seq, upto_seq, done.skipped)))


async def _find_dead_letters(groups: Groups, query: Query, republish: bool) -> _DeadLetters:
    info = fields_of(await groups.consumer(Query("CONSUMER.INFO", query.account, query.names)))
    subject = info["config"]["metadata"].get(DEAD_LETTER)
    if subject is None:
        raise REPLAY_FAILED(f"the consumer has no {DEAD_LETTER}")
    if republish and info.get("jetray", {}).get("replays"):
        raise REPLAY_FAILED("the consumer has unfinished replays, which it would get twice")
    search = Query("STREAM.NAMES", query.account, [], json.encode({"subject": subject}))
    names = (await groups.meta(search))["streams"]
    if not names:
        raise REPLAY_FAILED(f"no stream stores {subject}")
    holder = fields_of(await groups.stream(Query("STREAM.INFO", query.account, names[:1])))
    config = holder["config"]
    if config.get("deny_delete") or config.get("sealed"):
        raise REPLAY_FAILED(
            f"stream {names[0]} does not permit deletes, so every replay would repeat the last"
        )
    rule = config.get("subject_transform") or {}
    if rule.get("dest"):
        transform = Transform(rule.get("src", ""), rule["dest"])
        if matches(transform.source, subject.encode()):
            subject = transform.reach.decode()
    return _DeadLetters(groups, query.account, names[0], subject, holder["state"]["last_seq"])


async def _republish(groups: Groups, query: Query, block: bytes, payload: bytes) -> None:
    subject = headers.lookup(block, dead_letters.SUBJECT) or b""
    body = msgpack.encode(Republication(subject, dead_letters.republished(block), payload))
    asked = Query(dead_letters.REPUBLISH, query.account, query.names[:1], body)
    fields_of(await groups.stream(asked))
