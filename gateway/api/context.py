"""What an API handler in the gateway is given: the client's call, and the `ApiContext`.

Handlers only read the catalog. It is this node's copy, which the gateway's actor keeps up to date.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from itertools import chain

from jetray.gateway.api.leader_client import LeaderClient, settle
from jetray.gateway.api.outcomes import Resender
from jetray.gateway.api.replica_client import Query, ReplicaClient
from jetray.gateway.auth.authenticator import AccountResolver, Identity
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.auth.permissions import PermissionSet
from jetray.gateway.client.info import GatewayInfo
from jetray.gateway.client.registry import ClientRegistry
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.limits import PEER_CLAIM_WAIT_S
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.router import DELIVERED, REPLIED
from jetray.gateway.routing.sinks import RoutedBatch
from jetray.gateway.runtime import Runtime
from jetray.meta.catalog.catalog import Catalog
from jetray.protocol.api.api_json import encode_advisory
from jetray.protocol.framing import MessageBatch
from jetray.wire.api_call import Fields
from jetray.wire.envelope import Address, Transport
from jetray.wire.gateway import ForwardToStream, Quota

RemainingWork = Coroutine[object, object, None] | None
"""What is left of a call once its handler has returned. The gateway runs it as a task."""

_NO_QUOTA = Quota(0, 0, 0, 0)  # for a call that outlives its account


class ClientCall(Query, frozen=True, gc=False):
    """A client's API call. It is a `Query`, so a handler can forward it as it is."""

    subject: bytes = b""
    reply: bytes = b""
    header: bytes = b""
    client: int = 0
    permissions: PermissionSet | None = None  # None if the user may do anything


@dataclass(eq=False)
class ApiContext:
    """The parts of the gateway that API handlers and monitoring use."""

    address: Address
    transport: Transport
    catalog: Catalog  # this node's copy, which the gateway's actor keeps up to date
    runtime: Runtime
    auth: LiveAuth
    resolver: AccountResolver
    info: GatewayInfo
    clients: ClientRegistry
    accounts: Accounts
    leader_sinks: LeaderSinks
    peers: PeerGateways
    inbound: InboundQueue
    forward_to_stream: Callable[[ForwardToStream], None]

    def __post_init__(self) -> None:
        self.leader_table = self.leader_sinks.leader_table
        self.replicas = ReplicaClient(
            self.address.node, self.transport, self.leader_sinks, self.quota
        )
        self.leaders = LeaderClient(self.replicas, self.leader_table, self.catalog)
        self.resender = Resender()
        # The calls that this gateway has answered, by account.
        self.call_counts = defaultdict[str, dict[str, int]](lambda: {"total": 0, "errors": 0})

    @property
    def domain(self) -> str:
        """The cluster's JetStream domain. Empty if it has none."""
        domain = self.resolver.domain
        return domain.name if domain else ""

    def quota(self, account: str) -> Quota:
        settings = self.resolver.find(account)
        return _NO_QUOTA if settings is None else settings.jetstream

    def is_operator(self, identity: Identity) -> bool:
        return identity.is_operator(self.resolver.find(identity.account))

    async def wait_for_claim(self, raft_group: str, revision: int | None, timeout_s: float) -> bool:
        """Wait until a leader's claim has at least this revision or, for None, is withdrawn.

        Returns whether that happened here in time. Other gateways that answer are waited for too.
        """
        if not await self.leaders.wait_for_revision(raft_group, revision, timeout_s):
            return False
        others: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        wait_s = min(timeout_s, PEER_CLAIM_WAIT_S)
        if self.peers.barrier(partial(settle, others, None), wait_s, raft_group, revision):
            await others
        return True

    def has_subscriber(self, account: str, subject: bytes, wildcards: bool = False) -> bool:
        """Whether a client of any gateway has subscribed to this very subject, or to a filter."""
        sublist = self.accounts.sublist(account)
        nodes = sublist.match(subject)[0] if wildcards else filter(None, [sublist.find(subject)])
        subscribers = (each for node in nodes for each in chain(node.plain, *node.queues.values()))
        return any(each.kind & DELIVERED for each in subscribers)

    def publish(
        self, account: str, subject: bytes, payload: bytes, header: bytes = b"", reply: bytes = b""
    ) -> None:
        """Route a message to subscribers and streams. An empty subject is ignored."""
        if subject:
            batch = MessageBatch([subject], [reply], [header], [payload])
            self.inbound.route(RoutedBatch(account, batch, batch.subjects), REPLIED)

    def respond(self, call: ClientCall, payload: bytes, header: bytes = b"") -> None:
        self.publish(call.account, call.reply, payload, header)

    def send_advisory(self, account: str, event: str, kind: str, fields: Fields) -> None:
        """Publish an advisory. `event` ends its subject, as `STREAM.CREATED.ORDERS` does."""
        now_ns, random = self.runtime.time_ns(), self.runtime.random
        self.publish(account, *encode_advisory(event, kind, fields, now_ns, random))

    def send_no_responders(self, call: ClientCall) -> None:
        """Answer with status 503, if the client asked for those."""
        if caller := self.clients.session(call.client):
            caller.send_no_responders(call.subject, call.reply)
