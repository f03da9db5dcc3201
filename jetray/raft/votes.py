"""How votes are counted when some voters have lost their logs.

A vote does two jobs. It keeps a term to one leader, which needs only the hard state. It also
attests that the candidate holds all that the voter ever acknowledged, which needs an intact log. A
peer that has lost entries still does the first job, but not the second.
"""

from collections.abc import Collection, Mapping
from enum import IntEnum

from jetray.raft.members import Members


class VoteGrant(IntEnum):
    REFUSED = 0
    LOG_AHEAD = 1  # its log is ahead, but it missed the membership that would let it stand itself
    LOG_LOST = 2  # it has lost entries, so vouches for nothing
    LOG_INTACT = 3
    SAME_MEMBERSHIP = 4  # whole, and holds all that was committed before the candidate's membership


class VoteResult(IntEnum):
    PENDING = 0
    WON = 1
    WON_WITH_LOSS = 2  # no candidate can be shown to hold every committed entry


def tally_votes(
    members: Members,
    committed: Members | None,
    grants: Mapping[int, VoteGrant],
    abandoned_peers: Collection[int] = (),
) -> VoteResult:
    """`committed` is the newest membership that the candidate knows to be committed, if any.

    A win with loss needs every voter that is not `given_up`, since any may have the last copy.
    """
    given = [grants.get(voter, VoteGrant.REFUSED) for voter in members.voters]
    whole = sum(grant >= VoteGrant.LOG_INTACT for grant in given)
    forgetful = given.count(VoteGrant.LOG_LOST)
    if whole >= members.quorum:
        return VoteResult.WON
    # In a group of even size, half the voters are enough to meet every quorum.
    if (
        committed is not None
        and whole + forgetful >= members.quorum
        and _intersects_every_quorum(members, grants)
        and _intersects_every_quorum(committed, grants)
    ):
        return VoteResult.WON
    missing = [voter for voter in members.voters if not grants.get(voter)]
    if len(given) - len(missing) >= members.quorum and all(
        each in abandoned_peers for each in missing
    ):
        return VoteResult.WON_WITH_LOSS
    return VoteResult.PENDING


def _intersects_every_quorum(members: Members, grants: Mapping[int, VoteGrant]) -> bool:
    informed = sum(grants.get(voter) == VoteGrant.SAME_MEMBERSHIP for voter in members.voters)
    return informed > len(members.voters) - members.quorum
