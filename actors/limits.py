"""How many actors a node runs, and the shells' bounds and timing."""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

OPEN_FILES = 2048  # of all the replicas in one actor
SYNCS_AT_ONCE = 64  # in one actor; the file system commits them together
JOB_THREADS = 2
FREE_BYTES_AGE_S = 1.0
JOURNAL_SLACK_BYTES = 1 << 20  # a node's journal is rewritten at this much over twice its content

LOCK_RETRY_S = 0.02
OPEN_RETRY_S = 5.0  # after a replica's directory could not be made or opened
LOCK_WAIT_S = 5.0  # for the processes of a killed cluster to let go of its directory
ATTACH_RETRY_S = 0.05  # between an actor's tries to reach its node actor; it doubles
ATTACH_RETRY_MAX_S = 1.0
ADOPT_S = 2.0  # for the actors that outlived a node actor to report to the next
LOGINS_WAIT_S = 3.0  # for other nodes to say whether they have later logins, before gateways start
LAUNCH_S = 60.0  # for a process to start, before another is asked for
YOUNG_S = 10.0  # an actor that dies sooner counts towards a crash loop
CRASH_LOOP = 3  # so many of those in a row, and restarts of that kind are spaced out
CRASH_PAUSE_MAX_S = 5.0
OPENS_PER_TURN = 4
STATUS_S = 2.0  # for an actor to answer; twice that for a node
HAND_OVER_S = 5.0  # for an actor's leaderships to move, before it stops anyway
STOP_S = 10.0  # for actors to end, after any lame-duck time
SPREAD_S = 2.0  # for new actors to start, before restarted replicas crowd into those there are
TICK_S = 1.0
# How long a core must have been idle for a spare to start. The lull between making a stream and
# loading it is shorter, and a start would then take half of a small machine from that load.
IDLE_WINDOW_S = 3.0

RESTART_PAUSE_S = 1.0  # before a node actor that has failed lets Ray restart it
OPEN_FILES_WANTED = 65_536  # where the system sets no bound

# A young collection then looks at no more than 30,000 objects, a few milliseconds' work, and a full
# one is three million allocations apart.
GC_THRESHOLDS = (10_000, 2, 100)

LOG_BYTES = 32 << 20  # at this size a node's log is set aside, replacing the one before

MOST_OF_A_KIND = 256
_CORES = min(max(os.cpu_count() or 2, 2), 32)
_Count = Annotated[int, Meta(ge=1, le=MOST_OF_A_KIND)]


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
