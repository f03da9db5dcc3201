"""The `actors` section of the configuration: how many actors a node runs."""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

from jetray.cgroups import usable_cores

MAX_ACTORS_PER_KIND = 256
_HOSTING_KINDS = ("stream", "consumer", "meta", "gateway")
MAX_HOSTING_ACTORS = len(_HOSTING_KINDS) * MAX_ACTORS_PER_KIND
_CORES = usable_cores()
_Count = Annotated[int, Meta(ge=1, le=MAX_ACTORS_PER_KIND)]


class Limits(Struct, frozen=True):
    """How many actors of each kind a node runs, and how it starts and stops them."""

    gateways: _Count = 1
    """How many gateway actors each node runs. Several share the node's client port, which needs
    Linux.
    """
    stream_actors: _Count | Literal["auto"] = "auto"
    """The most stream actors that a node runs. Past this number, or when no spare is ready,
    replicas share an actor. `auto` is the number of cores, from 2 to 32.
    """
    consumer_actors: _Count | Literal["auto"] = "auto"
    """The most consumer actors that a node runs. Past this number, or when no spare is ready,
    replicas share an actor. `auto` is the number of cores, from 2 to 32.
    """
    streams_per_actor: int = 16
    """A node is at capacity once it holds this many stream replicas for each stream actor that it
    may run.
    """
    consumers_per_actor: int = 1000
    """A node is at capacity once it holds this many consumer replicas for each consumer actor that
    it may run.
    """
    spares: Annotated[int, Meta(ge=0, le=64)] | Literal["auto"] = "auto"
    """How many idle actors a node keeps ready, for new replicas and to replace a dead actor. `auto`
    is a quarter of the cores, from 2 to 8. The nodes of one `jetray up` divide the cores for this.
    """
    spare_wait_s: float = 30.0
    """A used spare is replaced once a core has been idle for 3 s, or at the latest after this long.
    """
    spare_idle_s: float = 60.0
    """How long an idle actor beyond the number of `spares` lives before it is stopped."""
    lame_duck_grace_s: float = 2.0
    """How long a gateway waits between telling its clients of a restart and closing the first of
    them.
    """
    lame_duck_spread_s: float = 3.0
    """The time over which a stopping gateway spreads the closing of its clients."""

    @property
    def hosting_actors(self) -> int:
        """The most actors of a node that may host replicas.

        It counts all the machine's cores, so that the actors agree even if a CPU quota changes.
        """
        return sum(self.budget(kind, os.cpu_count() or _CORES) for kind in _HOSTING_KINDS)

    def budget(self, kind: str, cores: int = _CORES) -> int:
        """Return how many actors of a kind to run, with `auto` resolved for so many cores."""
        cores = min(max(cores, 2), 32)
        given, automatic = {
            "gateway": (self.gateways, 1),
            "meta": (1, 1),
            "stream": (self.stream_actors, cores),
            "consumer": (self.consumer_actors, cores),
            "spare": (self.spares, max(2, cores // 4)),
        }[kind]
        return given if isinstance(given, int) else automatic
