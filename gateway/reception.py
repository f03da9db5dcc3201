"""Hands API calls to their dispatch, and is the `Desk` that it works at."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import chain, count

from msgspec import Struct, json

from jetray.gateway.clients import Clients
from jetray.gateway.connection import Connection
from jetray.gateway.desk import ApiFactory, Call, Unanswered
from jetray.gateway.index import API, Marker, Parcel, Taker
from jetray.gateway.inflow import Inflow
from jetray.gateway.limits import (
    API_CALLS_PER_CONNECTION,
    PEER_ROUTE_WAIT_S,
    REQUEST_TIMEOUT_S,
    SHORTEST_WAIT_S,
)
from jetray.gateway.pacing import Pacing
from jetray.gateway.router import CALL_PREFIXES, DELIVERED, NOT_CALL_PREFIXES, REPLIED
from jetray.gateway.settings import GatewayStatus
from jetray.gateway.spans import gather
from jetray.gateway.window import Window
from jetray.protocol.errors import ErrorBody
from jetray.protocol.framing import Batch, Span
from jetray.protocol.letters import NODE_BOX, Address, Post
from jetray.protocol.traffic import Quota, Request, Response

_log = logging.getLogger(__name__)

_STATUS = b"$JETRAY.STATUS"
# Calls that reach beyond the caller's account. A new `$JETRAY.` call is one until it is named here.
_OPERATION = re.compile(
    rb"\$JS\.API\.(META|SERVER|ACCOUNT)\.|\$JETRAY\.(?!GROUP\.)|\$SYS\.(?!REQ\.USER\.INFO\Z)"
)
_NOT_AN_OPERATOR = json.encode(
    {"error": ErrorBody(403, 10003, "only the system account may operate the cluster")}
)


class _Asked(Struct, gc=False):
    future: asyncio.Future[bytes | None]
    timer: asyncio.TimerHandle
    actor: Address | None
    caller: Connection | None


class Reception:
    kind = API
    window: Window | None = None

    def __init__(
        self,
        address: Address,
        post: Post,
        clients: Clients,
        inflow: Inflow,
        status: Callable[[], GatewayStatus],
        api: ApiFactory,
    ) -> None:
        self.address = address
        self.post = post
        self.routes = clients.leaders.routes
        self.clients = clients
        self.status = status
        self._inflow = inflow
        self._pacing = Pacing()
        self._ids = count(1)
        self._asked: dict[int, _Asked] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._caller: Connection | None = None  # whose call is being handled
        clients.accounts.standing += [Taker(self, prefix + b">") for prefix in CALL_PREFIXES]
        clients.accounts.standing += [Marker(prefix + b">") for prefix in NOT_CALL_PREFIXES]
        self.api = api(self)

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        batch, caller = gather(parcel.batch, spans), parcel.origin
        assert caller is not None and caller.identity is not None
        permit = caller.identity.permit
        rows = zip(batch.subjects, batch.replies, batch.headers, batch.payloads, strict=True)
        self._admit(caller, [Call(parcel.account, caller.id, *row, permit) for row in rows])

    def ask(
        self,
        to: str | Address,
        action: str,
        account: str,
        names: list[str],
        body: bytes,
        timeout_s: float = REQUEST_TIMEOUT_S,
    ) -> asyncio.Future[bytes | None]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bytes | None] = loop.create_future()
        address = self.routes.leader(to) if isinstance(to, str) else to
        actor = self.routes.actor(to) if isinstance(to, str) else self.post.locate(to)
        if address is None or actor is None:
            future.set_result(None)
            return future
        id_ = next(self._ids)
        timer = loop.call_later(timeout_s, self._fail, id_, f"no answer in {timeout_s:g} s")
        self._asked[id_] = _Asked(future, timer, actor, self._caller)
        _count_call(self._caller, 1)
        request = Request(id_, action, account, names, body, self.quota(account))
        self.clients.leaders.send(address, request)
        return future

    async def everywhere(self, group: str, revision: int | None, timeout_s: float) -> bool:
        if not await self.routes.reaches(group, revision, timeout_s):
            return False
        if others := self.clients.peers.ask(min(timeout_s, PEER_ROUTE_WAIT_S), group, revision):
            await others
        return True

    def quota(self, account: str) -> Quota:
        return self.clients.logins.account(account).jetstream

    def has_subscriber(self, account: str, subject: bytes, wildcards: bool = False) -> bool:
        index = self.clients.accounts.index(account)
        nodes = index.match(subject)[0] if wildcards else filter(None, [index.find(subject)])
        takers = (each for node in nodes for each in chain(node.plain, *node.queues.values()))
        return any(each.kind & DELIVERED for each in takers)

    def publish(
        self, account: str, subject: bytes, payload: bytes, header: bytes = b"", reply: bytes = b""
    ) -> None:
        if subject:
            batch = Batch([subject], [reply], [header], [payload])
            self._inflow.route(Parcel(account, batch, batch.subjects), REPLIED)

    def no_responders(self, call: Call) -> None:
        if caller := self.clients.connections.get(call.client):
            caller.no_responders(call.subject, call.reply)

    def answered(self, response: Response) -> None:
        if response.id in self._asked and (future := self._settle(response.id)):
            future.set_result(response.body)

    def link_broke(self, actor: Address) -> None:
        for id_ in [id_ for id_, asked in self._asked.items() if asked.actor == actor]:
            self._fail(id_, f"the link to {self.post.name_of(actor.node)} broke")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for id_ in list(self._asked):
            if future := self._settle(id_):
                future.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _admit(self, caller: Connection, calls: list[Call]) -> None:
        """While a call waits for its time, so does all that its client sent after it."""
        for place, call in enumerate(calls):
            if wait_s := self._pacing.wait_s(caller, call.subject):
                caller.hold()
                loop, rest = asyncio.get_running_loop(), calls[place:]
                loop.call_later(max(wait_s, SHORTEST_WAIT_S), self._go_on, caller, rest)
                return
            self._caller = caller
            try:
                self._handle(caller, call)
            except Exception:
                _log.exception("The API call %r failed", call.subject)
            self._caller = None

    def _go_on(self, caller: Connection, calls: list[Call]) -> None:
        if caller.outbox.open:
            self._admit(caller, calls)
        caller.release()

    def _handle(self, caller: Connection, call: Call) -> None:
        assert caller.identity is not None
        if not self.clients.logins.may_operate(caller.identity) and _OPERATION.match(call.subject):
            return self.publish(call.account, call.reply, _NOT_AN_OPERATOR)
        rest = self._cluster_status(call) if call.subject == _STATUS else self.api.handle(call)
        if rest is not None:
            self._run(rest, caller, call.subject)

    async def _cluster_status(self, call: Call) -> None:
        node = Address(self.address.node, NODE_BOX)
        try:
            body = await self.ask(node, "STATUS", call.account, [], call.body)
        except Unanswered:
            body = None
        if body is None:
            self.no_responders(call)
        else:
            self.publish(call.account, call.reply, body)

    def _run(
        self, rest: Coroutine[object, object, None], caller: Connection, subject: bytes
    ) -> None:
        task = asyncio.create_task(rest)
        self._tasks.add(task)
        _count_call(caller, 1)
        task.add_done_callback(partial(self._finished, caller, subject))

    def _finished(self, caller: Connection, subject: bytes, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        _count_call(caller, -1)
        if not task.cancelled() and (fault := task.exception()):
            _log.error("The API call %r failed", subject, exc_info=fault)

    def _fail(self, id_: int, reason: str) -> None:
        if future := self._settle(id_):
            future.set_exception(Unanswered(reason))

    def _settle(self, id_: int) -> asyncio.Future[bytes | None] | None:
        """The request's future, unless its waiter has given up."""
        asked = self._asked.pop(id_)
        asked.timer.cancel()
        _count_call(asked.caller, -1)
        return None if asked.future.done() else asked.future


def _count_call(caller: Connection | None, change: int) -> None:
    if caller is None:
        return
    was_over = caller.calls >= API_CALLS_PER_CONNECTION
    caller.calls += change
    if caller.calls >= API_CALLS_PER_CONNECTION and not was_over:
        caller.hold()
    elif caller.calls < API_CALLS_PER_CONNECTION and was_over:
        caller.release()
