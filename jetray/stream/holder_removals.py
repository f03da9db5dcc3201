"""Asks origins to delete the consumers of removed sources, again and again until they have."""

from collections.abc import Callable

from msgspec import Struct

from jetray.protocol.stream_sources import StreamSource
from jetray.replica.machine import Port
from jetray.stream.copy_letters import CopyEnd, Holder
from jetray.stream.limits import COPY_END_GIVE_UP_S, COPY_END_PAUSE_S, COPY_WAIT_S
from jetray.stream.state import State


class _Removal(Struct):
    source: StreamSource
    holder: Holder
    began_s: float
    ask_s: float = 0.0


class HolderRemovals:
    def __init__(
        self,
        port: Port,
        state: State,
        send: Callable[[StreamSource, CopyEnd], None],
        starting: Callable[[str], bool],
    ) -> None:
        """`starting` tells whether a source of an origin still waits for its first answer."""
        self._port = port
        self._state = state
        self._send = send
        self._starting = starting
        self._removals: dict[str, _Removal] = {}  # by source

    def add(self, source: StreamSource, holder: Holder) -> None:
        self._removals.setdefault(source.key, _Removal(source, holder, self._port.now.mono_s))

    def discard(self, key: str) -> None:
        self._removals.pop(key, None)

    def flush(self) -> None:
        if not self._removals:
            return
        now_s = self._port.now.mono_s
        for key, removal in list(self._removals.items()):
            if removal.ask_s <= now_s:
                source, waited_s = removal.source, now_s - removal.began_s
                replaced = self._starting(source.origin)
                self._send(
                    source, CopyEnd(removal.holder, key, self._state.places.get(key), replaced)
                )
                removal.ask_s = now_s + min(max(waited_s / 2, COPY_WAIT_S), COPY_END_PAUSE_S)
                if waited_s > COPY_END_GIVE_UP_S and not replaced:
                    del self._removals[key]
            self._port.wake(removal.ask_s)
