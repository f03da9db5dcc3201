"""The fixed timings and bounds of the host agent and the supervisor."""

POLL_S = 2.0  # between the supervisor's looks at the cluster
PROBE_TIMEOUT_S = 2.0  # for a raylet's port to answer
HOST_TASK_TIMEOUT_S = 60.0  # for a task on a host
RAY_START_TIMEOUT_S = 180.0
RAY_START_TRIES = 3  # it gives up on a machine that is starved of CPU
SOCKET_PATH_BYTES = 107
RAY_TOKEN_CHARACTERS = 32  # at least; guesses can be tried offline against a certificate
