"""Calls about leaders, peers, nodes and whole accounts."""

from collections import Counter
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass

from msgspec import json, msgpack
from msgspec.structs import replace

from jetray.consumer.api.calls import ConsumerCalls
from jetray.gateway.api.calls import streams
from jetray.gateway.api.context import ApiContext, ClientCall
from jetray.gateway.api.leader_client import map_concurrently
from jetray.gateway.api.limits import LEADER_TRANSFER_S, LEADER_WAIT_S, QUERY_S
from jetray.gateway.api.replica_client import Query, decode_response
from jetray.meta.api.meta_recovery import MetaRecoveryRequest
from jetray.meta.api.nodes import NodeApi
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog.catalog import Asset
from jetray.meta.catalog.queries import CatalogQueries
from jetray.meta.leader import MetaLeader
from jetray.meta.machine import MetaMachine
from jetray.protocol.api import errors, operator_api
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.deletion import FORCED
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.operator_api import Move, RebalanceResponse, RecoveryPlan
from jetray.protocol.api.stream_api import Placement, StepDownRequest
from jetray.stream.api.calls import StreamCalls
from jetray.wire.api_bodies import AssetLocation
from jetray.wire.api_call import ApiCall, Fields, Permission, Retry
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address
from jetray.wire.gateway import LeaderClaim


@dataclass
class StatusRelay:
    """Passes a request for the cluster's status or host reports to this node's node actor."""

    api: ApiContext

    @ApiCall("$JETRAY.STATUS", Permission.OPERATOR, Retry.READ_ONLY)
    async def status(self, call: ClientCall) -> None:
        await self._relay(call)

    @ApiCall("$JETRAY.DOCTOR", Permission.OPERATOR, Retry.READ_ONLY)
    async def host_reports(self, call: ClientCall) -> None:
        await self._relay(call)

    async def _relay(self, call: ClientCall) -> None:
        node = Address(self.api.address.node, NODE_MAILBOX)
        if (body := await self.api.replicas.try_request(node, call)) is None:
            self.api.send_no_responders(call)
        else:
            self.api.respond(call, body)


@StreamCalls.step_down.with_handler
def stream_step_down(api: ApiContext, call: Query) -> Awaitable[Fields]:
    return _await_successor(api, api.leaders.stream_claim(call), api.leaders.stream(call, Fields))


@ConsumerCalls.step_down.with_handler
def consumer_step_down(api: ApiContext, call: Query) -> Awaitable[Fields]:
    return _await_successor(
        api, api.leaders.consumer_claim(call), api.leaders.consumer(call, Fields)
    )


@MetaLeader.step_down.with_handler
def meta_step_down(api: ApiContext, call: Query) -> Awaitable[Fields]:
    claim = api.leader_table.get(META_GROUP)
    return _await_successor(api, claim, api.leaders.raft_group(META_GROUP, call, Fields))


async def _remove_peer(api: ApiContext, call: Query) -> Fields:
    """Removing a peer and evacuating it are one request to meta."""
    remove = StreamApi.remove_consumer_peer if len(call.names) > 1 else StreamApi.remove_peer
    await api.leaders.meta(replace(call, api_call=remove), AssetLocation)
    return {"success": True}


remove_stream_peer = StreamApi.remove_peer.with_handler(_remove_peer)
remove_consumer_peer = StreamApi.remove_consumer_peer.with_handler(_remove_peer)
evacuate_stream_peer = replace(
    remove_stream_peer,
    subject="$JS.API.STREAM.PEER.EVACUATE.<stream>",
    response="stream_evacuate_peer",
)
evacuate_consumer_peer = replace(
    remove_consumer_peer,
    subject="$JS.API.CONSUMER.PEER.EVACUATE.<stream>.<consumer>",
    response="consumer_evacuate_peer",
)


@ApiCall(
    "$JS.API.ACCOUNT.STREAM.MOVE.<account>.<stream>",
    Permission.OPERATOR,
    Retry.NEVER,
    response="stream_update",
)
def move_stream(api: ApiContext, call: Query) -> Awaitable[Fields]:
    account, stream = call.names
    return streams.change_stream(api, Query(StreamApi.move, account, [stream], call.body))


@ApiCall(
    "$JS.API.ACCOUNT.STREAM.CANCEL_MOVE.<account>.<stream>",
    Permission.OPERATOR,
    Retry.NEVER,
    response="stream_cancel_move",
)
def cancel_move(api: ApiContext, call: Query) -> Awaitable[Fields]:
    account, stream = call.names
    return streams.change_stream(api, Query(StreamApi.cancel_move, account, [stream], call.body))


@ApiCall("$JS.API.ACCOUNT.PURGE.<account>", Permission.OPERATOR, Retry.NEVER)
async def purge_account(api: ApiContext, call: Query) -> Fields:
    async def delete(name: str) -> None:
        try:  # by force, since every stream that an output could go to is deleted too
            await streams.delete.handler(api, Query(StreamApi.delete, account, [name], FORCED))
        except ApiError as error:
            failures.append(error)

    account, failures = call.names[0], list[ApiError]()
    while names := (await api.leaders.meta(Query(CatalogQueries.names, account), Fields))[
        "streams"
    ]:
        await map_concurrently(delete, names)
        if failures:
            raise failures[0]
    return {"initiated": True}


@NodeApi.rebalance.with_handler
async def rebalance(api: ApiContext, call: Query) -> RebalanceResponse:
    """Have meta even out the replicas. Once they are even, move leaders, which gateways track."""
    response = await api.leaders.meta(call, RebalanceResponse)
    if response.moving or response.moves:
        return response
    view = await api.leaders.meta(Query(NodeApi.view), operator_api.ClusterView)
    working = {node.id for node in view.nodes if (node.health, node.state) == ("online", "active")}
    dry_run = decode_request(call.body, operator_api.RebalanceRequest).dry_run

    async def transfer(change: tuple[Asset, str, str]) -> Move:
        asset, off, onto = change
        names = [api.catalog.name_of(node) for node in (off, onto)]
        problem = "" if dry_run else await _transfer_leadership(api, asset, names[1])
        return Move(api.catalog.title(asset), names[:1], names[1:], problem, bool(problem))

    changes = [*_even_leaders(api, "stream", working), *_even_leaders(api, "consumer", working)]
    return replace(response, leaders=await map_concurrently(transfer, changes))


@MetaMachine.recover.with_handler
async def recover_meta(api: ApiContext, call: Query) -> RecoveryPlan:
    """The first of meta's replicas that answers is the survivor. This node's is asked first."""
    request = MetaRecoveryRequest(call.body, api.catalog.full_update())
    query = Query(MetaMachine.recover, body=msgpack.encode(request))
    for node in sorted(api.catalog.nodes_of(META_GROUP), key=lambda each: each != api.address.node):
        if body := await api.replicas.try_request(Address(node, META_GROUP), query, QUERY_S):
            plan = decode_response(body, RecoveryPlan)
            if plan.done:
                await api.wait_for_claim(META_GROUP, 0, LEADER_WAIT_S)
            return plan
    raise errors.RESCUE_NOT_APPLIED("no replica of meta answers")


@ApiCall("$JS.API.META.RESCUE", Permission.OPERATOR, Retry.NEVER)
def refuse_rescue(api: ApiContext, call: Query) -> Awaitable[Fields]:
    raise errors.RESCUE_NOT_APPLIED("jetray does not lower a quorum; use `jetray recover --meta`")


def _even_leaders(
    api: ApiContext, kind: str, working: set[str]
) -> Iterator[tuple[Asset, str, str]]:
    """Yield the assets whose leaders should move, each with the present node and the better."""
    assets = [each for each in api.catalog.assets.values() if each.assignment.kind == kind]
    leaders = [(asset, api.leader_table.leader(asset.raft_group)) for asset in assets]
    led = [(asset, leader.node) for asset, leader in leaders if leader]
    counts = Counter(node for _, node in led)
    for asset, node in led:
        able = (each for each in asset.target if each in working)
        best = min(able, key=counts.__getitem__, default=node)
        if counts[node] - counts[best] > 1:
            counts[node] -= 1
            counts[best] += 1
            yield asset, node, best


async def _transfer_leadership(api: ApiContext, asset: Asset, node_name: str) -> str:
    """Make this node the asset's leader. Returns why that failed, or `""`."""
    claim = api.leader_table.get(asset.raft_group)
    if claim is None:
        return "it has no leader"
    step_down = ConsumerCalls.step_down if claim.consumer else StreamCalls.step_down
    body = json.encode(StepDownRequest(Placement(preferred=node_name)))
    query = Query(step_down, asset.account, [claim.stream, claim.consumer], body)
    try:
        await _await_successor(api, claim, api.leaders.raft_group(asset.raft_group, query, Fields))
    except ApiError as error:
        return str(error)
    return ""


async def _await_successor(
    api: ApiContext, old: LeaderClaim | None, sent: Awaitable[Fields]
) -> Fields:
    """Hold the response to a step-down until the old leader's successor is known."""
    fields, table = await sent, api.leader_table
    if old is not None and len(api.catalog.nodes_of(old.raft_group)) > 1:

        def has_successor() -> bool:
            return (new := table.get(old.raft_group)) is not None and new.term > old.term

        await api.leaders.wait_until(old.raft_group, has_successor, LEADER_TRANSFER_S)
    return fields
