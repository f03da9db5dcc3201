"""Tells whether Ray has room for a worker, and if not, which resource it lacks."""

import asyncio
import time
from collections.abc import Mapping
from math import inf

from jetray.actors.ray import compat
from jetray.workers.pools.limits import RESOURCES_FRESH_S

Resources = Mapping[str, float]

_ROUNDING = 1e-6


def lacking(needed: Resources, nodes: list[dict[str, float]]) -> str | None:
    """Name a resource that keeps a worker off the best of these nodes. None if it fits on one."""

    def short_on(node: Resources) -> list[str]:
        short = [name for name in needed if node.get(name, 0) < needed[name] - _ROUNDING]
        return sorted(short, key=lambda name: name == "CPU")  # a rarer resource says more

    fewest: list[str] = min(map(short_on, nodes or [{}]), key=len)
    return fewest[0] if fewest else None


class FreeResources:
    """A recent view of what is free on Ray's nodes, less what this pool has asked for since."""

    def __init__(self) -> None:
        self._nodes: list[dict[str, float]] = []
        self._read_s = -inf
        self._lock = asyncio.Lock()

    async def lacking(self, needed: Resources) -> str | None:
        async with self._lock:
            if time.monotonic() - self._read_s > RESOURCES_FRESH_S:
                self._nodes = await asyncio.to_thread(compat.free_resources)
                self._read_s = time.monotonic()
        return lacking(needed, self._nodes)

    async def claim(self, needed: Resources) -> str | None:
        """Count a new worker's resources as taken, or else name one that it lacks."""
        if not (short := await self.lacking(needed)) and self._nodes:
            node = next(each for each in self._nodes if not lacking(needed, [each]))
            node.update({name: node.get(name, 0) - amount for name, amount in needed.items()})
        return short
