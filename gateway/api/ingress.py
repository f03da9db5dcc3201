"""Hands each client's API calls to their dispatch, in order, and owns the tasks that they start."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Protocol

from msgspec import json

from jetray.gateway.api.context import ApiContext, ClientCall, Query
from jetray.gateway.api.rate_limit import ApiRateLimit, count_call
from jetray.gateway.client.session import Session
from jetray.gateway.limits import SHORTEST_WAIT_S
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.router import CALL_PREFIXES, NOT_CALL_PREFIXES
from jetray.gateway.routing.sinks import API, Boundary, RoutedBatch, Subscriber
from jetray.gateway.routing.spans import gather
from jetray.protocol.api.errors import ErrorBody
from jetray.protocol.framing import Span
from jetray.wire.envelope import NODE_MAILBOX, Address, Envelope

_log = logging.getLogger(__name__)

_STATUS = b"$JETRAY.STATUS"
# Calls that reach beyond the caller's account. A new `$JETRAY.` call is one until it is named here.
_OPERATION = re.compile(
    rb"\$JS\.API\.(META|SERVER|ACCOUNT)\.|\$JETRAY\.(?!GROUP\.)|\$SYS\.(?!REQ\.USER\.INFO\Z)"
)
_NOT_AN_OPERATOR = json.encode(
    {"error": ErrorBody(403, 10003, "only the system account may operate the cluster")}
)


class Api(Protocol):
    def handle(self, call: ClientCall) -> Coroutine[object, object, None] | None:
        """Start on a call, and return what remains to be done, which the gateway runs.

        A request that is sent before this returns keeps its place among the client's publishes.
        """

    def deliver(self, envelope: Envelope) -> None:
        """A letter on any channel but `TRAFFIC` and `GATEWAY`."""


ApiFactory = Callable[[ApiContext], Api]


class ApiIngress:
    kind = API
    window: FlowWindow | None = None

    def __init__(self, context: ApiContext, api: Api) -> None:
        self._context = context
        self._api = api
        self._pacing = ApiRateLimit()
        self._tasks: set[asyncio.Task[None]] = set()
        accounts = context.accounts
        accounts.built_in_subscribers += [
            Subscriber(self, prefix + b">") for prefix in CALL_PREFIXES
        ]
        accounts.built_in_subscribers += [Boundary(prefix + b">") for prefix in NOT_CALL_PREFIXES]

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        batch, caller = gather(routed.batch, spans), routed.origin
        assert isinstance(caller, Session)
        permit = caller.identity.permissions
        rows = zip(batch.subjects, batch.replies, batch.headers, batch.payloads, strict=True)
        self._admit(caller, [ClientCall(routed.account, caller.id, *row, permit) for row in rows])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._context.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _admit(self, caller: Session, calls: list[ClientCall]) -> None:
        """While a call waits for its time, so does all that its client sent after it."""
        for place, call in enumerate(calls):
            if wait_s := self._pacing.wait_s(caller, call.subject):
                caller.reading.pause()
                loop, rest = asyncio.get_running_loop(), calls[place:]
                loop.call_later(max(wait_s, SHORTEST_WAIT_S), self._resume, caller, rest)
                return
            self._context.caller = caller
            try:
                self._handle(caller, call)
            except Exception:
                _log.exception("The API call %r failed", call.subject)
            self._context.caller = None

    def _resume(self, caller: Session, calls: list[ClientCall]) -> None:
        if caller.writer.open:
            self._admit(caller, calls)
        caller.reading.resume()

    def _handle(self, caller: Session, call: ClientCall) -> None:
        context = self._context
        if not context.auth.authenticator.is_operator(caller.identity) and _OPERATION.match(
            call.subject
        ):
            return context.publish(call.account, call.reply, _NOT_AN_OPERATOR)
        rest = self._cluster_status(call) if call.subject == _STATUS else self._api.handle(call)
        if rest is not None:
            self._start_task(rest, caller, call.subject)

    async def _cluster_status(self, call: ClientCall) -> None:
        context, query = self._context, Query("STATUS", call.account, [], call.body)
        body = await context.try_request(Address(context.address.node, NODE_MAILBOX), query)
        if body is None:
            context.send_no_responders(call)
        else:
            context.publish(call.account, call.reply, body)

    def _start_task(
        self, rest: Coroutine[object, object, None], caller: Session, subject: bytes
    ) -> None:
        task = asyncio.create_task(rest)
        self._tasks.add(task)
        count_call(caller, 1)
        task.add_done_callback(partial(self._on_task_done, caller, subject))

    def _on_task_done(self, caller: Session, subject: bytes, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        count_call(caller, -1)
        if not task.cancelled() and (fault := task.exception()):
            _log.error("The API call %r failed", subject, exc_info=fault)
