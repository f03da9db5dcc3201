"""The driver's timing and sizes."""

from msgspec import Struct

from jetray.raft import limits as raft_limits
from jetray.store import store as store_module

APPLY_BYTES = 1 << 20  # applied by one replica in one loop turn
APPLY_ENTRIES = 512
TURN_PASSES = 4  # how often one loop turn goes over replicas that keep making work
TURN_REPLICAS = 64  # flushed in one loop turn; the rest wait for the next
HELD_MESSAGES = 1024  # kept while a ballot is being saved; the oldest are dropped
REOPEN_ATTEMPTS = 5  # after so many disk errors in a row, a replica stops for good


class Limits(Struct, frozen=True):
    raft: raft_limits.Limits = raft_limits.Limits()
    store: store_module.Limits = store_module.Limits()
    memory_store: store_module.Limits = store_module.MEMORY_LIMITS
    idle_s: float = 1.0  # without a write, before the store lets go of its caches
    catch_up_s: float = 0.01  # a follower with no readers applies entries this late, in bulk
    pulse_s: float = 0.4  # between two actors that share a group
    pulse_soon_s: float = 0.02  # after a leadership has ended
    report_s: float = 1.0  # between reports to meta that it has not acted on
    drain_s: float = 0.01  # before a hand-over, for traffic already on its way
    drain_max_s: float = 0.25
    chunk_bytes: int = 1 << 20  # of a snapshot or a repair
    transfer_bytes_per_s: int = 64 << 20  # to one peer
    retry_s: float = 0.5  # before a chunk or a repair is asked for again
    abandon_s: float = 10.0  # without progress, before a snapshot is given up
    scrub_s: float = 2.0  # between slices of checking cold data, in one actor
    scrub_bytes: int = 1 << 20
