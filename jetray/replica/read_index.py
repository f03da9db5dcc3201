"""Raft's ReadIndex: reads that wait for earlier writes, and for proof of the leadership.

Reads finish in the order in which they were added, and before any entry that was proposed after
them is applied.
"""

from collections import deque

from jetray.raft.leader import RaftLeader
from jetray.replica.machine import Callback


class _Read:
    def __init__(self, index: int, read_round: int, done: Callback, lost: Callback | None) -> None:
        self.index = index  # the last entry that was proposed before the read
        self.read_round = read_round
        self.done, self.lost = done, lost


class ReadIndexQueue:
    """A leader's waiting reads, each with the index and the read round that it needs."""

    def __init__(self) -> None:
        self.waiting: deque[_Read] = deque()

    def add(self, leader: RaftLeader, index: int, done: Callback, lost: Callback | None) -> None:
        self.waiting.append(_Read(index, leader.request_read_round(), done, lost))

    def finish_before(self, index: int) -> None:
        """Finish the reads that precede a committed entry, whose commit confirms the leader."""
        waiting = self.waiting
        while waiting and waiting[0].index < index:
            waiting.popleft().done()

    def has_confirmed(self, leader: RaftLeader, applied_index: int) -> bool:
        """Whether the first read's index has been applied, and its round confirmed."""
        if not self.waiting or self.waiting[0].index > applied_index:
            return False
        return self.waiting[0].read_round <= leader.confirmed_read_round

    def finish_confirmed(self, leader: RaftLeader, applied_index: int) -> None:
        waiting, confirmed = self.waiting, leader.confirmed_read_round
        while waiting and waiting[0].index <= applied_index and waiting[0].read_round <= confirmed:
            waiting.popleft().done()

    def cancel_all(self) -> None:
        """Drop every read, and call its `lost`: the leadership has ended."""
        waiting, self.waiting = self.waiting, deque()
        for read in waiting:
            if read.lost is not None:
                read.lost()
