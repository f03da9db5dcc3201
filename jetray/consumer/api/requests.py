"""Runs the API requests that reach a consumer's leader, and sends their responses.

A request is acted on once the consumer has caught up with its stream, and answered once all that
came before it has committed, here and in the stream.
"""

from functools import partial
from typing import Any

from msgspec import Struct

from jetray.consumer.api.calls import ConsumerCalls, Continuation
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.read_barrier import ReadBarrier
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import NOT_A_GROUP
from jetray.protocol.api.state_api import NO_STATE, NO_VALUE
from jetray.wire.api_call import UNKNOWN_CALL, ApiCall, Result, bound_calls
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse

# Only a message group has more calls than other consumers, and only one with state has them all.
_STATE_ONLY = UNKNOWN_CALL.with_handler(lambda request: NO_STATE())
_GROUP_ONLY = UNKNOWN_CALL.with_handler(lambda request: NOT_A_GROUP())


class _OpenRequest(Struct, eq=False):
    gateway: Address
    id: int
    call: ApiCall
    deadline_s: float


class ConsumerRequests:
    """Routes each request to its declared handler. Each gets exactly one response."""

    def __init__(self, context: LeaderContext, barrier: ReadBarrier) -> None:
        self._context = context
        self._replica = context.replica
        self._barrier = barrier
        self._calls: dict[str, ApiCall] = {}  # by action
        self._open: dict[_OpenRequest, None] = {}  # a set that keeps its order

    def add_calls(self, handlers: object) -> None:
        self._calls |= bound_calls(handlers)

    def handle(self, gateway: Address, request: ApiRequest) -> None:
        absent = _STATE_ONLY if self._context.config.group_key else _GROUP_ONLY
        call = self._calls.get(request.action, absent)
        deadline_s = self._context.now_s + 2 * self._context.limits.read_index_timeout_s
        pending = _OpenRequest(gateway, request.id, call, deadline_s)
        self._open[pending] = None
        work = partial(call.handler, request)
        if call.action == ConsumerCalls.step_down.action:  # it must work without the stream
            self._respond(pending, _result_of(work))
        else:
            self._barrier.wait(partial(self._on_barrier, pending, work))

    def resign(self) -> None:
        """Tell the gateways to send the open requests to the next leader."""
        for pending in self._open:
            self._replica.send_to_gateway(pending.gateway, ApiResponse(pending.id, None))
        self._open.clear()

    def _on_barrier(self, pending: _OpenRequest, work: Continuation, caught_up: bool) -> None:
        in_time = pending in self._open and self._replica.now.mono_s <= pending.deadline_s
        result = _result_of(work) if caught_up and in_time else errors.CLUSTER_UNAVAILABLE()
        if callable(result):
            self._barrier.wait(partial(self._on_barrier, pending, result))
        elif isinstance(result, ApiError) and result.body.err_code != NO_VALUE.err_code:
            self._respond(pending, result)
        else:  # that a key has no value is a read too, and may rest on an uncommitted deletion
            self._respond_once_committed(pending, pending.call.encode(result))

    def _respond_once_committed(self, pending: _OpenRequest, body: bytes) -> None:
        """Wait until the stream has applied earlier acks, and then confirm the leadership."""

        def on_acks_applied() -> None:
            self._replica.read_index(lambda: self._respond(pending, body))

        self._context.outbox.confirmations.add_callback(on_acks_applied)

    def _respond(self, pending: _OpenRequest, result: Result) -> None:
        if pending in self._open:
            del self._open[pending]
            response = ApiResponse(pending.id, pending.call.encode(result))
            self._replica.send_to_gateway(pending.gateway, response)


def _result_of(work: Continuation) -> Any:
    try:
        return work()
    except ApiError as error:
        return error
