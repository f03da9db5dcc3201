"""The API calls that any consumer's leader answers, each declared at its handler.

A handler runs once the consumer has caught up with its stream. It returns its `Result`, or a
`Continuation`, or raises `ApiError`. A message group's own calls are in `group_requests.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from jetray.consumer.api.backup import backup_state
from jetray.consumer.context import LeaderContext
from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.api_json import decode_request, require_empty
from jetray.replica.step_down import step_down
from jetray.wire.api_bodies import QueueReplaysRequest, QueueReplaysResponse
from jetray.wire.api_call import ApiCall, Fields, Permission, Result, Retry
from jetray.wire.gateway import ApiRequest

Continuation = Callable[[], "Result | Continuation"]
"""The rest of a handler's work, which runs once the consumer has caught up again."""


class ConsumerControls(Protocol):
    """What the calls need of the consumer's leader."""

    def info(self) -> Fields: ...

    def reset(self, seq: int) -> None:
        """Start again from this sequence, and deliver nothing before the next `info`."""

    def unpin(self) -> None: ...

    def queue_replays(self, request: QueueReplaysRequest) -> QueueReplaysResponse: ...


@dataclass
class ConsumerCalls:
    """The handlers of the calls about one consumer."""

    context: LeaderContext
    controls: ConsumerControls

    @ApiCall("$JS.API.CONSUMER.INFO.<stream>.<consumer>", Permission.SUBJECT, Retry.READ_ONLY)
    def info(self, request: ApiRequest) -> Fields:
        require_empty(request.body)
        return self.controls.info()

    @ApiCall("CONSUMER.BACKUP", Permission.INTERNAL, Retry.NEVER)
    def backup(self, request: ApiRequest) -> Fields:
        config = self.context.config
        state = backup_state(self.context.state, config.max_deliver)
        return {"config": consumer_api.config_json(config), "state": state}

    @ApiCall("$JS.API.CONSUMER.RESET.<stream>.<consumer>", Permission.SUBJECT, Retry.NEVER)
    def reset(self, request: ApiRequest) -> Continuation:
        context, policy = self.context, self.context.config.deliver_policy
        seq = decode_request(request.body, consumer_api.ResetRequest).seq
        if not seq:
            seq = context.state.ack_floor_seq + 1
        elif seq > consumer_api.LARGEST_SEQ:
            raise errors.CONSUMER_INVALID_RESET(f"sequence is above {consumer_api.LARGEST_SEQ}")
        elif seq < context.config.opt_start_seq:
            raise errors.CONSUMER_INVALID_RESET("below start seq")
        elif policy == "by_start_time" and seq < context.definition.start_seq:
            raise errors.CONSUMER_INVALID_RESET("below start time")
        elif policy not in ("all", "by_start_sequence", "by_start_time"):
            raise errors.CONSUMER_INVALID_RESET("not allowed")
        self.controls.reset(seq)
        return lambda: self.controls.info() | {"reset_seq": seq}

    @ApiCall("$JS.API.CONSUMER.UNPIN.<stream>.<consumer>", Permission.SUBJECT, Retry.NEVER)
    def unpin(self, request: ApiRequest) -> Fields:
        group = decode_request(request.body, consumer_api.UnpinRequest).group
        if not group:
            raise errors.INVALID_JSON("consumer group not specified")
        if not consumer_api.is_valid_priority_group(group):
            raise errors.CONSUMER_INVALID_GROUP_NAME()
        if group not in self.context.config.priority_groups:
            raise errors.CONSUMER_UNKNOWN_PRIORITY_GROUP()
        self.controls.unpin()
        return {}

    @ApiCall(
        "$JS.API.CONSUMER.LEADER.STEPDOWN.<stream>.<consumer>", Permission.SUBJECT, Retry.NEVER
    )
    def step_down(self, request: ApiRequest) -> Fields:
        step_down(self.context.replica, request.body)
        return {"success": True}

    @ApiCall("GROUP.REPLAY.QUEUE", Permission.INTERNAL, Retry.NEVER)
    def queue_replays(self, request: ApiRequest) -> QueueReplaysResponse:
        return self.controls.queue_replays(decode_request(request.body, QueueReplaysRequest))
