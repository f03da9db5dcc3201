"""What each task has sent or read, kept in an actor so that it outlives the task's process."""

import secrets
import time
from collections import OrderedDict
from functools import lru_cache
from typing import Any

import ray
from msgspec import Struct
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jetray.data import limits

FORGOTTEN = "a task had to stop, since the actor that keeps its progress no longer knows it"


class Progress(Struct, frozen=True):
    """How far one task has come. The rows from `stored` up to `sent` may or may not be stored."""

    stored: int = 0
    sent: int = 0
    digest: bytes = b""  # of the first `sent` rows
    after_sequence: int = 0  # any of the rows in doubt that is stored has a higher sequence


class _Task(Struct):
    attempt: int = 0
    progress: Progress = Progress()
    recorded_s: float = 0.0


class ProgressKeeper:
    """Holds the `Progress` of each open write's tasks, and lets only their latest attempts go on.

    It also holds the outline of each block that a read has yielded. After a restart it knows no
    read or write, so each one that was open fails and none starts over.
    """

    def __init__(self) -> None:
        self._writes: dict[str, dict[int, _Task]] = {}
        self._id = secrets.token_hex(8)  # a restart changes it
        self._outlines: OrderedDict[tuple[str, int], tuple[int, int]] = OrderedDict()

    def new_read_id(self) -> str:
        return self._id + secrets.token_hex(8)

    def is_unread(self, read_id: str, first: int) -> bool:
        """Return whether surely no attempt has yielded the block from sequence `first`."""
        return read_id.startswith(self._id) and (read_id, first) not in self._outlines

    def first_outline(
        self, read_id: str, first: int, outline: tuple[int, int]
    ) -> tuple[int, int] | None:
        """Return the outline that the first attempt gave for the block from sequence `first`."""
        if not read_id.startswith(self._id):
            return None
        if len(self._outlines) > limits.REMEMBERED_BLOCKS:
            self._outlines.popitem(last=False)
        return self._outlines.setdefault((read_id, first), outline)

    def open(self, write_id: str) -> None:
        self._writes[write_id] = {}

    def begin(self, write_id: str, index: int) -> tuple[int, Progress, float] | None:
        """Return a new attempt's number, the task's progress, and the age of that in seconds."""
        if write_id not in self._writes:
            return None
        task = self._writes[write_id].setdefault(index, _Task())
        task.attempt += 1
        return task.attempt, task.progress, time.monotonic() - task.recorded_s

    def record(self, write_id: str, index: int, attempt: int, progress: Progress) -> bool:
        """Return whether the attempt may go on."""
        task = self._writes.get(write_id, {}).get(index)
        if task is None or task.attempt != attempt:
            return False
        task.progress, task.recorded_s = progress, time.monotonic()
        return True

    def close(self, write_id: str) -> tuple[int, int] | None:
        """Stop the tasks at their next batches, and return the rows stored and sent in all."""
        if write_id not in self._writes:
            return None
        tasks = [each.progress for each in self._writes.pop(write_id).values()]
        return sum(each.stored for each in tasks), sum(each.sent for each in tasks)


def progress_keeper() -> Any:
    """Return the handle of this program's `ProgressKeeper`. Sharing it saves a process."""
    context = ray.get_runtime_context()
    return _start_keeper(context.get_node_id(), context.get_job_id())


@lru_cache(maxsize=1)
def _start_keeper(node_id: str, job_id: str) -> Any:
    here = NodeAffinitySchedulingStrategy(node_id, soft=True)  # lost only with the program itself
    actor = ray.remote(ProgressKeeper).options(
        num_cpus=0, max_restarts=-1, scheduling_strategy=here
    )
    return actor.remote()
