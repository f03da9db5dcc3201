"""What the gateway does for the JetStream API: it asks replicas, and publishes the answers."""

import asyncio
from itertools import chain, count

from msgspec import Struct

from jetray.gateway.clients import Clients
from jetray.gateway.connection import Connection
from jetray.gateway.index import Parcel
from jetray.gateway.inflow import Inflow
from jetray.gateway.limits import PEER_ROUTE_WAIT_S, REQUEST_TIMEOUT_S
from jetray.gateway.pacing import count_call
from jetray.gateway.permissions import Permit
from jetray.gateway.router import DELIVERED, REPLIED
from jetray.protocol.framing import Batch
from jetray.protocol.letters import Address, Post
from jetray.protocol.traffic import Quota, Request, Response


class Call(Struct, frozen=True, gc=False):
    """A client's message on one of `router.CALL_PREFIXES`, but for pulls and events."""

    account: str
    client: int
    subject: bytes
    reply: bytes  # may be empty
    header: bytes
    body: bytes
    permit: Permit | None = None  # of a user with limited permissions


class Query(Struct, frozen=True):
    """A request, before it has an id."""

    action: str
    account: str
    names: list[str]
    body: bytes = b""


class Unanswered(Exception):
    """A request's link broke, or its time ran out. It may have been acted on."""


class _Asked(Struct, gc=False):
    future: asyncio.Future[bytes | None]
    timer: asyncio.TimerHandle
    actor: Address
    caller: Connection | None


class Desk:
    def __init__(self, address: Address, post: Post, clients: Clients, inflow: Inflow) -> None:
        self.address = address
        self.post = post
        self.routes = clients.leaders.routes
        self.clients = clients
        self.caller: Connection | None = None  # whose call is being handled; requests count as its
        self._inflow = inflow
        self._ids = count(1)
        self._asked: dict[int, _Asked] = {}

    def ask(
        self, to: str | Address, query: Query, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> asyncio.Future[bytes | None]:
        """Send a `Request`, before returning, to a group's leader or to one replica.

        The result is None if it was not acted on: no leader is known, or the replica does not lead.
        The future may raise `Unanswered`.
        """
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bytes | None] = loop.create_future()
        address = self.routes.leader(to) if isinstance(to, str) else to
        actor = self.routes.actor(to) if isinstance(to, str) else self.post.locate(to)
        if address is None or actor is None:
            future.set_result(None)
            return future
        id_, quota = next(self._ids), self.quota(query.account)
        timer = loop.call_later(timeout_s, self._fail, id_, f"no answer in {timeout_s:g} s")
        self._asked[id_] = _Asked(future, timer, actor, self.caller)
        count_call(self.caller, 1)
        request = Request(id_, query.action, query.account, query.names, query.body, quota)
        self.clients.leaders.send(address, request)
        return future

    async def ask_once(
        self, to: str | Address, query: Query, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> bytes | None:
        """For something that may go unanswered, which also gives None."""
        try:
            return await self.ask(to, query, timeout_s)
        except Unanswered:
            return None

    async def everywhere(self, group: str, revision: int | None, timeout_s: float) -> bool:
        """Wait until the group's route has at least this revision or, for None, is gone.

        True if that came about here in time. Other gateways that answer are waited for as well.
        """
        if not await self.routes.reaches(group, revision, timeout_s):
            return False
        if others := self.clients.peers.ask(min(timeout_s, PEER_ROUTE_WAIT_S), group, revision):
            await others
        return True

    def quota(self, account: str) -> Quota:
        return self.clients.logins.account(account).jetstream

    def has_subscriber(self, account: str, subject: bytes, wildcards: bool = False) -> bool:
        """Whether a client of any gateway has subscribed to this very subject, or to a filter."""
        index = self.clients.accounts.index(account)
        nodes = index.match(subject)[0] if wildcards else filter(None, [index.find(subject)])
        takers = (each for node in nodes for each in chain(node.plain, *node.queues.values()))
        return any(each.kind & DELIVERED for each in takers)

    def publish(
        self, account: str, subject: bytes, payload: bytes, header: bytes = b"", reply: bytes = b""
    ) -> None:
        """Route a reply or an advisory to subscribers and streams. An empty subject is ignored."""
        if subject:
            batch = Batch([subject], [reply], [header], [payload])
            self._inflow.route(Parcel(account, batch, batch.subjects), REPLIED)

    def no_responders(self, call: Call) -> None:
        """Answer with status 503, if the client asked for those."""
        if caller := self.clients.connections.get(call.client):
            caller.no_responders(call.subject, call.reply)

    def answered(self, response: Response) -> None:
        if response.id in self._asked and (future := self._settle(response.id)):
            future.set_result(response.body)

    def link_broke(self, actor: Address) -> None:
        for id_ in [id_ for id_, asked in self._asked.items() if asked.actor == actor]:
            self._fail(id_, f"the link to {self.post.name_of(actor.node)} broke")

    def close(self) -> None:
        for id_ in list(self._asked):
            if future := self._settle(id_):
                future.cancel()

    def _fail(self, id_: int, reason: str) -> None:
        if future := self._settle(id_):
            future.set_exception(Unanswered(reason))

    def _settle(self, id_: int) -> asyncio.Future[bytes | None] | None:
        """The request's future, unless its waiter has given up."""
        asked = self._asked.pop(id_)
        asked.timer.cancel()
        count_call(asked.caller, -1)
        return None if asked.future.done() else asked.future
