"""How votes are counted when some voters have lost their logs.

A vote does two jobs. It keeps a term to one leader, which needs only the hard state. It also
attests that the candidate holds all that the voter ever acknowledged, which needs an intact log. A
peer that has lost entries still does the first job, but not the second.
"""

from collections.abc import Collection, Mapping
from enum import IntEnum

from jetray.raft.members import Members


class VoteGrant(IntEnum):
    """A voter's answer. All but `REFUSED` grant the vote, and say how much it attests."""

    REFUSED = 0
    LOG_AHEAD = 1  # the voter's log is newer, but lacks the membership that would let it campaign
    LOG_LOST = 2  # the voter has lost entries, so it attests nothing
    LOG_INTACT = 3  # an ordinary Raft vote
    SAME_MEMBERSHIP = 4  # and the voter holds all that committed before the candidate's membership


class VoteResult(IntEnum):
    """The state of an election, for its candidate."""

    PENDING = 0
    WON = 1
    WON_WITH_LOSS = 2  # no candidate can be shown to hold every committed entry


def tally_votes(
    members: Members,
    committed: Members | None,
    grants: Mapping[int, VoteGrant],
    abandoned_peers: Collection[int] = (),
) -> VoteResult:
    """Decide whether a candidate has won, and whether committed entries may have been lost.

    `committed` is the newest membership that the candidate knows to be committed, if any. A win
    with loss needs the vote of every voter that is not abandoned, since any may have the last copy.
    """
    given = [grants.get(voter, VoteGrant.REFUSED) for voter in members.voters]
    intact = sum(grant >= VoteGrant.LOG_INTACT for grant in given)
    if intact >= members.quorum:
        return VoteResult.WON
    # In a group of even size, half the voters are enough to intersect every quorum.
    if (
        committed is not None
        and intact + given.count(VoteGrant.LOG_LOST) >= members.quorum
        and _intersects_every_quorum(members, grants)
        and _intersects_every_quorum(committed, grants)
    ):
        return VoteResult.WON
    missing = {voter for voter in members.voters if not grants.get(voter)}
    if len(given) - len(missing) >= members.quorum and missing.issubset(abandoned_peers):
        return VoteResult.WON_WITH_LOSS
    return VoteResult.PENDING


def _intersects_every_quorum(members: Members, grants: Mapping[int, VoteGrant]) -> bool:
    attesting = sum(grants.get(voter) == VoteGrant.SAME_MEMBERSHIP for voter in members.voters)
    return attesting > len(members.voters) - members.quorum
