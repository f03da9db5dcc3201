"""Admits each client's API calls in order, and owns the tasks that they start.

One connection cannot take the cores that everyone's messages need: it is not read while its calls
are over their rate, or while too many are under way.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Protocol

from jetray.gateway import limits
from jetray.gateway.api.call_table import find_call
from jetray.gateway.api.context import ApiContext, ClientCall, RemainingWork
from jetray.gateway.api.gets import GetSink
from jetray.gateway.client.session import Session
from jetray.gateway.routing.router import CALL_PREFIXES, GET_PREFIX, NOT_CALL_PREFIXES
from jetray.gateway.routing.sinks import API, Boundary, RoutedBatch, Sink, Subscriber
from jetray.gateway.routing.spans import gather
from jetray.protocol.api import errors
from jetray.protocol.framing import Span
from jetray.wire.api_call import Permission, encode_result
from jetray.wire.envelope import Envelope

_log = logging.getLogger(__name__)

# NATS has no code for this, so it is a "bad request" with its own status and text.
_NOT_AN_OPERATOR = errors.ErrorType(
    403,
    errors.BAD_REQUEST.err_code,
    "only an operator may do this: use the cluster's token, or a user of a system account",
)


class Api(Protocol):
    """What answers the calls that have been admitted."""

    def handle(self, call: ClientCall) -> RemainingWork:
        """Start on a call. A request sent now keeps its place among the client's publishes."""

    def deliver(self, envelope: Envelope) -> None:
        """Handle an envelope on any channel but `CLIENT` and `GATEWAY`."""


ApiFactory = Callable[[ApiContext], Api]


class ApiIngress(Sink):
    """The sink of the API's subjects. It refuses operators' calls to other users."""

    def __init__(self, context: ApiContext, api: Api) -> None:
        super().__init__(API)
        self._context, self._api = context, api
        self._scheduler = context.runtime.scheduler
        self._tasks: dict[asyncio.Task[None], None] = {}
        self.gets = GetSink(context, self, partial(self._spawn, GET_PREFIX))
        subscribers = context.accounts.built_in_subscribers
        subscribers += [Subscriber(self, prefix + b">") for prefix in CALL_PREFIXES]
        subscribers += [Boundary(prefix + b">") for prefix in NOT_CALL_PREFIXES]
        subscribers.append(Subscriber(self.gets, GET_PREFIX + b">"))

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        batch, caller, calls = gather(routed.batch, spans), routed.origin, []
        assert isinstance(caller, Session)
        sender = caller.id, caller.identity.permissions
        rows = zip(batch.subjects, batch.replies, batch.headers, batch.payloads, strict=True)
        for subject, reply, header, body in rows:
            api_call, names = find_call(subject)
            calls.append(
                ClientCall(api_call, routed.account, names, body, subject, reply, header, *sender)
            )
        self._admit(caller, calls)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._context.replicas.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _admit(self, caller: Session, calls: list[ClientCall]) -> None:
        """Start the calls. If one is over the rate, it and all that follows it wait."""
        for position, call in enumerate(calls):
            if call.api_call.rate_limited and (wait_s := self._rate_wait_s(caller)):
                caller.reading.pause()
                wait_s = max(wait_s, limits.SHORTEST_WAIT_S)
                self._scheduler.call_later(wait_s, self._resume, caller, calls[position:])
                return
            try:
                self._start(caller, call)
            except Exception:
                _log.exception("The API call %r failed", call.subject)

    def _rate_wait_s(self, caller: Session) -> float:
        """Return how long the caller's next call must wait. If not at all, it counts as made."""
        now_s = self._scheduler.time()
        due_s = max(caller.calls_due_s, now_s)
        early_s = due_s - now_s - (limits.API_BURST - 1) / limits.API_CALLS_PER_S
        if early_s > 0:
            return early_s
        caller.calls_due_s = due_s + 1 / limits.API_CALLS_PER_S
        return 0

    def _resume(self, caller: Session, calls: list[ClientCall]) -> None:
        if caller.writer.open:
            self._admit(caller, calls)
        caller.reading.resume()

    def _start(self, caller: Session, call: ClientCall) -> None:
        needs_operator = call.api_call.permission is Permission.OPERATOR
        if needs_operator and not self._context.is_operator(caller.identity):
            self._context.respond(call, encode_result(_NOT_AN_OPERATOR()))
        elif work := self._api.handle(call):
            caller.begin_call()
            self._spawn(call.subject, work).add_done_callback(lambda _: caller.end_call())

    def _spawn(self, subject: bytes, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(partial(self._on_task_done, subject))
        self._tasks[task] = None
        return task

    def _on_task_done(self, subject: bytes, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (fault := task.exception()):
            _log.error("The API call %r failed", subject, exc_info=fault)
