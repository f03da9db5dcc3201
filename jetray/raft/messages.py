"""What the peers of one group send one another. Any may be lost, repeated or reordered."""

from msgspec import Struct, field

from jetray.raft.entry import Entry
from jetray.raft.members import Membership
from jetray.raft.votes import VoteGrant


class PeerMessage(Struct, array_like=True, gc=False):
    source: int
    target: int
    term: int


class RequestVote(PeerMessage, tag="AskVote"):
    """If `pre`, asks whether the peer would vote in `term`, and changes nobody's state."""

    pre_vote: bool = field(name="pre")
    last_entry: tuple[int, int] = field(name="last")  # term, index
    membership: tuple[int, int]
    leader_transfer: bool = field(
        name="handed_over", default=False
    )  # the leader asked for this election


class RequestVoteResponse(PeerMessage, tag="Vote"):
    pre_vote: bool = field(name="pre")
    grant: VoteGrant
    last_entry: tuple[int, int] = field(name="last", default=(0, 0))  # the voter's: term, index


class YieldCandidacy(PeerMessage, tag="Defer"):
    """From a candidate of a memory group to a voter with a newer log and an older membership.

    The voter takes this membership, which lets it stand in the candidate's place.
    """

    membership: Membership


class AppendEntries(PeerMessage, tag="Append"):
    """With entries, it is answered once they are on disk. With none it is a probe."""

    epoch: int
    commit_index: int = field(name="commit")
    read_round: int = field(name="round")
    prev_index: int
    prev_term: int
    entries: list[Entry]


class Heartbeat(PeerMessage, tag="Heartbeat"):
    epoch: int
    commit_index: int = field(name="commit")
    read_round: int = field(name="round")
    wants_response: bool = field(name="answer", default=True)
    restored_incarnation: int = field(
        name="restores", default=-1
    )  # the life in which the peer now holds again all that it had lost


class AppendResponse(PeerMessage, tag="Ack"):
    """A follower's whole state, so that any later one makes up for a lost one."""

    appended_index: int = field(name="matched")  # its log equals the leader's up to here
    match_index: int = field(name="durable")  # and is on disk up to here
    commit_index: int = field(name="commit")
    read_round: int = field(name="round")
    incarnation: int = field(name="life")
    log_intact: bool = field(name="whole")
    electable: bool = field(name="eligible")
    rejected_index: int = field(
        name="rejected", default=-1
    )  # the `prev_index` that it does not hold
    hint_index: int = 0
    hint_term: int = 0


class TimeoutNow(PeerMessage, tag="TakeOver"):
    """Stand for election now. It follows the leader's last entries."""


class FindLeader(PeerMessage, tag="Seek"):
    """From a peer that knows no leader and cannot stand itself."""


RaftMessage = (
    RequestVote
    | RequestVoteResponse
    | YieldCandidacy
    | AppendEntries
    | Heartbeat
    | AppendResponse
    | TimeoutNow
    | FindLeader
)
