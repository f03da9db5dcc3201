"""The next safe step from a group's members towards its assignment.

Peers join as learners and vote only once they have caught up. A voter leaves only when the group
is larger than wanted, and those who stay have just shown that they make a quorum. In a group whose
data expires, their clocks must not be far ahead either, since the group's time will be theirs.
"""

from collections.abc import Callable, Mapping

from msgspec import Struct

from jetray.raft.members import Members
from jetray.raft.peer import Peer
from jetray.raft.progress import Mode
from jetray.replica.assignment import Assignment, Step

# By peer: whether its clock is far ahead of the group's time. None if its data never expires.
ClocksAhead = Mapping[int, bool] | None


class Plan(Struct, frozen=True):
    step: Step | None  # None when there is nothing left to do
    members: Members | None = None  # to propose
    successor: int | None = None  # to hand over to


def plan(
    raft: Peer,
    assignment: Assignment,
    ahead: ClocksAhead,
    name_of: Callable[[str], str],
    now_s: float,
) -> Plan:
    """For a leader whose present membership has committed."""
    members, revision = raft.members, assignment.revision
    voters, learners = members.voters, members.learners
    wanted = {peer: node for node, peer in assignment.peers.items()}
    if members.revision > revision:
        return Plan(Step("meta", "waiting for a newer assignment"))
    reached = voters == wanted and not learners
    if reached and (assignment.settled or members.revision == revision):
        return Plan(None)

    joining = {peer: node for peer, node in wanted.items() if peer not in voters}
    if joining != learners or members.revision < revision:
        step = Step("membership", "recording the new peers")
        return Plan(step, Members(voters, joining, revision))

    waiting = None
    leaving = [peer for peer in voters if peer not in wanted]
    if leaving and len(voters) > len(wanted):
        removal = _remove_one(raft, leaving, ahead, name_of, now_s)
        if removal.members is not None or removal.successor is not None:
            return removal
        waiting = removal
    for peer, node in learners.items():
        if _current(raft, peer, now_s):
            rest = {each: place for each, place in learners.items() if each != peer}
            step = Step("membership", f"promoting {name_of(node)}")
            return Plan(step, Members(voters | {peer: node}, rest, revision))
    return waiting or Plan(_why_behind(raft, *next(iter(learners.items())), name_of, now_s))


def _remove_one(
    raft: Peer, leaving: list[int], ahead: ClocksAhead, name_of: Callable[[str], str], now_s: float
) -> Plan:
    members = raft.members
    current = [peer for peer in members.voters if _current(raft, peer, now_s)]
    assert raft.leader is not None
    progress = raft.leader.progress
    # The one furthest behind goes first, and the leader last.
    peer = min(
        (each for each in leaving if each != raft.id),
        key=lambda each: (each in current, progress[each].durable, progress[each].heard_s),
        default=raft.id,
    )
    name = name_of(members.voters[peer])
    voters = {each: node for each, node in members.voters.items() if each != peer}
    after = Members(voters, members.learners, members.revision)
    if sum(each != peer for each in current) < after.quorum:
        return Plan(Step("quorum", f"removing {name} would leave too few working peers"))
    if ahead is not None:
        fast = [name_of(node) for each, node in voters.items() if ahead.get(each)]
        if len(fast) >= after.quorum:
            cause = f"the clock is ahead on {', '.join(fast)}"
            return Plan(Step("blocked", f"removing {name} would expire messages early: {cause}"))
        unmeasured = [each for each in current if each != peer and each not in ahead]
        if len(fast) + len(unmeasured) >= after.quorum:
            return Plan(Step("membership", "comparing clocks"))
    if peer != raft.id:
        return Plan(Step("membership", f"removing {name}"), after)
    successor = next((each for each in raft.successors(now_s) if each in current), None)
    if successor is None:
        return Plan(Step("blocked", f"no other peer is ready to take over from {name}"))
    return Plan(Step("membership", f"moving the leadership off {name}"), successor=successor)


def _current(raft: Peer, peer: int, now_s: float) -> bool:
    """Whether a peer has stored the present membership, and is keeping up."""
    leader = raft.leader
    assert leader is not None
    if peer == raft.id:
        return True
    progress = leader.progress[peer]
    return (
        leader.active(peer, now_s)
        and progress.mode is Mode.STREAM
        and progress.whole_at is None
        and progress.durable >= max(raft.history.latest.index, leader.first_index)
        and (progress.durable >= raft.commit or progress.next_index > raft.commit)
    )


def _why_behind(
    raft: Peer, peer: int, node: str, name_of: Callable[[str], str], now_s: float
) -> Step:
    assert raft.leader is not None
    if not raft.leader.active(peer, now_s):
        return Step("unavailable", f"{name_of(node)} does not answer")
    if raft.leader.progress[peer].mode is Mode.SNAPSHOT:
        return Step("snapshot", f"sending a snapshot to {name_of(node)}")
    return Step("catchup", f"{name_of(node)} is catching up")
