"""Gives new messages to all the idle watchers in a stream's actor, in one loop turn.

Watchers that have the same filters and have come equally far share one search and one read. Each
gateway gets one envelope for all of them.
"""

from jetray.protocol.api.dead_letters import without_replay_header
from jetray.store.errors import Damaged
from jetray.stream.context import StreamContext
from jetray.stream.limits import (
    TURN_SESSIONS,
    TURN_WATCHER_BYTES,
    TURN_WATCHER_MESSAGES,
    WATCHER_BYTES,
    WATCHER_MESSAGES,
)
from jetray.stream.state.contents import total_size
from jetray.wire.bitmaps import between
from jetray.wire.watchers import NewMessages, Packets, Watcher

Filters = tuple[bytes, ...]


class FanOut:
    """One loop turn's direct deliveries. The stream must not change until `send`."""

    def __init__(self, stream: StreamContext) -> None:
        self._stream = stream
        self._found: dict[tuple[Filters, int], NewMessages | None] = {}
        self._packets: Packets = {}
        self._messages = 0
        self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        if len(self._found) >= TURN_SESSIONS:
            return True
        return self._messages >= TURN_WATCHER_MESSAGES or self._size_bytes >= TURN_WATCHER_BYTES

    def offer(
        self, watcher: Watcher, session: int, results: int, filters: Filters, searched: int
    ) -> bool:
        """Have a watcher deliver its matches above `searched`. Return whether it has."""
        key = filters, searched
        if key not in self._found:
            self._found[key] = self._find(filters, searched)
        new = self._found[key]
        if new is None or not watcher.deliver_directly(session, results, new, self._packets):
            return False
        self._messages += len(new.batch.seqs)
        self._size_bytes += new.size_bytes
        return True

    def send(self) -> None:
        for gateway, packet in self._packets.items():
            self._stream.replica.send_to_gateway(gateway, packet)

    def _find(self, filters: Filters, searched: int) -> NewMessages | None:
        """Read the matches above `searched`, unless they are none, too many, or slow to find."""
        contents = self._stream.contents
        last_seq = contents.last_seq
        if last_seq - searched > contents.slice_size and (
            not filters or contents.is_broad(filters)
        ):
            return None
        seqs = contents.select(filters, between(contents.live, searched, last_seq))
        if expired := contents.expired():
            seqs -= expired
        if not 0 < len(seqs) <= WATCHER_MESSAGES:
            return None
        try:
            batch = contents.messages.read(list(seqs), WATCHER_BYTES)
        except Damaged:
            return None
        if len(batch.seqs) < len(seqs):
            return None
        batch.headers = without_replay_header(batch.headers)
        size_bytes = sum(map(total_size, (batch.subjects, batch.headers, batch.payloads)))
        return NewMessages(self._stream.position, last_seq, seqs, batch, size_bytes)
