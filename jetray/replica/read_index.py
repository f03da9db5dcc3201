"""Raft's ReadIndex: reads that wait for earlier writes, and for proof of the leadership.

Reads finish in the order in which they were added, and before any entry that was proposed after
them is applied.
"""

from collections import deque
from collections.abc import Callable

from jetray.raft.leader import RaftLeader


class ReadIndexQueue:
    """A leader's waiting reads, each with the index and the read round that it needs."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[int, int, Callable[[], None], Callable[[], None] | None]] = (
            deque()
        )

    def add(
        self,
        leader: RaftLeader,
        index: int,
        done: Callable[[], None],
        lost: Callable[[], None] | None,
    ) -> None:
        self.waiting.append((index, leader.request_read_round(), done, lost))

    def finish_before(self, index: int) -> None:
        """Finish the reads that precede a committed entry, whose commit confirms the leader."""
        waiting = self.waiting
        while waiting and waiting[0][0] < index:
            waiting.popleft()[2]()

    def has_confirmed(self, leader: RaftLeader, applied: int) -> bool:
        """Whether the first read's index has been applied, and its round confirmed."""
        waiting = self.waiting
        return (
            bool(waiting)
            and waiting[0][0] <= applied
            and waiting[0][1] <= leader.confirmed_read_round
        )

    def finish_confirmed(self, leader: RaftLeader, applied: int) -> None:
        waiting, confirmed = self.waiting, leader.confirmed_read_round
        while waiting and waiting[0][0] <= applied and waiting[0][1] <= confirmed:
            waiting.popleft()[2]()

    def cancel_all(self) -> None:
        """Drop every read, and call its `lost`: the leadership has ended."""
        waiting, self.waiting = self.waiting, deque()
        for _, _, _, lost in waiting:
            if lost is not None:
                lost()
