"""What the peers of one group send one another. Any may be lost, repeated or reordered."""

from msgspec import Struct

from jetray.raft.ballot import Grant
from jetray.raft.entry import Entry
from jetray.raft.members import Membership


class Addressed(Struct, array_like=True, gc=False):
    source: int
    target: int
    term: int


class AskVote(Addressed, tag="AskVote"):
    """If `pre`, asks whether the peer would vote in `term`, and changes nobody's state."""

    pre: bool
    last: tuple[int, int]  # term, index
    membership: tuple[int, int]
    handed_over: bool = False  # the leader asked for this election


class Vote(Addressed, tag="Vote"):
    pre: bool
    grant: Grant
    last: tuple[int, int] = (0, 0)  # the voter's: term, index


class Defer(Addressed, tag="Defer"):
    """From a candidate of a memory group to a voter with a newer log and an older membership.

    The voter takes this membership, which lets it stand in the candidate's place.
    """

    membership: Membership


class Append(Addressed, tag="Append"):
    """With entries, it is answered once they are on disk. With none it is a probe."""

    epoch: int
    commit: int
    round: int
    prev_index: int
    prev_term: int
    entries: list[Entry]


class Heartbeat(Addressed, tag="Heartbeat"):
    epoch: int
    commit: int
    round: int
    answer: bool = True
    restores: int = -1  # the life in which the peer now holds again all that it had lost


class Ack(Addressed, tag="Ack"):
    """A follower's whole state, so that any later one makes up for a lost one."""

    matched: int  # its log equals the leader's up to here
    durable: int  # and is on disk up to here
    commit: int
    round: int
    life: int
    whole: bool
    eligible: bool
    rejected: int = -1  # the `prev_index` that it does not hold
    hint_index: int = 0
    hint_term: int = 0


class TakeOver(Addressed, tag="TakeOver"):
    """Stand for election now. It follows the leader's last entries."""


class Seek(Addressed, tag="Seek"):
    """From a peer that knows no leader and cannot stand itself."""


Message = AskVote | Vote | Defer | Append | Heartbeat | Ack | TakeOver | Seek
