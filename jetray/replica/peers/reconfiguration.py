"""A leader's membership changes, leadership transfers and reports to meta.

A leader reports only members that are committed and are in its saved hard state.
"""

from collections.abc import Callable
from math import inf

from jetray.replica.assignment import Assignment, MembershipReport, PendingStep
from jetray.replica.local_peer import LocalPeer
from jetray.replica.peers.membership_plan import ClocksAhead, plan_next_step


class Reconfigurer:
    """Moves a Raft group towards its assignment, during one term of leadership."""

    def __init__(self, local: LocalPeer, clocks_ahead: Callable[[], ClocksAhead]) -> None:
        self.pending_step: PendingStep | None = None
        self.successor: int | None = None  # set while traffic drains before a leadership transfer
        self._local = local
        self._raft = local.raft
        self._clocks_ahead = clocks_ahead
        self._converged: Assignment | None = None
        self._reported: MembershipReport | None = None
        self._report_s = inf
        self._draining_since_s = 0.0
        self._drain_s = inf

    @property
    def deadline_s(self) -> float:
        return min(self._report_s, self._drain_s)

    def is_converged(self) -> bool:
        return self._local.assignment is self._converged and self.successor is None

    def start_transfer(self, node: str | None) -> bool:
        """Start a leadership transfer, to `node` if given. False if no such voter can take it."""
        raft = self._raft
        for peer in raft.transfer_targets(self._local.now_s):
            if node in (None, raft.members.voters[peer]):
                self._drain(peer)
                return True
        return False

    def flush(self, quiet: bool, persisted: bool, now_s: float) -> None:
        """Take the next step. `quiet` says that nothing is waiting to be applied or answered.

        `persisted` says that the hard state is saved. Only then may its members be reported: meta
        deletes the peers that are left out, and an in-memory group has no other record that they
        are.
        """
        if self.successor is not None:
            self._finish_transfer(self.successor, quiet, now_s)
        assignment = self._local.assignment
        unconverged = self.successor is None and assignment is not self._converged
        if unconverged and persisted and self._raft.may_change_members:
            self._converge(assignment, now_s)
        if now_s >= self._report_s:  # a step is under way, and its end is reported
            self._reported, self._report_s = None, inf

    def _converge(self, assignment: Assignment, now_s: float) -> None:
        raft, node_name = self._raft, self._local.host_context.transport.node_name
        plan = plan_next_step(raft, assignment, self._clocks_ahead(), node_name, now_s)
        self.pending_step = plan.step
        if plan.step is None and assignment.converged:
            self._converged, self._report_s = assignment, inf
            return
        members = raft.members
        report = MembershipReport(
            assignment.raft_group,
            members.revision,
            raft.term,
            {node: peer for peer, node in members.voters.items()},
            {node: peer for peer, node in members.learners.items()},
            plan.step,
        )
        if plan.members is not None:
            raft.change_members(plan.members)
        elif plan.successor is not None:
            self._drain(plan.successor)
        elif report != self._reported or now_s >= self._report_s:
            self._reported, self._report_s = report, now_s + self._local.limits.report_s
            self._local.host_context.send_report(self._local.address, report)

    def _drain(self, successor: int) -> None:
        """Choose a successor. The driver then withdraws the leader claim, so that traffic stops."""
        if self.successor is None:
            self._draining_since_s = self._local.now_s
            self._drain_s = self._draining_since_s + self._local.limits.drain_s
        self.successor = successor

    def _finish_transfer(self, successor: int, quiet: bool, now_s: float) -> None:
        limits, raft = self._local.limits, self._raft
        assert raft.leader is not None
        raft.leader.stop_lingering()  # the successor may be among the delayed voters
        waited_s = now_s - self._draining_since_s
        self._drain_s = now_s + limits.drain_s
        if successor not in raft.transfer_targets(now_s):
            self.successor, self._drain_s = None, inf
        elif waited_s >= limits.drain_max_s or (
            waited_s >= limits.drain_s
            and quiet
            and raft.leader.progress[successor].match_index == raft.last_index
        ):
            raft.transfer_leadership(successor, now_s)
