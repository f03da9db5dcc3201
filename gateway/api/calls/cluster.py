"""Requests about leaders and nodes."""

from collections import Counter
from collections.abc import Awaitable

import msgspec
from msgspec import json, msgpack
from msgspec.structs import asdict, replace

from jetray.gateway.api.calls import streams
from jetray.gateway.api.context import Query
from jetray.gateway.api.leader_client import Fields, LeaderClient, map_concurrently, response_fields
from jetray.gateway.api.limits import LEADER_TRANSFER_S, LEADER_WAIT_S, QUERY_S
from jetray.meta.api.meta_recovery import MetaRecoveryRequest
from jetray.meta.catalog.catalog import Asset
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.operator_api import ClusterView, Move, RebalanceRequest, RebalanceResponse
from jetray.wire.envelope import META_GROUP, Address
from jetray.wire.gateway import LeaderClaim


def stream_step_down(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    claim = leaders.stream_claim(query.account, query.names[0])
    return _handed_over(leaders, claim, leaders.stream(query))


def consumer_step_down(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    claim = leaders.context.routes.consumer(query.account, *query.names)
    return _handed_over(leaders, claim, leaders.consumer(query))


def meta_step_down(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    claim = leaders.context.routes.get(META_GROUP)
    return _handed_over(leaders, claim, leaders.group(META_GROUP, query))


def move_stream(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    """`ACCOUNT.STREAM.MOVE` and `ACCOUNT.STREAM.CANCEL_MOVE`, whose first name is the account."""
    account, stream = query.names
    action = query.action.removeprefix("ACCOUNT.")
    return streams.update(leaders, Query(action, account, [stream], query.body))


async def purge_account(leaders: LeaderClient, query: Query) -> Fields:
    async def delete(name: str) -> None:
        try:
            await streams.delete(leaders, Query("STREAM.DELETE", account, [name]))
        except ApiError as error:
            failures.append(error)

    account, failures = query.names[0], list[ApiError]()
    while names := (await leaders.meta(Query("STREAM.NAMES", account, [])))["streams"]:
        await map_concurrently(delete, names)
        if failures:
            raise failures[0]
    return {"initiated": True}


async def rebalance(leaders: LeaderClient, query: Query) -> Fields:
    """Meta moves replicas. Once they are even, leaders follow, which only gateways know of."""
    outcome = msgspec.convert(await leaders.meta(query), RebalanceResponse)
    if outcome.moving or outcome.moves:
        return asdict(outcome)
    view = msgspec.convert(await leaders.meta(Query("CLUSTER.INFO", "", [])), ClusterView)
    working = {node.id for node in view.nodes if (node.health, node.state) == ("online", "active")}
    changes = [
        change
        for kind in ("stream", "consumer")
        for change in _even_leaders(leaders, kind, working)
    ]

    async def hand_over(change: tuple[Asset, str, str]) -> Move:
        asset, off, onto = change
        names = [leaders.catalog.name_of(node) for node in (off, onto)]
        problem = "" if dry_run else await _hand_over(leaders, asset, names[1])
        return Move(leaders.catalog.title(asset), names[:1], names[1:], problem, bool(problem))

    dry_run = decode_request(query.body, RebalanceRequest).dry_run
    return asdict(replace(outcome, leaders=await map_concurrently(hand_over, changes)))


async def recover_meta(leaders: LeaderClient, query: Query) -> Fields:
    """The first of meta's replicas that answers is the survivor, this node's if it has one."""
    context, rescue = (
        leaders.context,
        MetaRecoveryRequest(query.body, leaders.catalog.full_update()),
    )
    asked = Query(query.action, "", [], msgpack.encode(rescue))
    for node in sorted(
        leaders.catalog.nodes_of(META_GROUP), key=lambda n: n != context.address.node
    ):
        answer = await context.try_request(Address(node, META_GROUP), asked, QUERY_S)
        if answer is None:
            continue
        plan = response_fields(answer)
        if plan["done"]:
            await context.wait_on_all_gateways(META_GROUP, 0, LEADER_WAIT_S)
        return plan
    raise errors.RESCUE_NOT_APPLIED("no replica of meta answers")


def _even_leaders(
    leaders: LeaderClient, kind: str, working: set[str]
) -> list[tuple[Asset, str, str]]:
    """Assets, each with the node that leads it and the one that should."""
    routes = leaders.context.routes
    assets = [each for each in leaders.catalog.assets.values() if each.assignment.kind == kind]
    led = [(asset, leader.node) for asset in assets if (leader := routes.leader(asset.raft_group))]
    counts = Counter(node for _, node in led)
    changes = []
    for asset, node in led:
        able = (each for each in asset.target if each in working)
        best = min(able, key=counts.__getitem__, default=node)
        if counts[node] - counts[best] > 1:
            counts[node] -= 1
            counts[best] += 1
            changes.append((asset, node, best))
    return changes


async def _hand_over(leaders: LeaderClient, asset: Asset, name: str) -> str:
    """Returns why it could not be done, if so."""
    action = f"{asset.assignment.kind.upper()}.LEADER.STEPDOWN"
    claim, body = leaders.context.routes.get(asset.raft_group), {"placement": {"preferred": name}}
    if claim is None:
        return "it has no leader"
    query = Query(action, asset.account, [claim.stream, claim.consumer], json.encode(body))
    try:
        await _handed_over(leaders, claim, leaders.group(asset.raft_group, query))
    except ApiError as error:
        return str(error)
    return ""


async def _handed_over(
    leaders: LeaderClient, claim: LeaderClaim | None, answer: Awaitable[bytes]
) -> Fields:
    """A leader's answer to a step-down, held until its successor is known."""
    fields, routes = response_fields(await answer), leaders.context.routes
    if claim is not None and len(leaders.catalog.nodes_of(claim.raft_group)) > 1:
        group, term = claim.raft_group, claim.term
        await routes.wait_until(
            lambda: (new := routes.get(group)) and new.term > term, LEADER_TRANSFER_S, group
        )
    return fields
