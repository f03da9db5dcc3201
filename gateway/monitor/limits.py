"""Bounds on what monitoring may cost."""

CONNZ_PAGE = 1024  # connections in one answer
CONNZ_SUBSCRIPTIONS = 10_000  # listed in one answer
SYS_REQUESTS_IN_FLIGHT = 64  # `$SYS` requests that one gateway works on; others go unanswered
INFO_CACHE_S = 1.0  # how long a fetched stream or consumer info is reused
META_TIMEOUT_S = 0.25  # for meta's leader to describe its group
STATUS_TIMEOUT_S = 5.0  # for the node actor to hear from every node

# The most of each that the monitoring page lists.
PAGE_STREAMS = 100
PAGE_CONSUMERS = 200
PAGE_KEYS = 10  # of one message group
PAGE_MEMBERS = 50

HTTP_REQUESTS_IN_FLIGHT = 32
HTTP_IDLE_S = 30.0
