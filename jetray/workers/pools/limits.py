"""The bounds and intervals of pools. docs/reference/limits.md lists those that users meet."""

# The copy of the working directory.
CODE_BYTES = 100 << 20
CODE_ENTRIES = 100_000  # files and folders that are looked at

# Ray sends a call or a result of under 100 kB directly, and not through its object store.
CHUNK_BYTES = 80_000
REPORT_S = 0.5  # the longest that a worker takes to answer a poll
OUTPUT_DELAY_S = 0.1  # for which a worker gathers output

# A worker's output.
UNREAD_OUTPUT_BYTES = 16 << 20  # on its machine; more is dropped
LAST_OUTPUT_BYTES = 64_000  # kept of what is dropped, and fetched after it has died
LAST_OUTPUT_TIMEOUT_S = 30.0
LINE_CHARACTERS = 16_000
SHORTEST_SECRET = 6  # characters; hiding shorter values would garble ordinary text
ENDED_WORKERS_WITH_LOGS = 20  # of one pool on one machine, whose log files Ray keeps

WORKER_NICENESS = 5  # so that busy handlers leave a broker on the same machine its share

# How long a worker that Ray had room for may take to get a process, before it counts as waiting.
PLACEMENT_S = 15.0
PLACEMENT_WITH_INSTALL_S = 600.0  # Ray's own limit for setting up a `runtime_env`
RESOURCES_FRESH_S = 1.0
INHERITED_ANSWER_S = 30.0  # for a worker of an earlier controller, before it is killed
METRICS_IDLE_S = 75.0  # before a scraper's connection is closed

# Deployed pools.
NAME_CHARACTERS = 64
LOG_BYTES = 10 << 20  # in each of a pool's two log files
STEP_S = 0.25
RETRY_S = 2.0  # before a pool that has failed is started again; it doubles if workers had started
MAX_RETRY_S = 60.0
UNPLACED_S = 3.0  # for which a new version's first worker waits, before anything is done about it
SUSPEND_S = 10.0  # for which `jetray up` waits for the work in hand, when it stops
METRICS_PORTS = range(9464, 9564)
YOUNG_OBJECTS = 10_000  # that a worker makes between two runs of the cycle collector
