"""The sink of direct gets (ADR-31). It serves the commonest kind, a key's value, by itself.

The gets of all connections in one loop turn go to each stream as one `Gets`. That takes no task,
future or timer, unless a leader has to be waited for. Any other get is an ordinary API call.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Final

from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.limits import GETS_PER_REQUEST, LEADER_WAIT_S, QUERY_S, RETRY_S
from jetray.gateway.api.replica_client import raise_if_error
from jetray.gateway.client.session import Session
from jetray.gateway.limits import REQUEST_TIMEOUT_S
from jetray.gateway.routing.flush_queue import Buffer
from jetray.gateway.routing.router import GET_PREFIX, REPLIED
from jetray.gateway.routing.sinks import GETS, RoutedBatch, Sink
from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import api_level_met
from jetray.protocol.framing import MessageBatch, Span
from jetray.protocol.publish_headers import REQUIRED_LEVEL
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiResponse, GetResults, Gets

TOO_MANY: Final = headers.status(429, b"Too Many Requests")


def is_too_many_requests(error: errors.ApiError) -> bool:
    return error.body == errors.TOO_MANY_REQUESTS().body


class _GetBatch(Buffer):
    """Gets for one stream that have no answer yet, in columns."""

    def __init__(self, sink: "GetSink", account: str, stream: bytes, now_s: float) -> None:
        self.account, self.stream = account, stream
        self.name = stream.decode(errors="replace")
        self.subjects: list[bytes] = []
        self.replies: list[bytes] = []
        self.callers: list[Session] = []
        self.give_up_s = now_s + LEADER_WAIT_S  # it is not sent again after this
        self.retries = 0
        # Where it has been sent, and by when the answer is due.
        self.actor: Address | None = None
        self.to_follower = False
        self.due_s = 0.0
        self._sink = sink

    def flush(self) -> None:
        self._sink.send_first(self)


class GetSink(Sink):
    """Batches gets of a subject's last message, and publishes their answers."""

    def __init__(
        self,
        api: ApiContext,
        calls: Sink,
        spawn: Callable[[Coroutine[object, object, None]], object],
    ) -> None:
        """`calls` takes the gets that are API calls. `spawn` starts a task that has an owner."""
        super().__init__(GETS)
        self._api, self._calls, self._spawn = api, calls, spawn
        self._scheduler = api.runtime.scheduler
        self._open: dict[tuple[str, bytes], _GetBatch] = {}  # by account and stream
        self._sent: dict[int, _GetBatch] = {}
        self._last_id = 0  # counts down, so that no `ApiRequest` has the same

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        messages, caller = routed.batch, routed.origin
        assert isinstance(caller, Session)
        for start, stop, sid in spans:
            for at in range(start, stop):
                stream, _, subject = messages.subjects[at][len(GET_PREFIX) :].partition(b".")
                reply, header = messages.replies[at], messages.headers[at]
                if (
                    messages.payloads[at]
                    or not (subject and reply)
                    or b"*" in subject
                    or b">" in subject
                    or (header and not api_level_met(headers.lookup(header, REQUIRED_LEVEL)))
                ):
                    self._calls.deliver(routed, [(at, at + 1, sid)])
                    continue
                key = routed.account, stream
                batch = self._open.get(key)
                if batch is None or len(batch.subjects) >= GETS_PER_REQUEST:
                    now_s = self._scheduler.time()
                    batch = self._open[key] = _GetBatch(self, routed.account, stream, now_s)
                    self._api.leader_sinks.reads.add(batch)
                batch.subjects.append(subject)
                batch.replies.append(reply)
                batch.callers.append(caller)
                caller.begin_call()

    def send_first(self, batch: _GetBatch) -> None:
        """Close a batch, and send it to this node's replica if that may answer, or the leader."""
        self._open.pop((batch.account, batch.stream), None)
        claim = self._api.leaders.claim_of(batch.account, batch.name)
        if claim is None:
            self._spawn(self._send_to_next_leader(batch))
        else:
            self._send(batch, claim.raft_group, self._api.replicas.local_follower(claim))

    def on_results(self, results: GetResults) -> None:
        batch = self._sent.get(results.id)
        if batch is None:
            return
        count = len(results.payloads)
        self._publish(batch, results.headers, results.payloads)
        if count == len(batch.subjects):
            del self._sent[results.id]
        self._finish(batch, count)

    def on_response(self, response: ApiResponse) -> None:
        """Handle a replica's refusal of the gets that it has not answered."""
        batch = self._sent.pop(response.id, None)
        if batch is None:
            return
        try:
            raise_if_error(response.body or b"")
        except errors.ApiError as error:
            self._fail(batch, error)
        else:
            self._retry(batch)

    def on_link_lost(self, actor: Address) -> None:
        for id_ in [id_ for id_, batch in self._sent.items() if batch.actor == actor]:
            self._retry(self._sent.pop(id_))

    def tick(self) -> None:
        now_s = self._scheduler.time()
        for id_ in [id_ for id_, batch in self._sent.items() if batch.due_s <= now_s]:
            self._retry(self._sent.pop(id_))

    def _send(self, batch: _GetBatch, raft_group: str, follower: Address | None) -> None:
        table = self._api.leader_table
        to = follower or table.leader(raft_group)
        if to is None:
            self._spawn(self._send_to_next_leader(batch))
            return
        batch.to_follower = follower is not None
        batch.actor = self._api.transport.locate(to) if follower else table.actor(raft_group)
        batch.due_s = self._scheduler.time() + (QUERY_S if follower else REQUEST_TIMEOUT_S)
        self._last_id -= 1
        self._sent[self._last_id] = batch
        self._api.leader_sinks.send(to, Gets(self._last_id, batch.subjects))

    def _retry(self, batch: _GetBatch) -> None:
        batch.retries += not batch.to_follower
        self._spawn(self._send_to_next_leader(batch))

    async def _send_to_next_leader(self, batch: _GetBatch) -> None:
        if batch.retries > 1:
            await asyncio.sleep(RETRY_S)
        try:
            leaders = self._api.leaders
            raft_group = await leaders.wait_for_stream(batch.account, batch.name, batch.give_up_s)
        except errors.ApiError as error:
            self._fail(batch, error)
        else:
            self._send(batch, raft_group, None)

    def _fail(self, batch: _GetBatch, error: errors.ApiError) -> None:
        """Answer each get with status 429, or else with no responders."""
        count = len(batch.subjects)
        if is_too_many_requests(error):
            self._publish(batch, [TOO_MANY] * count, [b""] * count)
        else:
            for caller, subject, reply in zip(
                batch.callers, batch.subjects, batch.replies, strict=True
            ):
                caller.send_no_responders(b"%b%b.%b" % (GET_PREFIX, batch.stream, subject), reply)
        self._finish(batch, count)

    def _publish(self, batch: _GetBatch, blocks: list[bytes], payloads: list[bytes]) -> None:
        """Publish the answers to the batch's first gets."""
        to = batch.replies[: len(payloads)]
        answers = MessageBatch(to, [b""] * len(to), blocks, payloads)
        self._api.inbound.route(RoutedBatch(batch.account, answers, to), REPLIED)

    def _finish(self, batch: _GetBatch, count: int) -> None:
        """Take the first gets out of the batch, since they have been answered."""
        for caller in batch.callers[:count]:
            caller.end_call()
        del batch.subjects[:count], batch.replies[:count], batch.callers[:count]
