"""Runs the store's background work one task at a time, so that no two change its files at once.

A task is a generator that yields each thing it must wait for, and so reads from top to bottom.
"""

import errno
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from jetray.store.disk.files import StoreFiles

T = TypeVar("T")

Done = Callable[[], None]
Wait = Callable[[Callable[..., None]], None]
Task = Generator[Wait, Any, T]


class FatalDiskError(OSError):
    """A disk error that fails the store even if it is only a lack of space."""


class TaskQueue:
    """Runs tasks in the order in which they were submitted, each to its end."""

    def __init__(self, files: StoreFiles) -> None:
        self._files = files
        self._queue: deque[tuple[Task[None], Done | None]] = deque()
        self._running = False

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def has_waiting(self) -> bool:
        """Whether another task waits for the one that is running."""
        return len(self._queue) > 1

    def submit(self, task: Task[None], done: Done | None = None) -> None:
        """Queue a task, and call `done` when it ends.

        A task that meets a full disk is given up, and `done` still runs. Other errors fail the
        store.
        """
        self._queue.append((task, done))
        self._start()

    def sync(self, names: Sequence[str], directory: bool) -> Wait:
        """Return a wait for a sync, for a task to yield."""
        return lambda resume: self._files.sync(names, directory, resume)

    def job(self, job: Callable[[], object]) -> Wait:
        """Return a wait for a job off the loop. The yield gives its result, or raises its error."""
        return lambda resume: self._files.run(job, resume)

    def _start(self) -> None:
        if self._queue and not self._running:
            # Beginning on a later turn keeps tasks, and their callbacks, out of their callers.
            self._running = True
            self._files.sync([], False, self._resume)

    def _resume(self, result: object = None) -> None:
        task, done = self._queue[0]
        try:
            wait = task.throw(result) if isinstance(result, Exception) else task.send(result)
        except StopIteration:
            pass
        except OSError as error:
            if error.errno != errno.ENOSPC or isinstance(error, FatalDiskError):
                return self._files.fail(error)
        else:
            return wait(self._resume)
        self._queue.popleft()
        self._running = False
        self._start()
        if done is not None:
            done()
