"""A consumer leader's answers to API requests.

A request is acted on once the consumer has caught up with its stream, and answered once all that
came before it has committed, here and in the stream.
"""

from functools import partial
from math import inf
from typing import Any, Protocol

from jetray.consumer.backup import backed_up
from jetray.consumer.syncs import Syncs
from jetray.consumer.tenure import Tenure
from jetray.protocol import errors
from jetray.protocol.api_json import decode_request, encode_response, is_empty_request
from jetray.protocol.consumer_api import (
    LARGEST_SEQ,
    ResetRequest,
    UnpinRequest,
    config_json,
    is_valid_priority_group,
)
from jetray.protocol.errors import ApiError
from jetray.protocol.group_api import NOT_A_GROUP
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Request, Response
from jetray.stream.step_down import step_down

Fields = dict[str, Any]


class Handler(Protocol):
    def __call__(self, body: bytes, /) -> "Fields | Handler":
        """The response's fields, or what gives them once the consumer has caught up again."""


class Controls(Protocol):
    def info(self) -> Fields: ...

    def reset(self, seq: int) -> None:
        """Start again from this sequence, and deliver nothing before the next `info`."""

    def unpin(self) -> None: ...


class Requests:
    def __init__(self, tenure: Tenure, syncs: Syncs, controls: Controls, timeout_s: float) -> None:
        self._tenure = tenure
        self._syncs = syncs
        self._controls = controls
        self._timeout_s = timeout_s
        self._open: dict[tuple[Address, int], float] = {}  # with when each must be over
        self.actions: dict[str, Handler] = {
            "CONSUMER.INFO": self._info,
            "CONSUMER.BACKUP": self._backup,
            "CONSUMER.RESET": self._reset,
            "CONSUMER.UNPIN": self._unpin,
        }

    def take(self, gateway: Address, request: Request) -> None:
        self._open[gateway, request.id] = self._tenure.port.now.mono_s + self._timeout_s
        if request.action == "CONSUMER.LEADER.STEPDOWN":
            self._act(gateway, request, self._step_down, at_once=True)
        else:
            self._after_sync(gateway, request, self.actions.get(request.action, _no_such_action))

    def resign(self) -> None:
        for gateway, number in self._open:
            self._tenure.port.answer(gateway, Response(number, None))
        self._open.clear()

    def _after_sync(self, gateway: Address, request: Request, handler: Handler) -> None:
        def resume(synced: bool) -> None:
            synced &= self._tenure.port.now.mono_s <= self._open.get((gateway, request.id), -inf)
            self._act(gateway, request, handler if synced else _unavailable, at_once=not synced)

        self._syncs.add(resume)

    def _act(self, gateway: Address, request: Request, handler: Handler, at_once: bool) -> None:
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
            self._tenure.outbox.receipts.calls.append(partial(self._tenure.port.read, answer))

    def _answer(self, gateway: Address, request: Request, body: bytes) -> None:
        if (gateway, request.id) in self._open:
            del self._open[gateway, request.id]
            self._tenure.port.answer(gateway, Response(request.id, body))

    def _info(self, body: bytes) -> Fields:
        if not is_empty_request(body):
            raise errors.REQUEST_NOT_EMPTY()
        return self._controls.info()

    def _backup(self, body: bytes) -> Fields:
        config, state = self._tenure.config, self._tenure.state
        return {"config": config_json(config), "state": backed_up(state, config.max_deliver)}

    def _reset(self, body: bytes) -> Handler:
        tenure, policy = self._tenure, self._tenure.config.deliver_policy
        seq = decode_request(body, ResetRequest).seq
        if not seq:
            seq = tenure.state.floor_seq + 1
        elif seq > LARGEST_SEQ:
            raise errors.CONSUMER_INVALID_RESET(f"sequence is above {LARGEST_SEQ}")
        elif seq < tenure.config.opt_start_seq:
            raise errors.CONSUMER_INVALID_RESET("below start seq")
        elif policy == "by_start_time" and seq < tenure.terms.start_seq:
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
        if group not in self._tenure.config.priority_groups:
            raise errors.CONSUMER_UNKNOWN_PRIORITY_GROUP()
        self._controls.unpin()
        return {}

    def _step_down(self, body: bytes) -> Fields:
        step_down(self._tenure.port, body)
        return {"success": True}


def _unavailable(body: bytes) -> Fields:
    raise errors.CLUSTER_UNAVAILABLE()


def _no_such_action(body: bytes) -> Fields:
    raise NOT_A_GROUP()
