"""A consumer leader's calls to its stream's leader.

A call is repeated until it is answered or cancelled, so every one must be safe to repeat.
"""

from collections.abc import Callable

from msgspec import Struct

from jetray.consumer.limits import RETRY_S
from jetray.replica.machine import ReplicaContext
from jetray.wire.consumer_feed import LeaderReply, LeaderRequest, LeaderTask, LogPosition
from jetray.wire.envelope import Address


class _Call(Struct):
    request: LeaderRequest
    done: Callable[[LogPosition], None]
    retry_s: float


class StreamRpc:
    """Sends calls to the stream's leader, and retries them through the local stream replica."""

    def __init__(self, replica: ReplicaContext, local_stream: Address) -> None:
        self._replica = replica
        self._local_stream = local_stream
        self._leader = local_stream  # whoever answered last
        self._calls: dict[int, _Call] = {}
        self._number = replica.random.getrandbits(48)  # apart from those of earlier leaders

    def send(self, task: LeaderTask, done: Callable[[LogPosition], None]) -> int:
        """Start a call, and return its number. `done` gets the position at which it took effect."""
        self._number += 1
        errand = LeaderRequest(self._replica.address, self._number, task)
        self._calls[self._number] = _Call(errand, done, self._replica.now.mono_s + RETRY_S)
        self._replica.send_to_machine(self._leader, errand)
        return self._number

    def cancel(self, number: int) -> None:
        self._calls.pop(number, None)

    def on_reply(self, sender: Address, done: LeaderReply) -> None:
        finished = self._calls.pop(done.request_id, None)
        if finished is not None:
            self._leader = sender
            finished.done(done.position)

    def flush(self) -> None:
        """Resend the overdue calls. The local replica forwards them to the present leader."""
        replica, now_s = self._replica, self._replica.now.mono_s
        for each in self._calls.values():
            if now_s >= each.retry_s:
                self._leader, each.retry_s = self._local_stream, now_s + RETRY_S
                replica.send_to_machine(self._leader, each.request)
            replica.schedule_tick(each.retry_s)
