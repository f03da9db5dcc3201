"""The API calls that list or change a stream's consumers, which the stream's leader answers.

Each is validated against all that was proposed before it, and answered once all that has applied.
"""

from functools import partial
from string import ascii_letters, digits

from msgspec import Struct, json
from msgspec.structs import asdict, replace

from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.api_json import NO_TIME, decode_request
from jetray.protocol.api.consumer_api import ConsumerConfig, CreateRequest
from jetray.protocol.api.deletion import is_forced
from jetray.protocol.subjects import overlap
from jetray.stream.consumers.group_keys import check_key
from jetray.stream.consumers.proposer import RegistryProposer
from jetray.stream.context import StreamContext
from jetray.stream.state.entries import PutConsumer
from jetray.wire.api_bodies import ConsumerLocation, ConsumerLocationPage
from jetray.wire.api_call import EMPTY_PAGE, ApiCall, Fields, Permission, Retry, bound_calls
from jetray.wire.api_effects import creates_consumer
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, Quota

_GENERATED_NAME_CHARACTERS = 8
_NO_CONSUMERS: Fields = EMPTY_PAGE | {"consumers": []}
_NOT_PAUSED = {"paused": False, "pause_until": NO_TIME}


def check_consumer_count(count: int, max_consumers: int, quota: int, default: int) -> None:
    """Refuse too many consumers. `default` holds if neither stream nor account has a limit."""
    given = [most for most in (max_consumers, quota) if most >= 0]
    if 0 <= min(given, default=default or -1) < count:
        raise errors.MAXIMUM_CONSUMERS()


class RegistryRequests:
    """The handlers of the calls that the stream's registry of consumers decides."""

    def __init__(self, stream: StreamContext, proposer: RegistryProposer) -> None:
        self._replica, self._contents, self._limits = stream.replica, stream.contents, stream.limits
        self._proposer = proposer
        self._calls = bound_calls(self)

    def handle(self, gateway: Address, request: ApiRequest) -> None:
        """Act on a request now, and respond once all that has been proposed has applied."""
        call, send = self._calls[request.action], partial(self._replica.send_to_gateway, gateway)
        result = call.run(request)
        # A location is no response of the API's: the gateway goes on to ask the consumer.
        body = json.encode(result) if isinstance(result, Struct) else call.encode(result)
        respond = partial(send, ApiResponse(request.id, body))
        if call.action in (self.create.action, self.create_durable.action, self.delete.action):
            respond = partial(self._proposer.when_swept, respond)  # these may free messages
        self._replica.read_index(respond, partial(send, ApiResponse(request.id, None)))

    @ApiCall("$JS.API.CONSUMER.CREATE.<stream>[.>]", creates_consumer, Retry.NEVER)
    def create(self, request: ApiRequest) -> ConsumerLocation:
        create = consumer_api.decode_create(request.names, request.body, durable_form=False)
        return self.put_consumer(create, request.quota)

    @ApiCall(
        "$JS.API.CONSUMER.DURABLE.CREATE.<stream>.<consumer>",
        creates_consumer,
        Retry.NEVER,
        response="consumer_create",
    )
    def create_durable(self, request: ApiRequest) -> ConsumerLocation:
        create = consumer_api.decode_create(request.names, request.body, durable_form=True)
        return self.put_consumer(create, request.quota)

    @ApiCall("CONSUMER.FIND", Permission.INTERNAL, Retry.READ_ONLY)
    def find(self, request: ApiRequest) -> ConsumerLocation:
        put = self._named(request)
        return ConsumerLocation(put.raft_group, put.config.name)

    @ApiCall("$JS.API.CONSUMER.DELETE.<stream>.<consumer>", Permission.USER, Retry.NEVER)
    def delete(self, request: ApiRequest) -> Fields:
        """Delete a consumer. A third name is its Raft group, once its outbox is drained."""
        forced, put = is_forced(request.body), self._named(request)
        if put.config.has_state and not forced and put.raft_group not in request.names[2:]:
            return {"undrained": {put.config.name: put.raft_group}}
        self._proposer.propose_drop(put.config.name)
        return {"success": True}

    @ApiCall(
        "$JS.API.CONSUMER.PAUSE.<stream>.<consumer>",
        Permission.USER,
        Retry.NEVER,
        on_error=_NOT_PAUSED,
    )
    def pause(self, request: ApiRequest) -> Fields:
        until = decode_request(request.body, consumer_api.PauseRequest).pause_until
        put = self._named(request)
        config = consumer_api.with_pause(put.config, until)
        self._proposer.propose_put(replace(put, config=config))
        left_ns = min(config.pause_until_ns - self._replica.now.wall_ns, consumer_api.LARGEST_SEQ)
        fields = {"paused": left_ns > 0, "pause_until": config.pause_until or NO_TIME}
        return fields | {"pause_remaining": left_ns} if left_ns > 0 else fields

    @ApiCall(
        "$JS.API.CONSUMER.LIST.<stream>",
        Permission.USER,
        Retry.READ_ONLY,
        on_error=_NO_CONSUMERS,
    )
    def listing(self, request: ApiRequest) -> ConsumerLocationPage:
        return self._page(request, consumer_api.LIST_PAGE)

    @ApiCall(
        "$JS.API.CONSUMER.NAMES.<stream>",
        Permission.USER,
        Retry.READ_ONLY,
        on_error=_NO_CONSUMERS,
    )
    def names(self, request: ApiRequest) -> Fields:
        page = self._page(request, consumer_api.NAMES_PAGE)
        return asdict(page) | {"consumers": [each.name for each in page.consumers]}

    def put_consumer(self, create: CreateRequest, quota: Quota) -> ConsumerLocation:
        """Validate a consumer's config, and propose its creation or update."""
        old = self._proposer.proposed.get(create.config.name)
        if old is not None and old.config.durable_name:
            # Without its durable name it would get an inactive threshold, and be deleted.
            create = replace(create, config=replace(create.config, durable_name=old.config.name))
        config = consumer_api.validated_config(create, self._contents.config)
        consumer_api.check_metadata_case(config, old.config if old else None)
        if 0 < (most := quota.max_ack_pending) < config.max_ack_pending:
            if create.config.max_ack_pending:
                raise errors.CONSUMER_MAX_PENDING_EXCESS(most)
            config = replace(config, max_ack_pending=most)
        if old is not None:
            put = self._updated(old, config, create.action == "create")
        elif create.action == "update":
            raise errors.CONSUMER_DOES_NOT_EXIST()
        else:
            put = self._new(config, quota.max_consumers)
        if put != old:
            self._check_exclusive(put.config)
            self._proposer.propose_put(put)
        new_ephemeral = old is None and not config.durable_name
        return ConsumerLocation(put.raft_group, put.config.name, new_ephemeral)

    def _new(self, config: ConsumerConfig, quota: int) -> PutConsumer:
        replica, puts, stream = self._replica, self._proposer.proposed, self._contents.config
        default = self._limits.default_max_consumers
        check_consumer_count(len(puts) + 1, stream.max_consumers, quota, default)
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
        host = replica.address.node if ephemeral else ""
        return PutConsumer(raft_group, config, replica.now.wall_ns, host)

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
        """Refuse a WorkQueue consumer whose filters overlap another's."""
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

    def _page(self, request: ApiRequest, size: int) -> ConsumerLocationPage:
        puts = self._proposer.proposed
        offset = decode_request(request.body, consumer_api.ConsumerPageRequest).offset
        offset = min(max(offset, 0), len(puts))
        names = sorted(puts)[offset : offset + size]
        locations = [ConsumerLocation(puts[name].raft_group, name) for name in names]
        return ConsumerLocationPage(len(puts), offset, size, locations)
