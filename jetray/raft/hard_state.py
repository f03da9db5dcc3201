"""The state that a peer must never forget: its term, its vote and its newest membership.

No Raft message leaves a peer until its hard state is on disk.
"""

from msgspec import Struct, field

from jetray.raft.members import Membership


class HardState(Struct, frozen=True):
    """A peer's persistent state. It is kept on disk even when the log is in memory."""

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
