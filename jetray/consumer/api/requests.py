"""A consumer leader's answers to API requests.

A request is acted on once the consumer has caught up with its stream, and answered once all that
came before it has committed, here and in the stream.
"""

from functools import partial
from math import inf
from typing import Any, Protocol

from jetray.consumer.api.backup import backup_state
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.read_barrier import ReadBarrier
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_request, encode_response, is_empty_request
from jetray.protocol.api.consumer_api import (
    LARGEST_SEQ,
    ResetRequest,
    UnpinRequest,
    config_json,
    is_valid_priority_group,
)
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import NOT_A_GROUP
from jetray.replica.step_down import step_down
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse

Fields = dict[str, Any]


class Handler(Protocol):
    def __call__(self, body: bytes, /) -> "Fields | Handler":
        """The response's fields, or what gives them once the consumer has caught up again."""


class ConsumerControls(Protocol):
    def info(self) -> Fields: ...

    def reset(self, seq: int) -> None:
        """Start again from this sequence, and deliver nothing before the next `info`."""

    def unpin(self) -> None: ...


class ConsumerRequests:
    def __init__(
        self,
        context: LeaderContext,
        barrier: ReadBarrier,
        controls: ConsumerControls,
        timeout_s: float,
    ) -> None:
        self._context = context
        self._barrier = barrier
        self._controls = controls
        self._timeout_s = timeout_s
        self._open: dict[tuple[Address, int], float] = {}  # with when each must be over
        self.actions: dict[str, Handler] = {
            "CONSUMER.INFO": self._info,
            "CONSUMER.BACKUP": self._backup,
            "CONSUMER.RESET": self._reset,
            "CONSUMER.UNPIN": self._unpin,
        }

    def handle(self, gateway: Address, request: ApiRequest) -> None:
        self._open[gateway, request.id] = self._context.replica.now.mono_s + self._timeout_s
        if request.action == "CONSUMER.LEADER.STEPDOWN":
            self._act(gateway, request, self._step_down, at_once=True)
        else:
            self._after_sync(gateway, request, self.actions.get(request.action, _no_such_action))

    def resign(self) -> None:
        for gateway, number in self._open:
            self._context.replica.send_to_gateway(gateway, ApiResponse(number, None))
        self._open.clear()

    def _after_sync(self, gateway: Address, request: ApiRequest, handler: Handler) -> None:
        def resume(synced: bool) -> None:
            synced &= self._context.replica.now.mono_s <= self._open.get(
                (gateway, request.id), -inf
            )
            self._act(gateway, request, handler if synced else _unavailable, at_once=not synced)

        self._barrier.wait(resume)

    def _act(self, gateway: Address, request: ApiRequest, handler: Handler, at_once: bool) -> None:
        kind = f"{request.action.lower().replace('.', '_')}_response"
        try:
            result = handler(request.body)
        except ApiError as error:
            self._answer(gateway, request, error.response(kind))
            return
        if callable(result):
            self._after_sync(gateway, request, result)
            return
        answer = partial(self._answer, gateway, request, encode_response(kind, result))
        if at_once:
            answer()
        else:
            self._context.outbox.confirmations.callbacks.append(
                partial(self._context.replica.read_index, answer)
            )

    def _answer(self, gateway: Address, request: ApiRequest, body: bytes) -> None:
        if (gateway, request.id) in self._open:
            del self._open[gateway, request.id]
            self._context.replica.send_to_gateway(gateway, ApiResponse(request.id, body))

    def _info(self, body: bytes) -> Fields:
        if not is_empty_request(body):
            raise errors.REQUEST_NOT_EMPTY()
        return self._controls.info()

    def _backup(self, body: bytes) -> Fields:
        config, state = self._context.config, self._context.state
        return {"config": config_json(config), "state": backup_state(state, config.max_deliver)}

    def _reset(self, body: bytes) -> Handler:
        context, policy = self._context, self._context.config.deliver_policy
        seq = decode_request(body, ResetRequest).seq
        if not seq:
            seq = context.state.ack_floor_seq + 1
        elif seq > LARGEST_SEQ:
            raise errors.CONSUMER_INVALID_RESET(f"sequence is above {LARGEST_SEQ}")
        elif seq < context.config.opt_start_seq:
            raise errors.CONSUMER_INVALID_RESET("below start seq")
        elif policy == "by_start_time" and seq < context.definition.start_seq:
            raise errors.CONSUMER_INVALID_RESET("below start time")
        elif policy not in ("all", "by_start_sequence", "by_start_time"):
            raise errors.CONSUMER_INVALID_RESET("not allowed")
        self._controls.reset(seq)
        return lambda _: self._controls.info() | {"reset_seq": seq}

    def _unpin(self, body: bytes) -> Fields:
        group = decode_request(body, UnpinRequest).group
        if not group:
            raise errors.INVALID_JSON("consumer group not specified")
        if not is_valid_priority_group(group):
            raise errors.CONSUMER_INVALID_GROUP_NAME()
        if group not in self._context.config.priority_groups:
            raise errors.CONSUMER_UNKNOWN_PRIORITY_GROUP()
        self._controls.unpin()
        return {}

    def _step_down(self, body: bytes) -> Fields:
        step_down(self._context.replica, body)
        return {"success": True}


def _unavailable(body: bytes) -> Fields:
    raise errors.CLUSTER_UNAVAILABLE()


def _no_such_action(body: bytes) -> Fields:
    raise NOT_A_GROUP()
