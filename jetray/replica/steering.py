"""A leader's duties beyond its log: changing members, handing over, and reporting to meta."""

from collections.abc import Callable
from math import inf

from jetray.protocol.letters import Address
from jetray.raft.peer import Peer
from jetray.replica.assignment import Assignment, Report, Step
from jetray.replica.site import Site
from jetray.replica.steps import ClocksAhead, plan


class Steering:
    """Lives for one term of leadership."""

    def __init__(
        self,
        site: Site,
        address: Address,
        raft: Peer,
        clocks_ahead: Callable[[], ClocksAhead],
        since_ns: int,
    ) -> None:
        self.step: Step | None = None
        self.since_ns = since_ns
        self.successor: int | None = None  # set while traffic drains before a hand-over
        self._site = site
        self._address = address
        self._raft = raft
        self._clocks_ahead = clocks_ahead
        self._done: Assignment | None = None
        self._reported: Report | None = None
        self._report_s = inf
        self._draining_since_s = 0.0
        self._drain_s = inf

    @property
    def deadline_s(self) -> float:
        return min(self._report_s, self._drain_s)

    def is_done(self, assignment: Assignment) -> bool:
        return assignment is self._done and self.successor is None

    def hand_over(self, node: str | None) -> bool:
        raft = self._raft
        for peer in raft.successors(self._site.now.mono_s):
            if node in (None, raft.members.voters[peer]):
                self._drain(peer)
                return True
        return False

    def flush(self, assignment: Assignment, quiet: bool, secure: bool, now_s: float) -> None:
        """`quiet` says that nothing is waiting to be applied or answered.

        `secure` says that the ballot is saved. Only then may its members be reported: meta deletes
        the peers that are left out, and a memory group has no other record that they are.
        """
        if self.successor is not None:
            self._finish_hand_over(self.successor, quiet, now_s)
        if (
            secure
            and self.successor is None
            and assignment is not self._done
            and self._raft.may_change_members
        ):
            self._converge(assignment, now_s)
        if now_s >= self._report_s:  # a step is under way, and its end is reported
            self._reported, self._report_s = None, inf

    def _converge(self, assignment: Assignment, now_s: float) -> None:
        raft = self._raft
        move = plan(raft, assignment, self._clocks_ahead(), self._site.post.name_of, now_s)
        self.step = move.step
        if move.step is None and assignment.settled:
            self._done, self._report_s = assignment, inf
            return
        members = raft.members
        report = Report(
            assignment.group,
            members.revision,
            raft.term,
            {node: peer for peer, node in members.voters.items()},
            {node: peer for peer, node in members.learners.items()},
            move.step,
        )
        if move.members is not None:
            raft.change_members(move.members)
        elif move.successor is not None:
            self._drain(move.successor)
        elif report != self._reported or now_s >= self._report_s:
            self._reported, self._report_s = report, now_s + self._site.limits.report_s
            self._site.report(self._address, report)

    def _drain(self, successor: int) -> None:
        if self.successor is None:
            self._draining_since_s = self._site.now.mono_s
            self._drain_s = self._draining_since_s + self._site.limits.drain_s
        self.successor = successor

    def _finish_hand_over(self, successor: int, quiet: bool, now_s: float) -> None:
        limits, raft = self._site.limits, self._raft
        assert raft.leader is not None
        waited_s = now_s - self._draining_since_s
        self._drain_s = now_s + limits.drain_s
        if successor not in raft.successors(now_s):
            self.successor, self._drain_s = None, inf
        elif waited_s >= limits.drain_max_s or (
            waited_s >= limits.drain_s
            and quiet
            and raft.leader.progress[successor].durable == raft.last_index
        ):
            raft.hand_over(successor, now_s)
