"""Run a function as an elastic pool of members of a message group. See docs/guides/workers.md.

Start reading at `pool`. Its `supervisor` starts worker actors (`actor`), and each of those runs one
`member`, which pulls messages (`puller`), calls the `handler`, and has its leases renewed by a
`watchdog` in a child process.
"""

from jetray.login import Login
from jetray.workers.message import Message, Reject
from jetray.workers.pool import Pool
from jetray.workers.settings import Settings, WorkerError

__all__ = ["Login", "Message", "Pool", "Reject", "Settings", "WorkerError"]
