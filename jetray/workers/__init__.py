"""Run a function as an elastic pool of members of a message group. See docs/guides/workers.md.

Start reading at `pools`, which starts worker actors. Each of those runs one `member`, which pulls
messages (`puller`), has the `handler` called on them and answers for them (`leases`), and has its
leases renewed by a `watchdog` in a child process.
"""

from jetray.login import Login
from jetray.workers.message import Message, Reject, Retry
from jetray.workers.pools.pool import Pool
from jetray.workers.settings import Settings, WorkerError

__all__ = ["Login", "Message", "Pool", "Reject", "Retry", "Settings", "WorkerError"]
