"""The driver's timing and sizes."""

from msgspec import Struct, field

from jetray.raft import limits as raft_limits
from jetray.store import store as store_module

APPLY_BYTES = 1 << 20  # applied by one replica in one loop turn
APPLY_ENTRIES = 512
TURN_PASSES = 4  # how often one loop turn goes over replicas that keep making work
TURN_REPLICAS = 64  # flushed in one loop turn; the rest wait for the next
MAX_UNSENT_MESSAGES = 1024  # kept while a ballot is being saved; the oldest are dropped
REOPEN_ATTEMPTS = 5  # after so many disk errors in a row, a replica stops for good
PURGE_PAUSE_MAX_S = 3600.0  # the most that `purge_steady_bytes_per_s` holds up a purge's round
EXPIRY_PAUSE_MAX_S = 86400.0  # and one for expired messages alone
PURGE_BURST_S = 4 * PURGE_PAUSE_MAX_S  # purges may run this far ahead of that rate
CLOCK_DRIFT_S = 0.05  # a smaller change of a clock is not passed on to groups
CLOCK_TOLERANCE_S = 0.25  # clocks that are this close agree, and a smaller jump is followed at once
CLOCK_STEP_S = 1.0  # a larger difference is logged, and a larger change is a `ClockStep`
CLOCK_CHECK_S = 1.0  # between looks at a clock that has jumped
CLOCK_ROUND_TRIP_S = 0.5  # pulses that take longer are not used to compare clocks, if others come


class Limits(Struct, frozen=True):
    raft: raft_limits.Limits = raft_limits.Limits()
    store: store_module.Limits = store_module.Limits()
    memory_store: store_module.Limits = store_module.MEMORY_LIMITS
    idle_s: float = 1.0  # without a write, before the store lets go of its caches
    follower_apply_delay_s: float = field(
        name="catch_up_s", default=0.01
    )  # a follower with no readers applies entries this late, in bulk
    heartbeat_interval_s: float = field(
        name="pulse_s", default=0.4
    )  # between two actors that share a group
    heartbeat_fast_interval_s: float = field(
        name="pulse_soon_s", default=0.02
    )  # after a leadership has ended
    clock_hold_s: float = 60.0  # how long a jump of the wall clock must last to be followed
    clock_ahead_s: float = 60.0  # the most that removing a voter may move a group's time forward
    report_s: float = 1.0  # between reports to meta that it has not acted on
    drain_s: float = 0.01  # before a hand-over, for traffic already on its way
    drain_max_s: float = 0.25
    chunk_bytes: int = 1 << 20  # of a snapshot or a repair
    transfer_bytes_per_s: int = 64 << 20  # to one peer
    retry_s: float = 0.5  # before a chunk or a repair is asked for again
    snapshot_timeout_s: float = field(
        name="abandon_s", default=10.0
    )  # without progress, before a snapshot is given up
    scrub_s: float = 2.0  # between slices of checking cold data, in one actor
    scrub_bytes: int = 1 << 20
    erase_wait_s: float = 8.0  # for an erased message to leave the files, before the answer says so
    purge_s: float = 1.0  # before files with purged messages are rewritten; it doubles each round
    purge_max_s: float = 60.0  # up to this, and starts over after so long without one
    purge_bytes_per_s: int = 4 << 20  # copied by those rounds at most, on average
    purge_steady_bytes_per_s: int = 4 << 10  # and what they aim for while removals go on
