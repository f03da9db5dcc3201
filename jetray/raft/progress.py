"""What a leader knows of one follower or learner.

`match_index` counts only entries on the follower's disk. It goes back only when the follower
reports a new incarnation, having lost its log.
"""

from collections import deque
from enum import Enum, auto

from jetray.raft.messages import AppendResponse


class ProgressState(Enum):
    """How a leader replicates to one peer. The states are etcd's."""

    REPLICATE = auto()  # entries are sent without waiting for answers
    PROBE = auto()  # looking for the last entry that both logs share
    SNAPSHOT = auto()  # the log no longer reaches back far enough; the driver sends a checkpoint


class Progress:
    """One peer's replication state, as its leader sees it."""

    def __init__(self, next_index: int, now_s: float) -> None:
        self.state = ProgressState.REPLICATE
        self.next_index = next_index
        self.match_index = 0
        self.commit_index = 0
        self.sent_commit_index = 0
        self.read_round = 0
        self.sent_read_round = 0
        self.incarnation = -1  # until it first answers
        self.electable = False
        self.eager_commit = False
        self.disk_full = False
        # For a peer that has lost entries: the `match_index` at which its log is intact again.
        self.intact_at_index: int | None = None
        self.reachable = True
        self.last_response_s = now_s
        # When `match_index` last grew, or when the peer was sent entries while it owed none.
        # A response is not enough: a stuck peer answers reads too.
        self.last_advance_s = now_s
        self.awaiting_since_s: float | None = None
        self.round_trip_s = 0.0  # a moving average, from a request to its response
        self.sent_all = False  # its last flush sent it every entry
        self.in_flight_bytes = 0
        self._in_flight: deque[tuple[int, int]] = deque()  # (last index, bytes) of each request

    @property
    def has_regained_log(self) -> bool:
        """Whether a peer that lost entries now holds all that it may have acknowledged."""
        return self.intact_at_index is not None and self.match_index >= self.intact_at_index

    def set_reachable(self, reachable: bool) -> None:
        self.reachable = reachable
        if reachable:
            self.awaiting_since_s = None

    def expect_response(self, now_s: float) -> None:
        """Start the response timeout, unless it is already running."""
        if self.awaiting_since_s is None:
            self.awaiting_since_s = now_s

    def on_entries_sent(self, last_index: int, size_bytes: int, now_s: float) -> None:
        if not self._in_flight:
            self.last_advance_s = now_s
        self.next_index = last_index + 1
        self._in_flight.append((last_index, size_bytes))
        self.in_flight_bytes += size_bytes

    def on_flushed(self, last_index: int) -> None:
        self.sent_all = self.next_index > last_index

    def on_commit_sent(self, commit_index: int, read_round: int) -> None:
        self.sent_commit_index = min(commit_index, self.next_index - 1)
        self.sent_read_round = read_round

    def lacks_commit(self, commit_index: int) -> bool:
        """Whether the peer has been sent committed entries, and not told that they committed."""
        return self.sent_commit_index < min(commit_index, self.next_index - 1)

    def become_replicate(self, next_index: int) -> None:
        self.state, self.next_index = ProgressState.REPLICATE, next_index

    def reset(self, state: ProgressState, next_index: int) -> None:
        """Leave `REPLICATE` for `PROBE` or `SNAPSHOT`, and forget the entries in flight."""
        self.state, self.next_index = state, next_index
        self._in_flight.clear()
        self.in_flight_bytes = 0

    def on_response(self, response: AppendResponse, last_index: int, now_s: float) -> None:
        """Record a response from the peer's present incarnation, or from a newer one."""
        if response.incarnation > self.incarnation:
            self.incarnation = response.incarnation
            self.match_index = 0
            self.intact_at_index = None if response.log_intact else last_index
        elif response.log_intact:
            self.intact_at_index = None
        if self.awaiting_since_s is not None:
            self.round_trip_s += (now_s - self.awaiting_since_s - self.round_trip_s) / 8
        self.last_response_s = now_s
        self.awaiting_since_s = None
        self.electable, self.eager_commit = response.electable, response.eager_commit
        self.disk_full = response.disk_full
        self.commit_index = response.commit_index  # a restart takes it back to the checkpoint
        self.read_round = max(self.read_round, response.read_round)
        if response.match_index > self.match_index:
            self.match_index, self.last_advance_s = response.match_index, now_s
        while self._in_flight and self._in_flight[0][0] <= self.match_index:
            self.in_flight_bytes -= self._in_flight.popleft()[1]

    @property
    def is_streaming(self) -> bool:
        """Whether the peer is reachable, and can be sent entries as they come."""
        return self.reachable and self.state is ProgressState.REPLICATE

    @property
    def owes_nothing(self) -> bool:
        """Whether the peer has on disk every entry that it was sent, and has answered all else."""
        has_all = self.match_index == self.next_index - 1
        return has_all and self.is_streaming and self.awaiting_since_s is None

    def is_active(self, now_s: float, timeout_s: float) -> bool:
        since_s = self.awaiting_since_s
        return self.reachable and (since_s is None or now_s - since_s < timeout_s)

    def is_idle(self, last_index: int, commit_index: int) -> bool:
        """Whether the leader has nothing to send this peer, and awaits nothing from it."""
        return (
            self.match_index == last_index
            and self.commit_index >= commit_index
            and self.awaiting_since_s is None
            and self.intact_at_index is None
        )
