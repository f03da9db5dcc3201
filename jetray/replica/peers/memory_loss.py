"""Tells the operator when an in-memory Raft group has lost entries, or is waiting to avoid it."""

import logging

from jetray.raft.peer import RaftPeer
from jetray.replica.assignment import Assignment
from jetray.replica.hosting.context import HostContext

log = logging.getLogger(__name__)


class MemoryLossReporter:
    """Words the logs and the status of an in-memory group whose replicas have restarted."""

    def __init__(self, host_context: HostContext, assignment: Assignment, raft: RaftPeer) -> None:
        self._host_context = host_context
        self._assignment = assignment
        self._raft = raft
        self._logged_problem: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the group has no leader, if it waits for a replica that may have its entries."""
        raft = self._raft
        if not raft.awaited_peers:
            return None
        nodes = [node for peer, node in raft.members.voters.items() if peer in raft.awaited_peers]
        names = ", ".join(sorted(map(self._host_context.transport.node_name, nodes)))
        return (
            f"waiting for {names}, which may still have in memory what the others lost;"
            " if a node is gone for good, run `jetray node remove --force` on it"
        )

    def log_waiting(self) -> None:
        problem = self.problem
        if problem is not None and problem != self._logged_problem:
            log.warning("%s is %s", self._title, problem)
        self._logged_problem = problem

    def log_new_epoch(self, empty: bool) -> None:
        if empty:
            log.error("%s has lost all that it kept in memory, and starts empty", self._title)
        else:
            log.error(
                "%s has lost the memory of too many replicas, and goes on from the one on %s;"
                " any write that had not reached that replica is lost",
                self._title,
                self._host_context.transport.node_name(self._host_context.node),
            )

    def log_diverged(self, messages: int) -> None:
        log.warning(
            "%s has begun a new epoch, so this replica drops its state and its %d messages,"
            " and copies the leader's",
            self._title,
            messages,
        )

    @property
    def _title(self) -> str:
        return self._host_context.title_of(self._assignment)
