"""Gives keys to the pending messages of a group that was stored with case-sensitive header keys.

Such a group took a message with `order-id` to have no `Order-Id` key. If that message is still
pending, later ones of its key must wait for it. So its header is read again, once, before the
group delivers anything.
"""

from itertools import islice

from pyroaring import BitMap64

from jetray.consumer import limits, steps
from jetray.consumer.groups.verdicts import Verdicts
from jetray.consumer.source import Source
from jetray.consumer.tenure import Tenure
from jetray.protocol.group_api import is_in_header, key_reader
from jetray.store.messages import Batch
from jetray.stream.feed_letters import Form


class Rekeying:
    form: Form = "bodies"

    def __init__(self, tenure: Tenure, source: Source, verdicts: Verdicts) -> None:
        self._tenure = tenure
        self._source = source
        self._verdicts = verdicts
        self._keys: dict[int, bytes] = {}

    def advance(self) -> bool:
        """Take the next step. True if deliveries may begin."""
        tenure, state, source = self._tenure, self._tenure.state, self._source
        if source.fetching(self):
            return False
        held = state.holds.held
        unread = state.pending - state.holds.void - BitMap64(self._keys)
        if is_in_header(tenure.config.group_key) and (
            seqs := list(islice((seq for seq in unread if not held[seq][0]), limits.KEYS_AT_ONCE))
        ):
            source.ask(self, seqs)
            return False
        found = {seq: key for seq, key in self._keys.items() if key and seq in held}
        tenure.record(steps.Rekey(found), lazy=not found)
        if found:
            self._verdicts.new_lines()
            source.begin()
        return not found

    def stock(self, batch: Batch) -> None:
        keys = key_reader(self._tenure.config.group_key)(batch.headers)
        self._keys.update(zip(batch.seqs, keys, strict=True))
