"""The state that a peer must never forget: its term, its vote and its newest membership.

No Raft message leaves a peer until its hard state is on disk.
"""

from msgspec import Struct, field, structs

from jetray.raft.members import Membership


class HardState(Struct, frozen=True):
    """A peer's persistent state. It is kept on disk even when the log is in memory."""

    peer: int = field(name="peer")
    # The newest membership that the log has held, in case the log loses it.
    membership: Membership = field(name="membership")
    term: int = field(name="term", default=0)
    voted_for: int | None = field(name="voted_for", default=None)
    # The term in which the group last continued after losing committed entries.
    epoch: int = field(name="epoch", default=0)
    # Rises with each loss of the log, so that a leader disregards this peer's older responses.
    incarnation: int = field(name="life", default=0)
    # False from a loss of entries until the leader has sent them again.
    log_intact: bool = field(name="whole", default=True)
    # The log has held an entry, so an empty log means a loss.
    has_logged: bool = field(name="logged", default=False)

    def after_log_loss(self) -> "HardState":
        return structs.replace(self, log_intact=False, incarnation=self.incarnation + 1)
