"""What a leader knows of one peer."""

from collections import deque
from enum import Enum, auto

from jetray.raft.messages import Ack


class Mode(Enum):
    STREAM = auto()  # entries are sent without waiting for answers
    PROBE = auto()  # looking for the last entry that both logs share
    SNAPSHOT = auto()  # the log no longer reaches back far enough; the driver sends a checkpoint


class Progress:
    def __init__(self, next_index: int, now_s: float) -> None:
        self.mode = Mode.STREAM
        self.next_index = next_index
        self.durable = 0
        self.commit = 0
        self.commit_sent = 0
        self.round = 0
        self.round_sent = 0
        self.abreast = False  # when its turn last came, it was sent every entry
        self.life = -1  # until it first answers
        self.eligible = False
        self.whole_at: int | None = None  # for a peer with a loss: the index that makes it good
        self.reachable = True
        self.heard_s = now_s
        self.gained_s = now_s  # when `durable` last grew; reads get answers from a stuck peer too
        self.owing_since_s: float | None = None
        self.in_flight_bytes = 0
        self._in_flight: deque[tuple[int, int]] = deque()

    def ask(self, now_s: float) -> None:
        if self.owing_since_s is None:
            self.owing_since_s = now_s

    def sent(self, last_index: int, size_bytes: int) -> None:
        self.next_index = last_index + 1
        self._in_flight.append((last_index, size_bytes))
        self.in_flight_bytes += size_bytes

    def told(self, commit: int, round_: int) -> None:
        self.commit_sent = min(commit, self.next_index - 1)
        self.round_sent = round_

    def probe(self, next_index: int) -> None:
        self.mode = Mode.PROBE
        self.next_index = next_index
        self._in_flight.clear()
        self.in_flight_bytes = 0

    def hear(self, ack: Ack, last_index: int, now_s: float) -> None:
        """Take in an ack of the peer's present life, or of a newer one."""
        if ack.life > self.life:
            self.life = ack.life
            self.durable = 0
            self.whole_at = None if ack.whole else last_index
        elif ack.whole:
            self.whole_at = None
        self.heard_s = now_s
        self.owing_since_s = None
        self.eligible = ack.eligible
        self.commit = ack.commit  # a restart takes it back to the checkpoint
        self.round = max(self.round, ack.round)
        if ack.durable > self.durable:
            self.durable, self.gained_s = ack.durable, now_s
        while self._in_flight and self._in_flight[0][0] <= self.durable:
            self.in_flight_bytes -= self._in_flight.popleft()[1]

    def active(self, now_s: float, silence_s: float) -> bool:
        owing_s = self.owing_since_s
        return self.reachable and (owing_s is None or now_s - owing_s < silence_s)

    def settled(self, last_index: int, commit: int) -> bool:
        """Whether there is nothing to tell it and nothing to hear from it."""
        return (
            self.durable == last_index
            and self.commit >= commit
            and self.owing_since_s is None
            and self.whole_at is None
        )
