"""`$JETRAY.GROUP.REPLAY`: the gateway finds a consumer's dead letters, and hands them back.

A dead letter that is published anew is deleted only after its stream has stored the new message.
One request does a bounded amount of work, and its response says where to go on.
"""

import asyncio
from dataclasses import dataclass

from msgspec import json, msgpack

from jetray.consumer.api.calls import ConsumerCalls
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.leader_client import LeaderClient
from jetray.gateway.api.replica_client import Query
from jetray.meta.catalog.queries import CatalogQueries
from jetray.protocol import headers
from jetray.protocol.api import dead_letters, errors
from jetray.protocol.api.api_json import decode_request, parse_time
from jetray.protocol.api.cluster_api import StreamPageRequest
from jetray.protocol.api.consumer_api import DEAD_LETTER
from jetray.protocol.api.group_api import REPLAY_FAILED, ReplayRequest, ReplayResponse
from jetray.protocol.api.stream_api import (
    DeleteMessageRequest,
    GetMessageRequest,
    GetMessageResponse,
    StoredMessage,
)
from jetray.protocol.subjects import matches
from jetray.protocol.transforms import Transform
from jetray.stream.api.calls import StreamCalls
from jetray.wire.api_bodies import QueueReplaysRequest, QueueReplaysResponse, RepublishRequest
from jetray.wire.api_call import ApiCall, Fields, Retry
from jetray.wire.api_effects import Effects

_REPLAY_S = 2.0  # of work for one request
_REPLAY_DEAD_LETTERS = 1024  # that one request queues
_REPLAY_HEADER_BYTES = 1 << 20  # and about the most that their headers take


@dataclass
class _DeadLetterStream:
    """The stream that stores a consumer's dead letters."""

    leaders: LeaderClient
    account: str
    name: str
    filter: str
    last_seq: int

    async def first_from(self, seq: int) -> StoredMessage | None:
        body = json.encode(GetMessageRequest(seq, next_by_subj=self.filter))
        query = Query(StreamCalls.get_message, self.account, [self.name], body)
        try:
            return (await self.leaders.stream(query, GetMessageResponse)).message
        except errors.ApiError as error:
            if error.body.err_code != errors.NO_MESSAGE_FOUND.err_code:
                raise
            return None

    async def move(self, message: StoredMessage, stream: str) -> None:
        """Store a dead letter in `stream` as a new message, and then delete it here."""
        subject = headers.lookup(message.hdrs, dead_letters.SUBJECT) or b""
        block = dead_letters.republish_headers(message.hdrs)
        body = msgpack.encode(RepublishRequest(subject, block, message.data))
        await self.leaders.stream(
            Query(StreamCalls.republish, self.account, [stream], body), Fields
        )
        body = json.encode(DeleteMessageRequest(message.seq, no_erase=True))
        query = Query(StreamCalls.delete_message, self.account, [self.name], body)
        await self.leaders.stream(query, Fields)


def _replay_effects(names: list[str], body: bytes) -> Effects:
    """A replay delivers messages as this stream's, from another that only the consumer can name."""
    return Effects(publishes_as=names[:1], subscribes=[b">"], reads=names[:1])


@ApiCall("$JETRAY.GROUP.REPLAY.<stream>.<consumer>", _replay_effects, Retry.NEVER)
async def replay(api: ApiContext, call: Query) -> ReplayResponse:
    """Queue the consumer's next dead letters with it, or publish them anew and delete them."""
    request, (stream, consumer) = decode_request(call.body, ReplayRequest), call.names
    store = await _find_dead_letters(api.leaders, call, request.republish)
    upto_seq, seq = request.upto_seq or store.last_seq, max(request.from_seq, 1)
    loop, to_queue = asyncio.get_running_loop(), list[tuple[int, int, bytes]]()
    end_s, header_bytes, republished = loop.time() + _REPLAY_S, 0, 0
    while seq <= upto_seq and loop.time() < end_s:
        found = await store.first_from(seq)
        if found is None or found.seq > upto_seq:
            seq = upto_seq + 1
            break
        seq = found.seq + 1
        if not dead_letters.is_from(found.hdrs, stream, consumer, request.key):
            continue
        if request.republish:
            await store.move(found, stream)
            republished += 1
            continue
        to_queue.append((found.seq, parse_time(found.time), found.hdrs))
        header_bytes += len(found.hdrs)
        if len(to_queue) >= _REPLAY_DEAD_LETTERS or header_bytes >= _REPLAY_HEADER_BYTES:
            break
    done = QueueReplaysResponse(republished, 0)
    if to_queue:
        body = json.encode(QueueReplaysRequest(store.name, to_queue))
        query = Query(ConsumerCalls.queue_replays, call.account, call.names, body)
        done = await api.leaders.consumer(query, QueueReplaysResponse)
    return ReplayResponse(done.replayed, seq if seq <= upto_seq else 0, upto_seq, done.skipped)


async def _find_dead_letters(
    leaders: LeaderClient, call: Query, republish: bool
) -> _DeadLetterStream:
    info = await leaders.consumer(Query(ConsumerCalls.info, call.account, call.names), Fields)
    subject = info["config"]["metadata"].get(DEAD_LETTER)
    if subject is None:
        raise REPLAY_FAILED(f"the consumer has no {DEAD_LETTER}")
    if republish and info.get("jetray", {}).get("replays"):
        raise REPLAY_FAILED("the consumer has unfinished replays, which it would get twice")
    search = json.encode(StreamPageRequest(subject=subject))
    page = await leaders.meta(Query(CatalogQueries.names, call.account, [], search), Fields)
    if not page["streams"]:
        raise REPLAY_FAILED(f"no stream stores {subject}")
    name = page["streams"][0]
    info = await leaders.stream(Query(StreamCalls.info, call.account, [name]), Fields)
    if info["config"].get("deny_delete") or info["config"].get("sealed"):
        raise REPLAY_FAILED(
            f"stream {name} does not permit deletes, so its dead letters would be replayed twice"
        )
    rule = info["config"].get("subject_transform") or {}
    if rule.get("dest"):
        transform = Transform(rule.get("src", ""), rule["dest"])
        if matches(transform.source, subject.encode()):
            subject = transform.result_filter.decode()
    return _DeadLetterStream(leaders, call.account, name, subject, info["state"]["last_seq"])
