"""What a peer must never forget, and how votes are counted when some have forgotten their logs.

A vote does two jobs. It keeps a term to one leader, which needs only the ballot. It also vouches
that the candidate holds all that the voter ever acknowledged, which needs a whole log. A peer that
has lost entries still does the first job, but not the second.
"""

from collections.abc import Collection, Mapping
from enum import IntEnum

from msgspec import Struct, field

from jetray.raft.members import Members, Membership


class Ballot(Struct, frozen=True):
    """Kept on disk, for memory groups too. No message leaves a peer until its ballot is saved."""

    peer: int = field(name="peer")
    # The newest it has held, in case the log loses it.
    membership: Membership = field(name="membership")
    term: int = field(name="term", default=0)
    voted_for: int | None = field(name="voted_for", default=None)
    # The term in which the group last went on after losing committed entries.
    epoch: int = field(name="epoch", default=0)
    # Rises with each loss of the log, so that older acks are known as void.
    life: int = field(name="life", default=0)
    whole: bool = field(name="whole", default=True)
    # Its log has held an entry, so an empty one is a lost one.
    logged: bool = field(name="logged", default=False)


class Grant(IntEnum):
    REFUSED = 0
    CONSENT = 1  # its log is ahead, but it missed the membership that would let it stand itself
    FORGETFUL = 2  # it has lost entries, so vouches for nothing
    WHOLE = 3
    INFORMED = 4  # whole, and holds all that was committed before the candidate's membership


class Outcome(IntEnum):
    OPEN = 0
    WON = 1
    WON_WITH_LOSS = 2  # no candidate can be shown to hold every committed entry


def count(
    members: Members,
    committed: Members | None,
    grants: Mapping[int, Grant],
    given_up: Collection[int] = (),
) -> Outcome:
    """`committed` is the newest membership that the candidate knows to be committed, if any.

    A win with loss needs every voter that is not `given_up`, since any may have the last copy.
    """
    given = [grants.get(voter, Grant.REFUSED) for voter in members.voters]
    whole = sum(grant >= Grant.WHOLE for grant in given)
    forgetful = given.count(Grant.FORGETFUL)
    if whole >= members.quorum:
        return Outcome.WON
    # In a group of even size, half the voters are enough to meet every quorum.
    if (
        committed is not None
        and whole + forgetful >= members.quorum
        and _meets_every_quorum(members, grants)
        and _meets_every_quorum(committed, grants)
    ):
        return Outcome.WON
    missing = [voter for voter in members.voters if not grants.get(voter)]
    if len(given) - len(missing) >= members.quorum and all(each in given_up for each in missing):
        return Outcome.WON_WITH_LOSS
    return Outcome.OPEN


def _meets_every_quorum(members: Members, grants: Mapping[int, Grant]) -> bool:
    informed = sum(grants.get(voter) == Grant.INFORMED for voter in members.voters)
    return informed > len(members.voters) - members.quorum
