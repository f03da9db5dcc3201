"""The fixed timings and bounds of the host agent and the supervisor."""

POLL_S = 2.0  # between the supervisor's looks at the cluster
PROBE_TIMEOUT_S = 2.0  # for a raylet's port to answer
HOST_TASK_TIMEOUT_S = 60.0  # for a task on a host
RAY_START_TIMEOUT_S = 180.0
RAY_START_TRIES = 3  # it gives up on a machine that is starved of CPU
SOCKET_PATH_BYTES = 107
RAY_TOKEN_CHARACTERS = 32  # at least; guesses can be tried offline against a certificate

SSH_CONNECT_TIMEOUT_S = 10
SSH_COMMAND_TIMEOUT_S = 90  # for one of jetray's own short commands
SETUP_COMMAND_TIMEOUT_S = 1800  # for each setup or start command of the cluster's YAML
HOST_RETRY_S = 15.0  # before the autoscaler tries a host again
SETUP_RETRY_MAX_S = 600.0  # the pause after a failed setup doubles, up to this
HOST_AWAY_S = 60.0  # before a spare is started beside a storage host that is not in Ray
HOST_GIVE_UP_S = 900.0  # before a host that holds no node, and will not start, is let go
REJOIN_WAIT_S = 180.0  # for the cluster to be able to spare a node, whose host has a new head
