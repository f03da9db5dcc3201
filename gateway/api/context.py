"""What the gateway does for the JetStream API: it asks replicas, and publishes the answers."""

import asyncio
from dataclasses import dataclass
from itertools import chain, count

from msgspec import Struct

from jetray.gateway.api.rate_limit import count_call
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.auth.permissions import PermissionSet
from jetray.gateway.client.info import GatewayInfo
from jetray.gateway.client.registry import ClientRegistry
from jetray.gateway.client.session import Session
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.limits import PEER_CLAIM_WAIT_S, REQUEST_TIMEOUT_S
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.router import DELIVERED, REPLIED
from jetray.gateway.routing.sinks import RoutedBatch
from jetray.protocol.framing import MessageBatch
from jetray.wire.envelope import Address, Transport
from jetray.wire.gateway import ApiRequest, ApiResponse, Quota


class ClientCall(Struct, frozen=True, gc=False):
    """A client's message on one of `router.CALL_PREFIXES`, but for pulls and events."""

    account: str
    client: int
    subject: bytes
    reply: bytes  # may be empty
    header: bytes
    body: bytes
    permit: PermissionSet | None = None  # of a user with limited permissions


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
    caller: Session | None


@dataclass(eq=False)
class ApiContext:
    """The parts of the gateway that the API and monitoring use."""

    address: Address
    transport: Transport
    auth: LiveAuth
    info: GatewayInfo
    clients: ClientRegistry
    accounts: Accounts
    leader_sinks: LeaderSinks
    peers: PeerGateways
    inbound: InboundQueue

    def __post_init__(self) -> None:
        self.routes = self.leader_sinks.leader_table
        self.caller: Session | None = None  # whose call is being handled; requests count as its
        self._ids = count(1)
        self._asked: dict[int, _Asked] = {}

    def request(
        self, to: str | Address, query: Query, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> asyncio.Future[bytes | None]:
        """Send a `ApiRequest`, before returning, to a group's leader or to one replica.

        The result is None if it was not acted on: no leader is known, or the replica does not lead.
        The future may raise `Unanswered`.
        """
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bytes | None] = loop.create_future()
        address = self.routes.leader(to) if isinstance(to, str) else to
        actor = self.routes.actor(to) if isinstance(to, str) else self.transport.locate(to)
        if address is None or actor is None:
            future.set_result(None)
            return future
        id_, quota = next(self._ids), self.quota(query.account)
        timer = loop.call_later(timeout_s, self._fail, id_, f"no answer in {timeout_s:g} s")
        self._asked[id_] = _Asked(future, timer, actor, self.caller)
        count_call(self.caller, 1)
        request = ApiRequest(id_, query.action, query.account, query.names, query.body, quota)
        self.leader_sinks.send(address, request)
        return future

    async def try_request(
        self, to: str | Address, query: Query, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> bytes | None:
        """For something that may go unanswered, which also gives None."""
        try:
            return await self.request(to, query, timeout_s)
        except Unanswered:
            return None

    async def wait_on_all_gateways(
        self, group: str, revision: int | None, timeout_s: float
    ) -> bool:
        """Wait until the group's route has at least this revision or, for None, is gone.

        True if that came about here in time. Other gateways that answer are waited for as well.
        """
        if not await self.routes.wait_for_revision(group, revision, timeout_s):
            return False
        if others := self.peers.barrier(min(timeout_s, PEER_CLAIM_WAIT_S), group, revision):
            await others
        return True

    def quota(self, account: str) -> Quota:
        return self.auth.authenticator.account(account).jetstream

    def has_subscriber(self, account: str, subject: bytes, wildcards: bool = False) -> bool:
        """Whether a client of any gateway has subscribed to this very subject, or to a filter."""
        index = self.accounts.sublist(account)
        nodes = index.match(subject)[0] if wildcards else filter(None, [index.find(subject)])
        subscribers = (each for node in nodes for each in chain(node.plain, *node.queues.values()))
        return any(each.kind & DELIVERED for each in subscribers)

    def publish(
        self, account: str, subject: bytes, payload: bytes, header: bytes = b"", reply: bytes = b""
    ) -> None:
        """Route a reply or an advisory to subscribers and streams. An empty subject is ignored."""
        if subject:
            batch = MessageBatch([subject], [reply], [header], [payload])
            self.inbound.route(RoutedBatch(account, batch, batch.subjects), REPLIED)

    def send_no_responders(self, call: ClientCall) -> None:
        """Answer with status 503, if the client asked for those."""
        if caller := self.clients.session(call.client):
            caller.send_no_responders(call.subject, call.reply)

    def on_response(self, response: ApiResponse) -> None:
        if response.id in self._asked and (future := self._settle(response.id)):
            future.set_result(response.body)

    def on_link_lost(self, actor: Address) -> None:
        for id_ in [id_ for id_, asked in self._asked.items() if asked.actor == actor]:
            self._fail(id_, f"the link to {self.transport.node_name(actor.node)} broke")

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
