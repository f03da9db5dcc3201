"""A leader's reads, which wait for the writes before them and for proof that it still leads."""

from collections import deque
from collections.abc import Callable

from jetray.raft.leader import RaftLeader


class ReadIndexQueue:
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
        """The entry at `index` has committed: a quorum followed this leader after these began."""
        waiting = self.waiting
        while waiting and waiting[0][0] < index:
            waiting.popleft()[2]()

    def has_confirmed(self, leader: RaftLeader, applied: int) -> bool:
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
        waiting, self.waiting = self.waiting, deque()
        for _, _, _, lost in waiting:
            if lost is not None:
                lost()
