"""Plans the next safe step from a Raft group's members towards its assignment.

Peers join as learners and vote only once they have caught up. A voter leaves only when the group is
larger than desired, and those who stay have just shown that they make a quorum. In a group whose
data expires, their clocks must not be far ahead either, since the group's time will be theirs.
"""

from collections.abc import Callable, Mapping

from msgspec import Struct

from jetray.raft.members import Members
from jetray.raft.peer import RaftPeer
from jetray.raft.progress import ProgressState
from jetray.replica.assignment import Assignment, PendingStep, StepType

# By peer: whether its clock is far ahead of the group's time. None if its data never expires.
ClocksAhead = Mapping[int, bool] | None
_NodeName = Callable[[str], str]


class MembershipPlan(Struct, frozen=True):
    """A leader's next move: propose members, transfer the leadership, or wait."""

    step: PendingStep | None  # None when there is nothing left to do
    members: Members | None = None  # to propose
    successor: int | None = None  # to transfer the leadership to


def plan_next_step(
    raft: RaftPeer, assignment: Assignment, ahead: ClocksAhead, node_name: _NodeName, now_s: float
) -> MembershipPlan:
    """Choose the next step, for a leader whose present membership has committed."""
    members, revision = raft.members, assignment.revision
    voters, learners = members.voters, members.learners
    desired = {peer: node for node, peer in assignment.peers.items()}
    if members.revision > revision:
        return _wait("meta", "waiting for a newer assignment")
    reached = voters == desired and not learners
    if reached and (assignment.converged or members.revision == revision):
        return MembershipPlan(None)

    joining = {peer: node for peer, node in desired.items() if peer not in voters}
    if joining != learners or members.revision < revision:
        step = PendingStep("membership", "recording the new peers")
        return MembershipPlan(step, Members(voters, joining, revision))

    waiting = None
    leaving = [peer for peer in voters if peer not in desired]
    if leaving and len(voters) > len(desired):
        removal = _remove_one(raft, leaving, ahead, node_name, now_s)
        if removal.members is not None or removal.successor is not None:
            return removal
        waiting = removal
    for peer, node in learners.items():
        if _is_caught_up(raft, peer, now_s):
            rest = {each: place for each, place in learners.items() if each != peer}
            step = PendingStep("membership", f"promoting {node_name(node)}")
            return MembershipPlan(step, Members(voters | {peer: node}, rest, revision))
    return waiting or _wait_for_learner(raft, next(iter(learners)), node_name, now_s)


def _remove_one(
    raft: RaftPeer, leaving: list[int], ahead: ClocksAhead, node_name: _NodeName, now_s: float
) -> MembershipPlan:
    members = raft.members
    caught_up = [peer for peer in members.voters if _is_caught_up(raft, peer, now_s)]
    assert raft.leader is not None
    progress = raft.leader.progress

    def rank(peer: int) -> tuple[bool, int, float]:
        return peer in caught_up, progress[peer].match_index, progress[peer].last_response_s

    # The one furthest behind goes first, and the leader last.
    peer = min((each for each in leaving if each != raft.id), key=rank, default=raft.id)
    name = node_name(members.voters[peer])
    voters = {each: node for each, node in members.voters.items() if each != peer}
    after = Members(voters, members.learners, members.revision)
    if sum(each != peer for each in caught_up) < after.quorum:
        return _wait("quorum", f"removing {name} would leave too few working peers")
    if ahead is not None:
        fast = [node_name(node) for each, node in voters.items() if ahead.get(each)]
        if len(fast) >= after.quorum:
            cause = f"the clock is ahead on {', '.join(fast)}"
            return _wait("blocked", f"removing {name} would expire messages early: {cause}")
        unmeasured = [each for each in caught_up if each != peer and each not in ahead]
        if len(fast) + len(unmeasured) >= after.quorum:
            return _wait("membership", "comparing clocks")
    if peer != raft.id:
        return MembershipPlan(PendingStep("membership", f"removing {name}"), after)
    successor = next((each for each in raft.transfer_targets(now_s) if each in caught_up), None)
    if successor is None:
        return _wait("blocked", f"no other peer is ready to take over from {name}")
    step = PendingStep("membership", f"moving the leadership off {name}")
    return MembershipPlan(step, successor=successor)


def _is_caught_up(raft: RaftPeer, peer: int, now_s: float) -> bool:
    """Whether a peer has stored the present membership, and is keeping up."""
    leader = raft.leader
    assert leader is not None
    if peer == raft.id:
        return True
    progress = leader.progress[peer]
    return (
        leader.is_replicating(peer, now_s)
        and progress.match_index >= max(raft.history.latest.index, leader.first_index)
        and (progress.match_index >= raft.commit_index or progress.next_index > raft.commit_index)
    )


def _wait_for_learner(
    raft: RaftPeer, peer: int, node_name: _NodeName, now_s: float
) -> MembershipPlan:
    assert raft.leader is not None
    name = node_name(raft.members.learners[peer])
    if not raft.leader.is_active(peer, now_s):
        return _wait("unavailable", f"{name} does not answer")
    if raft.leader.progress[peer].state is ProgressState.SNAPSHOT:
        return _wait("snapshot", f"sending a snapshot to {name}")
    return _wait("catchup", f"{name} is catching up")


def _wait(step_type: StepType, description: str) -> MembershipPlan:
    return MembershipPlan(PendingStep(step_type, description))
