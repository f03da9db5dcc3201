"""Sends API requests to replicas, and matches their responses.

Each request is sent at most once, in order with the publishes that the gateway has routed. A
request that was not acted on is told apart from an `Unanswered` one, which may have been. A
request to a leader waits for as long as that leader's term lasts, up to `SLOW_CALL_S`.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct, json

from jetray.gateway.api.limits import SLOW_CALL_S
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.limits import REQUEST_TIMEOUT_S
from jetray.protocol.api.errors import ApiError, ErrorBody
from jetray.wire.api_call import ApiCall
from jetray.wire.envelope import Address, Transport
from jetray.wire.gateway import ApiRequest, ApiResponse, LeaderClaim, Quota
from jetray.wire.pending_requests import PendingRequests

T = TypeVar("T")

Sent = asyncio.Future[bytes | None]
"""A request's response: None if it was not acted on. It may raise `Unanswered`."""


class Query(Struct, frozen=True, gc=False):
    """A call with its arguments, before it is sent as an `ApiRequest`."""

    api_call: ApiCall
    account: str = ""
    names: list[str] = []  # the subject's tokens after the action: stream, consumer, filter
    body: bytes = b""


class Unanswered(Exception):
    """A request's link broke, or its time ran out. It may have been acted on."""


class _Pending(Struct, gc=False):
    future: Sent
    address: Address
    actor: Address
    timeout_s: float
    extensions: int = 0  # how many more times it may wait for `timeout_s`
    term: int | None = None  # of its leader

    def fail(self, reason: str) -> None:
        if not self.future.done():
            self.future.set_exception(Unanswered(reason))


class _Outcome(Struct):
    error: ErrorBody | None = None


_decode_outcome = json.Decoder(_Outcome).decode


def raise_if_error(body: bytes) -> None:
    """Raise the `ApiError` that a response holds, if it is JSON and holds one."""
    if body.startswith(b"{") and (error := _decode_outcome(body).error):
        raise ApiError(error)


def decode_response(body: bytes, kind: type[T]) -> T:
    """Decode a response as a struct, or as `Fields` without its type. An error is raised."""
    raise_if_error(body)
    response = json.decode(body, type=kind)
    if isinstance(response, dict):
        response.pop("type", None)
    return response


class ReplicaClient:
    """Sends each request once, in order with the publishes that the gateway has routed."""

    def __init__(
        self, node: str, transport: Transport, sinks: LeaderSinks, quota_of: Callable[[str], Quota]
    ) -> None:
        self._transport, self._sinks, self._quota_of = transport, sinks, quota_of
        self._node = node
        self._unreachable: set[Address] = set()  # this node's actors whose links are down
        sinks.held.on_released = self._redirect
        self._pending = PendingRequests[_Pending](
            asyncio.get_running_loop().call_later,
            lambda pending: pending.fail(f"no answer in {pending.timeout_s:g} s"),
            self._extend,
        )

    def local_follower(self, claim: LeaderClaim) -> Address | None:
        """Return this node's replica of a stream, if it may answer gets in place of the leader."""
        if not claim.local_reads or self._node not in self._transport.nodes_of(claim.raft_group):
            return None
        replica = Address(self._node, claim.raft_group)
        actor, leader = (
            self._transport.locate(replica),
            self._sinks.leader_table.actor(claim.raft_group),
        )
        return None if actor is None or actor == leader or actor in self._unreachable else replica

    def request(
        self, to: str | Address, query: Query, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> Sent:
        """Send a request, before returning, to a Raft group's leader or to one address.

        It is not acted on if no leader is known, or if the replica no longer leads.
        """
        table = self._sinks.leader_table
        address = table.leader(to) if isinstance(to, str) else to
        actor = table.actor(to) if isinstance(to, str) else self._transport.locate(to)
        if address is None or actor is None:
            return _not_sent()
        return self._send(_Pending(_new_future(), address, actor, timeout_s), query)

    def request_leader(self, raft_group: str, query: Query) -> Sent:
        """Like `request`, but wait for a slow leader while it still leads.

        Nothing is sent until the directory names the leader's actor, since it might be lost.
        """
        table = self._sinks.leader_table
        address, actor = table.leader(raft_group), table.actor(raft_group)
        if address is None or actor is None:
            return _not_sent()
        if self._transport.locate(address) != actor and raft_group not in self._sinks.held.holds:
            return _not_sent()
        extensions, term = int(SLOW_CALL_S / REQUEST_TIMEOUT_S) - 1, self._term_at(address)
        pending = _Pending(_new_future(), address, actor, REQUEST_TIMEOUT_S, extensions, term)
        return self._send(pending, query)

    def is_waiting_for(self, raft_group: str) -> bool:
        return any(pending.address.mailbox == raft_group for pending in self._pending)

    async def try_request(
        self, to: str | Address, query: Query, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> bytes | None:
        """Like `request`, but a request that goes unanswered also gives None."""
        return await response_or_none(self.request(to, query, timeout_s))

    def on_response(self, response: ApiResponse) -> None:
        if (pending := self._pending.pop(response.id)) and not pending.future.done():
            pending.future.set_result(response.body)

    def on_link_up(self, actor: Address) -> None:
        self._unreachable.discard(actor)

    def on_link_lost(self, actor: Address) -> None:
        if actor.node == self._node:
            locate = self._transport.locate
            self._unreachable = {each for each in (*self._unreachable, actor) if locate(each)}
        for pending in self._pending.pop_all(lambda each: each.actor == actor):
            pending.fail(f"the link to {self._transport.node_name(actor.node)} broke")

    def close(self) -> None:
        for pending in self._pending.pop_all():
            pending.future.cancel()

    def _send(self, pending: _Pending, query: Query) -> Sent:
        id_ = self._pending.add(pending, pending.timeout_s)
        action, quota = query.api_call.action, self._quota_of(query.account)
        request = ApiRequest(id_, action, query.account, query.names, query.body, quota)
        self._sinks.send(pending.address, request)
        return pending.future

    def _extend(self, pending: _Pending) -> bool:
        """Use up one of a request's extensions, if it is held or its leader may still answer."""
        address, sinks = pending.address, self._sinks
        leads = sinks.leader_table.leader(address.mailbox) == address
        may_answer = leads and pending.term == self._term_at(address)
        pending.extensions -= 1
        is_alive = may_answer or address.mailbox in sinks.held.holds
        return is_alive and pending.extensions >= 0 and not pending.future.done()

    def _redirect(self, raft_group: str) -> None:
        """Note which leader gets a Raft group's held requests. With none, they are not acted on."""
        table = self._sinks.leader_table
        address, actor = table.leader(raft_group), table.actor(raft_group)
        for pending in self._pending:
            if pending.address.mailbox != raft_group or pending.future.done():
                continue
            if address is None or actor is None:
                pending.future.set_result(None)
            else:
                pending.address, pending.actor = address, actor
                pending.term = self._term_at(address)

    def _term_at(self, leader: Address) -> int | None:
        claim = self._sinks.leader_table.get(leader.mailbox)
        return None if claim is None else claim.term


def _new_future() -> Sent:
    return asyncio.get_running_loop().create_future()


def _not_sent() -> Sent:
    future = _new_future()
    future.set_result(None)
    return future


async def response_or_none(sent: Sent) -> bytes | None:
    """Await a response. None if the request was not acted on, or went unanswered."""
    try:
        return await sent
    except Unanswered:
        return None
