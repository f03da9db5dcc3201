"""Letters for boxes that are not in the directory, kept for a moment.

A new replica writes to its peers before the news of them has come round.
"""

import asyncio
from collections.abc import Callable

from jetray.link.limits import LETTER_OVERHEAD_BYTES, Limits
from jetray.protocol.letters import Address, Letter


class _Pile:
    def __init__(self, timer: asyncio.TimerHandle) -> None:
        self.timer = timer
        self.letters: list[tuple[Letter, bool]] = []
        self.size_bytes = 0
        self.full = False  # once one is dropped so are the rest, which leaves no gap


class Held:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._piles: dict[Address, _Pile] = {}
        self._size_bytes = 0

    def add(self, letter: Letter, urgent: bool) -> None:
        size_bytes = len(letter.data) + LETTER_OVERHEAD_BYTES
        fits = self._size_bytes + size_bytes <= self._limits.hold_bytes
        pile = self._piles.get(letter.to)
        if pile is None:
            if not fits:
                return
            loop = asyncio.get_running_loop()
            timer = loop.call_later(self._limits.hold_s, self._take, letter.to)
            pile = self._piles[letter.to] = _Pile(timer)
        pile.full |= not fits
        if not pile.full:
            pile.letters.append((letter, urgent))
            pile.size_bytes += size_bytes
            self._size_bytes += size_bytes

    def release(self, locate: Callable[[Address], Address | None]) -> list[tuple[Letter, bool]]:
        """Give up the letters whose boxes can now be found, each with its urgency."""
        found = [address for address in self._piles if locate(address)]
        return [each for address in found for each in self._take(address)]

    def clear(self) -> None:
        for address in list(self._piles):
            self._take(address)

    def _take(self, address: Address) -> list[tuple[Letter, bool]]:
        pile = self._piles.pop(address)
        pile.timer.cancel()
        self._size_bytes -= pile.size_bytes
        return pile.letters
