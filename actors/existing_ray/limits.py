"""The fixed timings and bounds of `jetray deploy` and its supervisor."""

CONNECT_WAIT_S = 15.0  # for Ray's head to listen, if it is starting
REPORT_TIMEOUT_S = 10.0  # for the supervisor to answer
UNDEPLOY_REPORT_WAIT_S = 30.0  # for a supervisor that is starting, before undeploy does without it
ACCESS_TIMEOUT_S = 60.0  # for a command to join Ray, and ask the supervisor where the nodes are
KILL_WAIT_S = 60.0  # for Ray to have ended jetray's actors
HOSTS_AT_ONCE = 16
