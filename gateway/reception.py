"""Hands each client's API calls to their dispatch, in order, and owns the tasks that they start."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Protocol

from msgspec import json

from jetray.gateway.connection import Connection
from jetray.gateway.desk import Call, Desk, Query
from jetray.gateway.index import API, Marker, Parcel, Taker
from jetray.gateway.limits import SHORTEST_WAIT_S
from jetray.gateway.pacing import Pacing, count_call
from jetray.gateway.router import CALL_PREFIXES, NOT_CALL_PREFIXES
from jetray.gateway.spans import gather
from jetray.gateway.window import Window
from jetray.protocol.errors import ErrorBody
from jetray.protocol.framing import Span
from jetray.protocol.letters import NODE_BOX, Address, Letter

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
    def handle(self, call: Call) -> Coroutine[object, object, None] | None:
        """Start on a call, and return what remains to be done, which the gateway runs.

        A request that is sent before this returns keeps its place among the client's publishes.
        """

    def deliver(self, letter: Letter) -> None:
        """A letter on any channel but `TRAFFIC` and `GATEWAY`."""


ApiFactory = Callable[[Desk], Api]


class Reception:
    kind = API
    window: Window | None = None

    def __init__(self, desk: Desk, api: Api) -> None:
        self._desk = desk
        self._api = api
        self._pacing = Pacing()
        self._tasks: set[asyncio.Task[None]] = set()
        accounts = desk.clients.accounts
        accounts.standing += [Taker(self, prefix + b">") for prefix in CALL_PREFIXES]
        accounts.standing += [Marker(prefix + b">") for prefix in NOT_CALL_PREFIXES]

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        batch, caller = gather(parcel.batch, spans), parcel.origin
        assert caller is not None and caller.identity is not None
        permit = caller.identity.permit
        rows = zip(batch.subjects, batch.replies, batch.headers, batch.payloads, strict=True)
        self._admit(caller, [Call(parcel.account, caller.id, *row, permit) for row in rows])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._desk.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _admit(self, caller: Connection, calls: list[Call]) -> None:
        """While a call waits for its time, so does all that its client sent after it."""
        for place, call in enumerate(calls):
            if wait_s := self._pacing.wait_s(caller, call.subject):
                caller.hold()
                loop, rest = asyncio.get_running_loop(), calls[place:]
                loop.call_later(max(wait_s, SHORTEST_WAIT_S), self._go_on, caller, rest)
                return
            self._desk.caller = caller
            try:
                self._handle(caller, call)
            except Exception:
                _log.exception("The API call %r failed", call.subject)
            self._desk.caller = None

    def _go_on(self, caller: Connection, calls: list[Call]) -> None:
        if caller.outbox.open:
            self._admit(caller, calls)
        caller.release()

    def _handle(self, caller: Connection, call: Call) -> None:
        assert caller.identity is not None
        desk = self._desk
        if not desk.clients.logins.may_operate(caller.identity) and _OPERATION.match(call.subject):
            return desk.publish(call.account, call.reply, _NOT_AN_OPERATOR)
        rest = self._cluster_status(call) if call.subject == _STATUS else self._api.handle(call)
        if rest is not None:
            self._run(rest, caller, call.subject)

    async def _cluster_status(self, call: Call) -> None:
        desk, query = self._desk, Query("STATUS", call.account, [], call.body)
        body = await desk.ask_once(Address(desk.address.node, NODE_BOX), query)
        if body is None:
            desk.no_responders(call)
        else:
            desk.publish(call.account, call.reply, body)

    def _run(
        self, rest: Coroutine[object, object, None], caller: Connection, subject: bytes
    ) -> None:
        task = asyncio.create_task(rest)
        self._tasks.add(task)
        count_call(caller, 1)
        task.add_done_callback(partial(self._finished, caller, subject))

    def _finished(self, caller: Connection, subject: bytes, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        count_call(caller, -1)
        if not task.cancelled() and (fault := task.exception()):
            _log.error("The API call %r failed", subject, exc_info=fault)
