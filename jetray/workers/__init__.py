"""Run a function as an elastic pool of members of a message group. See docs/workers.md."""

from jetray.login import Login
from jetray.workers.message import Message, Reject
from jetray.workers.pool import Pool
from jetray.workers.settings import Settings, WorkerError

__all__ = ["Login", "Message", "Pool", "Reject", "Settings", "WorkerError"]
