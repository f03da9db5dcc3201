"""The bodies of the messages that a group's staged keys deliver next.

They come from two fetches at most, so that one can be under way while the other's are delivered.
A session watches the expiry of only a target's last batch, so the two use a target each.
"""

from jetray.consumer.feed.redelivery_queue import Body, bodies_of
from jetray.wire.batch import StoredBatch
from jetray.wire.consumer_feed import BatchForm


class _Target:
    """Adds what is fetched to a table of bodies."""

    form: BatchForm = "bodies"

    def __init__(self, by_seq: dict[int, Body]) -> None:
        self._by_seq = by_seq

    def on_fetched(self, batch: StoredBatch) -> None:
        self._by_seq.update(bodies_of(batch))


class StagedBodies:
    """Holds the fetched bodies, and knows how many keys the last fetch was for."""

    def __init__(self) -> None:
        self.by_seq: dict[int, Body] = {}  # the dispatcher removes those that it delivers
        self.target = _Target(self.by_seq)  # of the last fetch
        self.last_keys = 0  # they are the last of the staged keys
        self._other_target = _Target(self.by_seq)

    def can_add_to(self, staged_seqs: list[int]) -> bool:
        """Whether the bodies are exactly those of the staged keys, and all from the last fetch."""
        by_seq, count = self.by_seq, len(staged_seqs)
        return len(by_seq) == count <= self.last_keys and all(map(by_seq.__contains__, staged_seqs))

    def begin_fetch(self, keys: int) -> None:
        """Make `target` ready for the bodies of so many newly staged keys."""
        self.target, self._other_target, self.last_keys = self._other_target, self.target, keys
