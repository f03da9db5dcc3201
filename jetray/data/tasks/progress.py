"""What each task of a write has sent, kept in an actor so that it outlives the task's process."""

import time

from msgspec import Struct


class Progress(Struct, frozen=True):
    """How far one task has come. The rows from `stored` up to `sent` may or may not be stored."""

    stored: int = 0
    sent: int = 0
    digest: bytes = b""  # of the first `sent` rows
    after_sequence: int = 0  # any of the rows in doubt that is stored has a higher sequence


class WriteProgress:
    """Holds each task's `Progress`, and lets only the task's latest attempt go on."""

    def __init__(self) -> None:
        self._attempts: dict[int, int] = {}
        self._recorded: dict[int, tuple[Progress, float]] = {}
        self._is_open = True

    def begin(self, task: int) -> tuple[int, Progress, float]:
        """Return a new attempt's number, the task's progress, and the age of that in seconds."""
        self._attempts[task] = attempt = self._attempts.get(task, 0) + 1
        progress, recorded_s = self._recorded.get(task, (Progress(), 0.0))
        return attempt, progress, time.monotonic() - recorded_s

    def record(self, task: int, attempt: int, progress: Progress) -> bool:
        """Return whether the attempt may go on."""
        if may_go_on := self._is_open and attempt == self._attempts[task]:
            self._recorded[task] = progress, time.monotonic()
        return may_go_on

    def close(self) -> tuple[int, int]:
        """Stop every task at its next round, and return the rows stored and sent in all."""
        self._is_open = False
        tasks = [progress for progress, _ in self._recorded.values()]
        return sum(each.stored for each in tasks), sum(each.sent for each in tasks)
