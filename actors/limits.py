"""The fixed bounds and timings of the actors.

None of these can be configured. Those that can are in `jetray.config.actor_limits`.
"""

MAX_OPEN_FILES = 2048  # of all the replicas in one actor, and at most half of its `ulimit -n`
DESCRIPTOR_SHORTAGE_S = 60.0  # an actor that has run out of descriptors keeps fewer files open
DESCRIPTOR_RETRY_S = 0.1  # between the tries of a sync that finds no descriptor
MAX_CONCURRENT_SYNCS = 64  # in one actor; the file system commits them together
BLOCKING_SYNC_S = 0.005  # a follower whose sync takes longer goes back to syncing in the background
BLOCKING_SYNC_PAUSE = 20  # for this many times as long as that sync took
JOB_THREADS = 2
FREE_BYTES_AGE_S = 1.0
RESERVE_STEP_BYTES = 4 << 10  # the least that a write takes from the node's reserve: one block
RESERVE_LEFT_FREE_BYTES = 256 << 10  # that refilling the reserve leaves for other writes
JOURNAL_SLACK_BYTES = 1 << 20  # a node's journal is rewritten at this much over twice its content

LOCK_RETRY_S = 0.02
OPEN_RETRY_S = 5.0  # after a replica's directory could not be made or opened
LOCK_WAIT_S = 5.0  # for the processes of a killed cluster to let go of its directory
REGISTER_RETRY_S = 0.05  # between an actor's tries to reach its node actor; it doubles
REGISTER_RETRY_MAX_S = 1.0
REGISTER_WAIT_S = 2.0  # for the actors that outlived a node actor to register with the next
AUTH_SYNC_WAIT_S = 3.0  # for other nodes to send any later auth config, before gateways start
LAUNCH_TIMEOUT_S = 300.0  # for a process to start, before another is asked for
CRASH_LOOP_UPTIME_S = 10.0  # an actor that dies sooner counts towards a crash loop
CRASH_LOOP_COUNT = 3  # after this many in a row, restarts of that kind of actor back off
CRASH_BACKOFF_MAX_S = 5.0
OPENS_PER_TURN = 4  # replicas that an actor opens in one turn of its loop
STATUS_TIMEOUT_S = 2.0  # for an actor to answer; twice that for a node
HOST_REPORT_TIMEOUT_S = 8.0  # for a node to measure its host; a gateway waits 10 s
LEADER_TRANSFER_TIMEOUT_S = 5.0  # for an actor's leaderships to move, before it stops anyway
STOP_TIMEOUT_S = 10.0  # for actors to end, after any lame-duck time
# How long a restarted replica waits for a new actor, since the last one started. Then it joins
SHARE_WAIT_S = 2.0  # an actor that has its share,
GUEST_WAIT_S = 10.0  # or one of another kind
MOVE_AFTER_S = 10.0  # in an actor, before a replica may move to another
MOVE_RETRY_S = 2.0  # after it could not; it doubles
MOVE_RETRY_MAX_S = 60.0
MOVES_AT_ONCE = 16  # on one node
MOVE_MAX_MESSAGES = 250_000  # a larger stream stays in its actor, since it is slow to open
MOVE_TIMEOUT_S = 2.0  # for all that a replica awaits before it closes; then it stays
MOVE_POLL_S = 0.005
ABSENCE_S = 30.0  # for a follower that has moved to answer, before its leader lets another move
UNEVEN_SHARE = 8  # an actor may have this fraction more replicas than the least loaded one
TICK_S = 1.0
# How long a core must have been idle for a spare to start. The lull between making a stream and
# loading it is shorter, and a start would then take half of a small machine from that load.
IDLE_WINDOW_S = 3.0

RESTART_PAUSE_S = 1.0  # before a node actor that has failed lets Ray restart it
OPEN_FILES_WANTED = 65_536  # where the system sets no bound

# A young collection then looks at no more than 30,000 objects, a few milliseconds' work, and a full
# one is three million allocations apart.
GC_THRESHOLDS = (10_000, 2, 100)

LOG_RESERVE_BYTES = 256 << 10  # of the node's reserve, that one process may spend on the log

# An actor measures its streams again before they could fill what room is left at this rate.
FILL_BYTES_PER_S = 2 << 30
MEASURE_MIN_S = 0.02
MEASURE_PAUSE = 50  # it also waits this many times as long as a measurement took
BUDGET_STEPS = 64  # a change of usage by this fraction of a limit is passed on at once
REPORTED_STREAMS = 256  # meta learns the sizes of so many of a node's largest streams
REPORTED_STREAM_BYTES = 1 << 20  # and of none that is smaller
FULL_LOG_S = 60.0  # between an actor's warnings that its node is full

FREE_DELAY_S = 0.1  # from the closing of a replica until it is freed
FREE_RETRY_S = 0.5  # if it is still in use then
FREE_PATIENCE_S = 2.0  # after this long it takes a full collection
FREE_BATCH_ITEMS = 256  # dropped at once from a large table
FREE_SLICE_BYTES = 4 << 20  # freed in one loop turn
FREE_OBJECT_BYTES = 512  # counted for each object, beside its size
FREE_YOUNG_OBJECTS = 20_000  # replicas with more objects than this take a full collection
TRIM_BYTES = 32 << 20  # once this much has been freed, it is given back to the system

# A process that has used less than this share of a core for this long gives back its free memory.
QUIET_CPU_SHARE = 0.02
QUIET_S = 5.0
QUIET_PAUSE = 500  # it then waits at least this many times as long as that took
QUIET_COLLECT_BLOCKS = 200_000  # with more allocations, a full collection would be a long turn

MAX_LOG_BYTES = 32 << 20  # at this size a node's log is rotated, replacing the one before
