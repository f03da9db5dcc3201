"""A stream leader's answers to the API requests that list or change its consumers.

Each is judged against what has been proposed before it, and answered once all of that has applied.
"""

from collections.abc import Callable
from functools import partial
from string import ascii_letters, digits

from msgspec import json
from msgspec.structs import replace

from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.api_json import NO_TIME, decode_request, encode_response, is_empty_request
from jetray.protocol.api.consumer_api import ConsumerConfig, ConsumerPageRequest, PauseRequest
from jetray.protocol.api.errors import ApiError
from jetray.protocol.subjects import overlap
from jetray.replica.machine import ReplicaContext
from jetray.stream.consumers.group_keys import check_key
from jetray.stream.consumers.proposer import RegistryProposer
from jetray.stream.consumers.registry import PutConsumer
from jetray.stream.state.contents import MessageSet
from jetray.wire.api_bodies import ConsumerLocation, ConsumerLocationPage
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse

_GENERATED_NAME_CHARACTERS = 8


def check_consumer_count(count: int, max_consumers: int, quota: int, default: int) -> None:
    """Refuse a stream so many. The default holds only if neither it nor its account has a limit."""
    given = [most for most in (max_consumers, quota) if most >= 0]
    if 0 <= min(given, default=default or -1) < count:
        raise errors.MAXIMUM_CONSUMERS()


class RegistryRequests:
    def __init__(
        self,
        replica: ReplicaContext,
        contents: MessageSet,
        proposer: RegistryProposer,
        default_max_consumers: int,
    ) -> None:
        self._replica = replica
        self._contents = contents
        self._proposer = proposer
        self._default_max_consumers = default_max_consumers

    def handle(self, gateway: Address, request: ApiRequest) -> None:
        replica = self._replica
        handler, response = _ACTIONS.get(request.action, (_unknown, "system_response"))
        try:
            body = handler(self, request)
        except ApiError as error:
            body = error.response(response)
        done = partial(replica.send_to_gateway, gateway, ApiResponse(request.id, body))
        if request.action in _MAY_FREE_MESSAGES:
            done = partial(self._proposer.when_swept, done)
        replica.read_index(
            done, partial(replica.send_to_gateway, gateway, ApiResponse(request.id, None))
        )

    def create(self, request: ApiRequest) -> bytes:
        durable_form = request.action == "CONSUMER.DURABLE.CREATE"
        create = consumer_api.decode_create(request.names, request.body, durable_form)
        old = self._proposer.proposed.get(create.config.name)
        if old is not None and old.config.durable_name:
            # Without its durable name it would get an inactive threshold, and be deleted.
            create = replace(create, config=replace(create.config, durable_name=old.config.name))
        config = consumer_api.validated_config(create, self._contents.config)
        consumer_api.check_metadata_case(config, old.config if old else None)
        if 0 < (most := request.quota.max_ack_pending) < config.max_ack_pending:
            if create.config.max_ack_pending:
                raise errors.CONSUMER_MAX_PENDING_EXCESS(most)
            config = replace(config, max_ack_pending=most)
        if old is not None:
            put = self._updated(old, config, create.action == "create")
        elif create.action == "update":
            raise errors.CONSUMER_DOES_NOT_EXIST()
        else:
            put = self._new(config, request.quota.max_consumers)
        if put != old:
            self._check_exclusive(put.config)
            self._proposer.propose_put(put)
        return json.encode(ConsumerLocation(put.raft_group, put.config.name))

    def _new(self, config: ConsumerConfig, quota: int) -> PutConsumer:
        replica, puts, stream = self._replica, self._proposer.proposed, self._contents.config
        check_consumer_count(
            len(puts) + 1, stream.max_consumers, quota, self._default_max_consumers
        )
        if stream.retention == "workqueue" and config.ack_policy != "explicit":
            raise errors.WORKQUEUE_NEEDS_EXPLICIT_ACK()
        if stream.retention == "workqueue" and config.deliver_policy != "all":
            raise errors.WORKQUEUE_NEEDS_DELIVER_ALL()
        check_key(config, stream)
        while not config.name or config.name in puts:
            drawn = replica.random.choices(ascii_letters + digits, k=_GENERATED_NAME_CHARACTERS)
            config = replace(config, name="".join(drawn))
        ephemeral = consumer_api.runs_in_stream_actor(config, stream)
        raft_group = self._proposer.next_raft_group(ephemeral)
        return PutConsumer(
            raft_group, config, replica.now.wall_ns, replica.address.node if ephemeral else ""
        )

    def _updated(self, old: PutConsumer, config: ConsumerConfig, must_be_new: bool) -> PutConsumer:
        config = consumer_api.with_pause(config, old.config.pause_until)
        if must_be_new and config != old.config:
            raise errors.CONSUMER_EXISTS()
        consumer_api.check_update(old.config, config)
        if old.host and (config.durable_name or config.num_replicas > 1):
            raise errors.CONSUMER_CREATE(
                "an ordered consumer can not be made durable or replicated"
            )
        return replace(old, config=config)

    def _check_exclusive(self, config: ConsumerConfig) -> None:
        if self._contents.config.retention != "workqueue":
            return
        filters = config.filters
        for name, other in self._proposer.proposed.items():
            if name == config.name:
                continue
            if not filters:
                raise errors.WORKQUEUE_MULTIPLE_UNFILTERED()
            theirs = other.config.filters or [b">"]
            if any(overlap(one, two) for one in filters for two in theirs):
                raise errors.WORKQUEUE_FILTER_NOT_UNIQUE()

    def _named(self, request: ApiRequest) -> PutConsumer:
        put = self._proposer.proposed.get(request.names[1]) if len(request.names) > 1 else None
        if put is None:
            raise errors.CONSUMER_NOT_FOUND()
        return put

    def _find(self, request: ApiRequest) -> bytes:
        put = self._named(request)
        return json.encode(ConsumerLocation(put.raft_group, put.config.name))

    def _delete(self, request: ApiRequest) -> bytes:
        if not is_empty_request(request.body):
            raise errors.REQUEST_NOT_EMPTY()
        self._proposer.propose_drop(self._named(request).config.name)
        return encode_response("consumer_delete_response", {"success": True})

    def _pause(self, request: ApiRequest) -> bytes:
        until = decode_request(request.body, PauseRequest).pause_until
        put = self._named(request)
        config = consumer_api.with_pause(put.config, until)
        self._proposer.propose_put(replace(put, config=config))
        left_ns = min(config.pause_until_ns - self._replica.now.wall_ns, consumer_api.LARGEST_SEQ)
        fields = {"paused": left_ns > 0, "pause_until": config.pause_until or NO_TIME}
        remaining = {"pause_remaining": left_ns} if left_ns > 0 else {}
        return encode_response("consumer_pause_response", fields | remaining)

    def _page(self, request: ApiRequest, size: int) -> ConsumerLocationPage:
        puts = self._proposer.proposed
        offset = min(max(decode_request(request.body, ConsumerPageRequest).offset, 0), len(puts))
        names = sorted(puts)[offset : offset + size]
        return ConsumerLocationPage(
            len(puts),
            offset,
            size,
            [ConsumerLocation(puts[name].raft_group, name) for name in names],
        )

    def _list(self, request: ApiRequest) -> bytes:
        return json.encode(self._page(request, consumer_api.LIST_PAGE))

    def _names(self, request: ApiRequest) -> bytes:
        page = self._page(request, consumer_api.NAMES_PAGE)
        names = [found.name for found in page.consumers]
        return encode_response(
            "consumer_names_response",
            {"total": page.total, "offset": page.offset, "limit": page.limit, "consumers": names},
        )


def _unknown(requests: RegistryRequests, request: ApiRequest) -> bytes:
    raise errors.BAD_REQUEST()


_ACTIONS: dict[str, tuple[Callable[[RegistryRequests, ApiRequest], bytes], str]] = {
    "CONSUMER.CREATE": (RegistryRequests.create, "consumer_create_response"),
    "CONSUMER.DURABLE.CREATE": (RegistryRequests.create, "consumer_create_response"),
    "CONSUMER.FIND": (RegistryRequests._find, "consumer_info_response"),
    "CONSUMER.DELETE": (RegistryRequests._delete, "consumer_delete_response"),
    "CONSUMER.PAUSE": (RegistryRequests._pause, "consumer_pause_response"),
    "CONSUMER.LIST": (RegistryRequests._list, "consumer_list_response"),
    "CONSUMER.NAMES": (RegistryRequests._names, "consumer_names_response"),
}
_MAY_FREE_MESSAGES = ("CONSUMER.CREATE", "CONSUMER.DURABLE.CREATE", "CONSUMER.DELETE")
