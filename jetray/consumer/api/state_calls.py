"""The calls about the values and the outbox of a group with state."""

from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote_to_bytes

from jetray.consumer import limits
from jetray.consumer.api.calls import Continuation
from jetray.consumer.api.group_views import target_infos
from jetray.consumer.api.value_listings import ValueListings, key_value
from jetray.consumer.context import LeaderContext
from jetray.consumer.groups.commit_handler import CommitHandler
from jetray.consumer.state import commands
from jetray.consumer.state.keyed_state import Target
from jetray.protocol.api import group_api, state_api
from jetray.protocol.api.api_json import decode_request, require_empty
from jetray.protocol.api.state_api import (
    KeyValue,
    OutboxInfo,
    TargetRequest,
    TargetResponse,
    ValueRequest,
    ValuesPage,
    ValuesRequest,
)
from jetray.store.errors import Damaged
from jetray.wire.api_call import ApiCall, Permission, Retry
from jetray.wire.api_effects import reads_stream
from jetray.wire.gateway import ApiRequest


@dataclass
class StateCalls:
    """The handlers of `$JETRAY.GROUP.STATE.>` and `$JETRAY.GROUP.OUTBOX.>`."""

    context: LeaderContext
    commits: CommitHandler
    listings: ValueListings

    @ApiCall(
        "$JETRAY.GROUP.STATE.GET.<stream>.<consumer>",
        reads_stream,
        Retry.READ_ONLY,
        rate_limited=False,
        audited=False,
    )
    def get(self, request: ApiRequest) -> KeyValue | Continuation:
        return self._get(decode_request(request.body, ValueRequest).key)

    def _get(self, name: str) -> KeyValue | Continuation:
        if self.commits.values.over_turn_budget:
            return partial(self._get, name)
        if not name:
            raise state_api.NO_KEY()
        key = group_api.stored_key(unquote_to_bytes(name))
        try:
            value = self.commits.values.get(key)
        except Damaged as error:
            raise state_api.VALUE_UNREADABLE(error) from None
        if value is None:
            raise state_api.NO_VALUE(name)
        self.commits.values.count_sent(len(value.data))
        return key_value(self.context, key, value, keys_only=False)

    @ApiCall(
        "$JETRAY.GROUP.STATE.LIST.<stream>.<consumer>",
        reads_stream,
        Retry.READ_ONLY,
        rate_limited=False,
        audited=False,
    )
    def list_values(self, request: ApiRequest) -> ValuesPage | Continuation:
        return self._list(decode_request(request.body, ValuesRequest))

    def _list(self, request: ValuesRequest) -> ValuesPage | Continuation:
        if self.commits.values.over_turn_budget:
            return partial(self._list, request)
        self.commits.values.count_sent(limits.UNSENT_BYTES // 2)  # a page may be slow to make
        return self.listings.page(request)

    @ApiCall("$JETRAY.GROUP.OUTBOX.INFO.<stream>.<consumer>", reads_stream, Retry.READ_ONLY)
    def outbox(self, request: ApiRequest) -> OutboxInfo:
        require_empty(request.body)
        return self._outbox()

    @ApiCall("GROUP.OUTBOX.CLOSE", Permission.INTERNAL, Retry.READ_ONLY)
    def close(self, request: ApiRequest) -> OutboxInfo:
        """Take no more outputs for a while, so that the outbox can drain before a deletion."""
        until_ns = self.context.clock_ns + round(limits.OUTBOX_CLOSED_S * 1e9)
        self.context.propose(commands.CloseOutbox(until_ns))
        return self._outbox()

    @ApiCall("$JETRAY.GROUP.OUTBOX.RESUME.<stream>.<consumer>", reads_stream, Retry.NEVER)
    def resume(self, request: ApiRequest) -> TargetResponse:
        stream, sender = decode_request(request.body, TargetRequest).stream, self.commits.sender
        self._target(stream)
        if not sender.status(stream).is_blocked:
            raise state_api.TARGET_NOT_BLOCKED(stream)
        sender.resume(stream)
        return TargetResponse(len(self._target(stream).seqs))

    @ApiCall("$JETRAY.GROUP.OUTBOX.DROP.<stream>.<consumer>", reads_stream, Retry.NEVER)
    def drop(self, request: ApiRequest) -> TargetResponse:
        wanted = decode_request(request.body, TargetRequest)
        count = len(self._target(wanted.stream).seqs)
        if not wanted.first_only:
            self.commits.sender.drop_all(wanted.stream)
            return TargetResponse(count)
        if count:
            self.commits.sender.drop_first(wanted.stream)
        return TargetResponse(min(count, 1))

    def _target(self, stream: str) -> Target:
        target = self.context.state.keyed.targets.get(stream)
        if target is None:
            raise state_api.TARGET_NOT_FOUND(stream)
        return target

    def _outbox(self) -> OutboxInfo:
        return OutboxInfo(target_infos(self.context, self.commits))
