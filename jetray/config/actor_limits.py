"""Limits, MAX_ACTORS_PER_KIND, _CORES, _Count."""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_ACTORS_PER_KIND = 256


_CORES = min(max(os.cpu_count() or 2, 2), 32)


_Count = Annotated[int, Meta(ge=1, le=MAX_ACTORS_PER_KIND)]


class Limits(Struct, frozen=True):
    """Per node."""

    gateways: _Count = 1
    stream_actors: _Count | Literal["auto"] = "auto"
    consumer_actors: _Count | Literal["auto"] = "auto"
    streams_per_actor: int = 16  # with more on average, the node's budget counts as spent
    consumers_per_actor: int = 1000
    spares: Annotated[int, Meta(ge=0, le=64)] | Literal["auto"] = "auto"
    spare_wait_s: float = 30.0  # for an idle core, before a used spare is replaced anyway
    spare_idle_s: float = 60.0  # before a spare beyond that number ends
    lame_duck_grace_s: float = 2.0  # between telling clients of a restart and closing any
    lame_duck_spread_s: float = 3.0  # over which they are then closed

    def budget(self, kind: str) -> int:
        """How many actors of a kind to run, on the machine that asks."""
        given, automatic = {
            "gateway": (self.gateways, 1),
            "meta": (1, 1),
            "stream": (self.stream_actors, _CORES),
            "consumer": (self.consumer_actors, _CORES),
            "spare": (self.spares, max(2, _CORES // 4)),
        }[kind]
        return given if isinstance(given, int) else automatic
