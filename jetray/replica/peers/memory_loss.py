"""Tells the operator when an in-memory Raft group has lost entries, or is waiting to avoid it.

The reporter only reads Raft's state. It logs a wait once, and again only if the awaited nodes
change.
"""

import logging

from jetray.replica.local_peer import LocalPeer

log = logging.getLogger(__name__)


class MemoryLossReporter:
    """Words the logs and the status of an in-memory group whose replicas have restarted."""

    def __init__(self, local: LocalPeer) -> None:
        self._local = local
        self._node_name = local.host_context.transport.node_name
        self._logged_problem: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the group has no leader, if it waits for a replica that may have its entries."""
        raft = self._local.raft
        if not raft.awaited_peers:
            return None
        nodes = [node for peer, node in raft.members.voters.items() if peer in raft.awaited_peers]
        names = ", ".join(sorted(map(self._node_name, nodes)))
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
            node = self._node_name(self._local.address.node)
            log.error(
                f"{self._title} has lost the memory of too many replicas, and continues from the"
                f" one on {node}; any write that had not reached that replica is lost"
            )

    def log_diverged(self) -> None:
        log.warning(
            f"{self._title} has begun a new epoch, so this replica drops its state and its"
            f" {len(self._local.store.messages.live)} messages, and copies the leader's"
        )

    @property
    def _title(self) -> str:
        return self._local.host_context.title_of(self._local.assignment)
