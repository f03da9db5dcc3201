"""What the peers of one Raft group send one another.

Any of these may be lost, repeated or reordered.
"""

from msgspec import Struct, field

from jetray.raft.entry import Entry
from jetray.raft.members import Membership
from jetray.raft.votes import VoteGrant


class PeerMessage(Struct, array_like=True, gc=False):
    """The fields that begin everything one peer sends another: peer ids, and the term."""

    source: int
    target: int
    term: int


class RequestVote(PeerMessage, tag="AskVote"):
    """Asks for a vote. A pre-vote asks whether the peer would vote, and changes no state."""

    pre_vote: bool = field(name="pre")
    last_entry: tuple[int, int] = field(name="last")  # term, index
    membership: tuple[int, int]  # the term and index of the candidate's newest membership
    leader_transfer: bool = field(name="handed_over", default=False)  # it follows a `TimeoutNow`


class RequestVoteResponse(PeerMessage, tag="Vote"):
    """Answers a `RequestVote`."""

    pre_vote: bool = field(name="pre")
    grant: VoteGrant
    last_entry: tuple[int, int] = field(name="last", default=(0, 0))  # the voter's: term, index


class YieldCandidacy(PeerMessage, tag="Defer"):
    """Asks a voter with a newer log and an older membership to campaign instead.

    Only a candidate of an in-memory group sends it. The voter adopts this membership, which lets it
    campaign in the candidate's place.
    """

    membership: Membership


class AppendEntries(PeerMessage, tag="Append"):
    """Carries entries, and is answered once they are on disk. With no entries it is a probe."""

    epoch: int
    commit_index: int = field(name="commit")
    read_round: int = field(name="round")
    prev_index: int
    prev_term: int
    entries: list[Entry]


class Heartbeat(PeerMessage, tag="Heartbeat"):
    """Carries the commit index and the read round, when there are no entries to send.

    It is not periodic: `replica.hosting.heartbeats` shows that a leader is alive.
    """

    epoch: int
    commit_index: int = field(name="commit")
    read_round: int = field(name="round")
    wants_response: bool = field(name="answer", default=True)
    # If this is the follower's incarnation, it again holds all that it lost: its log is intact.
    restored_incarnation: int = field(name="restores", default=-1)


class AppendResponse(PeerMessage, tag="Ack"):
    """Answers `AppendEntries` and `Heartbeat`.

    It holds the follower's whole state, so any later response makes up for a lost one.
    """

    appended_index: int = field(name="matched")  # its log equals the leader's up to here
    match_index: int = field(name="durable")  # and is on disk up to here
    commit_index: int = field(name="commit")
    read_round: int = field(name="round")
    incarnation: int = field(name="life")
    log_intact: bool = field(name="whole")
    electable: bool = field(name="eligible")
    eager_commit: bool  # it has readers, so wants each entry and each commit at once
    rejected_index: int = field(name="rejected", default=-1)  # a `prev_index` that its log lacks
    hint_index: int = 0  # with a rejection: the last entry that the two logs may share
    hint_term: int = 0
    disk_full: bool = False


class TimeoutNow(PeerMessage, tag="TakeOver"):
    """Tells a follower to campaign at once. It follows the leader's last entries."""


class FindLeader(PeerMessage, tag="Seek"):
    """Asks the leader to get in touch, from a peer that knows none and cannot campaign."""


_Election = RequestVote | RequestVoteResponse | YieldCandidacy
RaftMessage = _Election | AppendEntries | Heartbeat | AppendResponse | TimeoutNow | FindLeader
