"""Every API subject, and what answers it."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from jetray.gateway.api.calls import cluster, consumers, message_groups, streams
from jetray.gateway.api.context import Query
from jetray.gateway.api.leader_client import Fields, LeaderClient
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import NO_TIME

Handler = Callable[[LeaderClient, Query], Awaitable[Fields | bytes]]
_ANY = 1 << 30
_PAGE: Fields = {"total": 0, "offset": 0, "limit": 0}


class Endpoint(Struct, frozen=True):
    handler: Handler  # gives the whole response, or its fields
    response: str  # its type, without `_response`
    names: int = 0  # how many tokens follow the action
    more_names: int = 0  # and how many more may
    beside_error: Fields = {}  # what its response has even when it fails


def _no_rescue(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    raise errors.RESCUE_NOT_APPLIED("jetray does not lower a quorum; use `jetray recover --meta`")


def _usage(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    return streams.usage(leaders, query.account)


JETSTREAM = {
    "INFO": Endpoint(_usage, "account_info"),
    "STREAM.CREATE": Endpoint(streams.create, "stream_create", 1),
    "STREAM.UPDATE": Endpoint(streams.update, "stream_update", 1),
    "STREAM.DELETE": Endpoint(streams.delete, "stream_delete", 1),
    "STREAM.INFO": Endpoint(streams.info, "stream_info", 1, beside_error=_PAGE),
    "STREAM.NAMES": Endpoint(streams.names, "stream_names", beside_error=_PAGE | {"streams": None}),
    "STREAM.LIST": Endpoint(streams.listing, "stream_list", beside_error=_PAGE | {"streams": []}),
    "STREAM.PURGE": Endpoint(LeaderClient.stream, "stream_purge", 1, beside_error={"purged": 0}),
    "STREAM.MSG.GET": Endpoint(LeaderClient.stream, "stream_msg_get", 1),
    "STREAM.MSG.DELETE": Endpoint(LeaderClient.stream, "stream_msg_delete", 1),
    "STREAM.LEADER.STEPDOWN": Endpoint(cluster.stream_step_down, "stream_leader_stepdown", 1),
    "STREAM.CANCEL_MOVE": Endpoint(streams.update, "stream_cancel_move", 1),
    "STREAM.PEER.REMOVE": Endpoint(streams.remove_peer, "stream_remove_peer", 1),
    "STREAM.PEER.EVACUATE": Endpoint(streams.remove_peer, "stream_evacuate_peer", 1),
    "CONSUMER.CREATE": Endpoint(consumers.create, "consumer_create", 1, _ANY),
    "CONSUMER.DURABLE.CREATE": Endpoint(consumers.create, "consumer_create", 2),
    "CONSUMER.DELETE": Endpoint(consumers.delete, "consumer_delete", 2),
    "CONSUMER.INFO": Endpoint(consumers.info, "consumer_info", 2),
    "CONSUMER.NAMES": Endpoint(
        LeaderClient.stream, "consumer_names", 1, beside_error=_PAGE | {"consumers": []}
    ),
    "CONSUMER.LIST": Endpoint(
        consumers.listing, "consumer_list", 1, beside_error=_PAGE | {"consumers": []}
    ),
    "CONSUMER.PAUSE": Endpoint(
        consumers.pause, "consumer_pause", 2, beside_error={"paused": False, "pause_until": NO_TIME}
    ),
    "CONSUMER.RESET": Endpoint(LeaderClient.consumer, "consumer_reset", 2),
    "CONSUMER.UNPIN": Endpoint(LeaderClient.consumer, "consumer_unpin", 2),
    "CONSUMER.LEADER.STEPDOWN": Endpoint(cluster.consumer_step_down, "consumer_leader_stepdown", 2),
    "CONSUMER.PEER.REMOVE": Endpoint(streams.remove_peer, "consumer_remove_peer", 2),
    "CONSUMER.PEER.EVACUATE": Endpoint(streams.remove_peer, "consumer_evacuate_peer", 2),
    "META.LEADER.STEPDOWN": Endpoint(cluster.meta_step_down, "meta_leader_stepdown"),
    "META.RESCUE": Endpoint(_no_rescue, "meta_rescue"),
    "SERVER.REMOVE": Endpoint(LeaderClient.meta, "meta_server_remove"),
    "SERVER.EVACUATE": Endpoint(LeaderClient.meta, "meta_server_evacuate"),
    "ACCOUNT.PURGE": Endpoint(cluster.purge_account, "account_purge", 1),
    "ACCOUNT.STREAM.MOVE": Endpoint(cluster.move_stream, "stream_update", 2),
    "ACCOUNT.STREAM.CANCEL_MOVE": Endpoint(cluster.move_stream, "stream_cancel_move", 2),
}
JETRAY = {
    "CLUSTER.INFO": Endpoint(LeaderClient.meta, "cluster_info"),
    "CLUSTER.REBALANCE": Endpoint(cluster.rebalance, "cluster_rebalance"),
    "NODE.DRAIN": Endpoint(LeaderClient.meta, "node"),
    "NODE.REMOVE": Endpoint(LeaderClient.meta, "node"),
    "NODE.RESUME": Endpoint(LeaderClient.meta, "node"),
    "STREAM.RECOVER": Endpoint(LeaderClient.meta, "recover", 1),
    "META.RECOVER": Endpoint(cluster.recover_meta, "recover"),
    "GROUP.INFO": Endpoint(message_groups.ask, "group_info", 2),
    "GROUP.KEYS": Endpoint(message_groups.ask, "group_keys", 2),
    "GROUP.EVICT": Endpoint(message_groups.ask, "group_evict", 2),
    "GROUP.RELEASE": Endpoint(message_groups.ask, "group_release", 2),
    "GROUP.SKIP": Endpoint(message_groups.ask, "group_skip", 2),
    "GROUP.REPLAY": Endpoint(message_groups.replay, "group_replay", 2),
}
