"""The API calls that any consumer's leader answers, each declared at its handler.

A handler runs once the consumer has caught up with its stream. It returns its `Result`, or a
`Continuation`, or raises `ApiError`. A message group's own calls are in `group_calls.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.activity import Activity
from jetray.consumer.api.backup import backup_state
from jetray.consumer.api.info import consumer_info
from jetray.consumer.api.replay_requests import queue_replays
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.delivery.push import PushSink
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.state.commands import Start
from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.api_json import decode_request, require_empty
from jetray.replica.step_down import step_down
from jetray.wire.api_bodies import QueueReplaysRequest, QueueReplaysResponse
from jetray.wire.api_call import ApiCall, Fields, Permission, Result, Retry
from jetray.wire.gateway import ApiRequest

Continuation = Callable[[], "Result | Continuation"]
"""The rest of a handler's work, which runs once the consumer has caught up again."""


@dataclass
class ConsumerCalls:
    """The handlers of the calls about one consumer."""

    context: LeaderContext
    session: StreamSession
    ack_handler: AckHandler
    sink: PullSink | PushSink
    activity: Activity

    @ApiCall("$JS.API.CONSUMER.INFO.<stream>.<consumer>", Permission.USER, Retry.READ_ONLY)
    def info(self, request: ApiRequest) -> Fields:
        require_empty(request.body)
        return self._info()

    @ApiCall("CONSUMER.BACKUP", Permission.INTERNAL, Retry.READ_ONLY)
    def backup(self, request: ApiRequest) -> Fields:
        config = self.context.config
        state = backup_state(self.context.state, config.max_deliver)
        return {"config": consumer_api.config_json(config), "state": state}

    @ApiCall("$JS.API.CONSUMER.RESET.<stream>.<consumer>", Permission.USER, Retry.NEVER)
    def reset(self, request: ApiRequest) -> Continuation:
        context, policy = self.context, self.context.config.deliver_policy
        seq = decode_request(request.body, consumer_api.ResetRequest).seq
        if not seq and context.config.has_state:
            raise errors.CONSUMER_INVALID_RESET(
                "a group with state needs a sequence, since each message that is delivered again"
                " takes effect again"
            )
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
        context.propose(Start(seq - 1))
        self.ack_handler.rebuild()
        self.activity.suspend_until_info()
        self.session.restart()
        return lambda: self._info() | {"reset_seq": seq}

    @ApiCall("$JS.API.CONSUMER.UNPIN.<stream>.<consumer>", Permission.USER, Retry.NEVER)
    def unpin(self, request: ApiRequest) -> Fields:
        group = decode_request(request.body, consumer_api.UnpinRequest).group
        if not group:
            raise errors.INVALID_JSON("consumer group not specified")
        if not consumer_api.is_valid_priority_group(group):
            raise errors.CONSUMER_INVALID_GROUP_NAME()
        if group not in self.context.config.priority_groups:
            raise errors.CONSUMER_UNKNOWN_PRIORITY_GROUP()
        if isinstance(self.sink, PullSink):
            self.sink.priority.unpin("admin")
        return {}

    @ApiCall("$JS.API.CONSUMER.LEADER.STEPDOWN.<stream>.<consumer>", Permission.USER, Retry.NEVER)
    def step_down(self, request: ApiRequest) -> Fields:
        step_down(self.context.replica, request.body)
        return {"success": True}

    @ApiCall("GROUP.REPLAY.QUEUE", Permission.INTERNAL, Retry.NEVER)
    def queue_replays(self, request: ApiRequest) -> QueueReplaysResponse:
        body = decode_request(request.body, QueueReplaysRequest)
        return queue_replays(self.context, self.session, self.ack_handler, body)

    def _info(self) -> Fields:
        self.activity.on_info()
        self.ack_handler.expire()  # which this turn would do anyway, but after the answer
        backlog = len(self.session.backlog.seqs)
        return consumer_info(self.context, self.sink, backlog, self.ack_handler)
