"""Requests about leaders and nodes."""

from collections import Counter
from collections.abc import Awaitable

import msgspec
from msgspec import json, msgpack
from msgspec.structs import asdict, replace

from jetray.gateway.api import streams
from jetray.gateway.api.groups import Fields, Groups, fields_of, for_each
from jetray.gateway.api.limits import HAND_OVER_S, LEADER_WAIT_S, QUERY_S
from jetray.gateway.desk import Query
from jetray.meta.catalog import Asset
from jetray.meta.rescue import Rescue
from jetray.protocol import errors
from jetray.protocol.api_json import decode_request
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import META_GROUP, Address
from jetray.protocol.operator_api import ClusterView, Move, Rebalanced, RebalanceRequest
from jetray.protocol.traffic import Route


def stream_step_down(groups: Groups, query: Query) -> Awaitable[Fields]:
    route = groups.stream_route(query.account, query.names[0])
    return _handed_over(groups, route, groups.stream(query))


def consumer_step_down(groups: Groups, query: Query) -> Awaitable[Fields]:
    route = groups.desk.routes.consumer(query.account, *query.names)
    return _handed_over(groups, route, groups.consumer(query))


def meta_step_down(groups: Groups, query: Query) -> Awaitable[Fields]:
    route = groups.desk.routes.get(META_GROUP)
    return _handed_over(groups, route, groups.group(META_GROUP, query))


def move_stream(groups: Groups, query: Query) -> Awaitable[Fields]:
    """`ACCOUNT.STREAM.MOVE` and `ACCOUNT.STREAM.CANCEL_MOVE`, whose first name is the account."""
    account, stream = query.names
    action = query.action.removeprefix("ACCOUNT.")
    return streams.update(groups, Query(action, account, [stream], query.body))


async def purge_account(groups: Groups, query: Query) -> Fields:
    async def delete(name: str) -> None:
        try:
            await streams.delete(groups, Query("STREAM.DELETE", account, [name]))
        except ApiError as error:
            failures.append(error)

    account, failures = query.names[0], list[ApiError]()
    while names := (await groups.meta(Query("STREAM.NAMES", account, [])))["streams"]:
        await for_each(delete, names)
        if failures:
            raise failures[0]
    return {"initiated": True}


async def rebalance(groups: Groups, query: Query) -> Fields:
    """Meta moves replicas. Once they are even, leaders follow, which only gateways know of."""
    outcome = msgspec.convert(await groups.meta(query), Rebalanced)
    if outcome.moving or outcome.moves:
        return asdict(outcome)
    view = msgspec.convert(await groups.meta(Query("CLUSTER.INFO", "", [])), ClusterView)
    working = {node.id for node in view.nodes if (node.health, node.state) == ("online", "active")}
    changes = [
        change for kind in ("stream", "consumer") for change in _even_leaders(groups, kind, working)
    ]

    async def hand_over(change: tuple[Asset, str, str]) -> Move:
        asset, off, onto = change
        names = [groups.catalog.name_of(node) for node in (off, onto)]
        problem = "" if dry_run else await _hand_over(groups, asset, names[1])
        return Move(groups.catalog.title(asset), names[:1], names[1:], problem, bool(problem))

    dry_run = decode_request(query.body, RebalanceRequest).dry_run
    return asdict(replace(outcome, leaders=await for_each(hand_over, changes)))


async def recover_meta(groups: Groups, query: Query) -> Fields:
    """The first of meta's replicas that answers is the survivor, this node's if it has one."""
    desk, rescue = groups.desk, Rescue(query.body, groups.catalog.whole())
    asked = Query(query.action, "", [], msgpack.encode(rescue))
    for node in sorted(groups.catalog.nodes_of(META_GROUP), key=lambda n: n != desk.address.node):
        answer = await desk.ask_once(Address(node, META_GROUP), asked, QUERY_S)
        if answer is None:
            continue
        plan = fields_of(answer)
        if plan["done"]:
            await desk.everywhere(META_GROUP, 0, LEADER_WAIT_S)
        return plan
    raise errors.RESCUE_NOT_APPLIED("no replica of meta answers")


def _even_leaders(groups: Groups, kind: str, working: set[str]) -> list[tuple[Asset, str, str]]:
    """Assets, each with the node that leads it and the one that should."""
    routes = groups.desk.routes
    assets = [each for each in groups.catalog.assets.values() if each.assignment.kind == kind]
    led = [(asset, leader.node) for asset in assets if (leader := routes.leader(asset.group))]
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


async def _hand_over(groups: Groups, asset: Asset, name: str) -> str:
    """Returns why it could not be done, if so."""
    action = f"{asset.assignment.kind.upper()}.LEADER.STEPDOWN"
    route, body = groups.desk.routes.get(asset.group), {"placement": {"preferred": name}}
    if route is None:
        return "it has no leader"
    query = Query(action, asset.account, [route.stream, route.consumer], json.encode(body))
    try:
        await _handed_over(groups, route, groups.group(asset.group, query))
    except ApiError as error:
        return str(error)
    return ""


async def _handed_over(groups: Groups, route: Route | None, answer: Awaitable[bytes]) -> Fields:
    """A leader's answer to a step-down, held until its successor is known."""
    fields, routes = fields_of(await answer), groups.desk.routes
    if route is not None and len(groups.catalog.nodes_of(route.group)) > 1:
        group, term = route.group, route.term
        await routes.until(
            lambda: (new := routes.get(group)) and new.term > term, HAND_OVER_S, group
        )
    return fields
