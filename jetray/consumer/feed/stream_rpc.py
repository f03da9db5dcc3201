"""A consumer leader's calls to its stream's leader.

A call is repeated until it is answered or cancelled, so every one must be safe to repeat.
"""

from collections.abc import Callable

from msgspec import Struct

from jetray.consumer.context import LeaderContext
from jetray.consumer.limits import RETRY_S
from jetray.wire.consumer_feed import LeaderReply, LeaderRequest, LeaderTask, LogPosition
from jetray.wire.envelope import Address


class _Call(Struct):
    request: LeaderRequest
    done: Callable[[LogPosition], None]
    retry_s: float


class StreamRpc:
    """Sends calls to the stream's leader, and retries them through the local stream replica."""

    def __init__(self, context: LeaderContext) -> None:
        self._replica = context.replica
        self._local_stream = context.local_stream
        self._leader = context.local_stream  # whichever replica answered last
        self._calls: dict[int, _Call] = {}
        self._last_id = context.replica.random.getrandbits(48)  # unlike an earlier leader's ids

    def send(self, task: LeaderTask, done: Callable[[LogPosition], None]) -> int:
        """Start a call, and return its id. `done` gets the position at which it took effect."""
        self._last_id += 1
        request = LeaderRequest(self._replica.address, self._last_id, task)
        self._calls[self._last_id] = _Call(request, done, self._replica.now.mono_s + RETRY_S)
        self._replica.send_to_machine(self._leader, request)
        return self._last_id

    def cancel(self, call: int) -> None:
        self._calls.pop(call, None)

    def on_reply(self, sender: Address, reply: LeaderReply) -> None:
        if call := self._calls.pop(reply.request_id, None):
            self._leader = sender
            call.done(reply.position)

    def flush(self) -> None:
        """Resend the overdue calls. The local replica forwards them to the present leader."""
        replica, now_s = self._replica, self._replica.now.mono_s
        for call in self._calls.values():
            if now_s >= call.retry_s:
                self._leader, call.retry_s = self._local_stream, now_s + RETRY_S
                replica.send_to_machine(self._leader, call.request)
            replica.schedule_tick(call.retry_s)
