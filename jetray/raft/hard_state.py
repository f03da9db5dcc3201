"""What a peer must never forget, and how votes are counted when some have forgotten their logs.

A vote does two jobs. It keeps a term to one leader, which needs only the ballot. It also vouches
that the candidate holds all that the voter ever acknowledged, which needs a whole log. A peer that
has lost entries still does the first job, but not the second.
"""

from msgspec import Struct, field

from jetray.raft.members import Membership


class HardState(Struct, frozen=True):
    """Kept on disk, for memory groups too. No message leaves a peer until its ballot is saved."""

    peer: int = field(name="peer")
    # The newest it has held, in case the log loses it.
    membership: Membership = field(name="membership")
    term: int = field(name="term", default=0)
    voted_for: int | None = field(name="voted_for", default=None)
    # The term in which the group last went on after losing committed entries.
    epoch: int = field(name="epoch", default=0)
    # Rises with each loss of the log, so that older acks are known as void.
    incarnation: int = field(name="life", default=0)
    log_intact: bool = field(name="whole", default=True)
    # Its log has held an entry, so an empty one is a lost one.
    has_logged: bool = field(name="logged", default=False)
