"""Asks origins to delete the consumers of removed sources, and repeats that until they confirm.

Only the leader keeps the removals, in memory. It does not give one up while another source of the
same origin waits for its first answer.
"""

from collections.abc import Callable

from msgspec import Struct

from jetray.protocol.api.stream_sources import StreamSource
from jetray.stream.context import StreamContext
from jetray.stream.limits import SOURCE_END_GIVE_UP_S, SOURCE_END_PAUSE_S
from jetray.wire.sources import SOURCE_WAIT_S, EndSource, SourceConsumer


class _Removal(Struct):
    source: StreamSource
    consumer: SourceConsumer
    began_s: float
    next_send_s: float = 0.0


class SourceConsumerRemovals:
    """Sends `EndSource` for each removed source, with growing pauses, for up to an hour."""

    def __init__(
        self,
        stream: StreamContext,
        send: Callable[[StreamSource, EndSource], None],
        starting: Callable[[str], bool],
    ) -> None:
        """`starting` says whether a source of an origin still waits for its first answer."""
        self._replica, self._state = stream.replica, stream.state
        self._send = send
        self._starting = starting
        self._removals: dict[str, _Removal] = {}  # by source

    def add(self, source: StreamSource, consumer: SourceConsumer) -> None:
        self._removals.setdefault(source.key, _Removal(source, consumer, self._replica.now.mono_s))

    def discard(self, key: str) -> None:
        self._removals.pop(key, None)

    def flush(self) -> None:
        if not self._removals:
            return
        now_s = self._replica.now.mono_s
        for key, removal in list(self._removals.items()):
            if removal.next_send_s <= now_s:
                source, waited_s = removal.source, now_s - removal.began_s
                replaced, cursor = self._starting(source.origin), self._state.cursors.get(key)
                self._send(source, EndSource(removal.consumer, key, cursor, replaced))
                pause_s = min(max(waited_s / 2, SOURCE_WAIT_S), SOURCE_END_PAUSE_S)
                removal.next_send_s = now_s + pause_s
                if waited_s > SOURCE_END_GIVE_UP_S and not replaced:
                    del self._removals[key]
            self._replica.schedule_tick(removal.next_send_s)
