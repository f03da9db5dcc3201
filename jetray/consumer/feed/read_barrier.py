"""Makes a consumer's reads linearizable with the writes to its stream.

A waiter passes only once the backlog reflects all that the stream had committed when it began to
wait.
"""

from collections import deque
from collections.abc import Callable

from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.feed.stream_rpc import StreamRpc
from jetray.consumer.limits import BARRIER_WAITERS
from jetray.wire.consumer_feed import GetReadIndex, LogPosition

Waiter = Callable[[bool], None]  # its argument is whether the wait succeeded


class ReadBarrier:
    """Gets the stream's read index, and calls waiters once the session has reached it.

    One request is outstanding at a time, and covers all who were waiting when it was sent.
    """

    def __init__(self, context: LeaderContext, rpc: StreamRpc, session: StreamSession) -> None:
        self._replica = context.replica
        self._timeout_s = context.limits.read_index_timeout_s
        self._rpc = rpc
        self._session = session
        self._waiters: deque[tuple[float, Waiter]] = deque()  # each with its deadline
        self._covered = 0  # how many of the first waiters the outstanding request is for
        self._call = 0
        self._position: LogPosition | None = None  # the read index, once the stream has given it

    def wait(self, waiter: Waiter) -> None:
        """Call `waiter` with True when it may read, or with False after a timeout or overload."""
        if len(self._waiters) >= BARRIER_WAITERS:
            waiter(False)
        else:
            self._waiters.append((self._replica.now.mono_s + self._timeout_s, waiter))

    def flush(self) -> None:
        waiters, session = self._waiters, self._session
        if not waiters:
            return
        while self._covered and self._position and session.has_reached(self._position):
            self._covered -= 1
            waiters.popleft()[1](True)
        while waiters and waiters[0][0] <= self._replica.now.mono_s:
            self._covered = max(self._covered - 1, 0)
            waiters.popleft()[1](False)
        if not self._covered:
            self._rpc.cancel(self._call)
            self._position, self._covered = None, len(waiters)
            if waiters:
                self._call = self._rpc.send(GetReadIndex(), self._on_read_index)
        if waiters:
            self._replica.schedule_tick(waiters[0][0])

    def _on_read_index(self, position: LogPosition) -> None:
        self._position = position
        self._session.catch_up_to(position)
