"""Converts a consumer's state to the form that a backup stores.

The consumer's own state is only read.
"""

from jetray.backup.format import archive
from jetray.backup.format.archive import ParkedKey, PendingDelivery, SequencePair
from jetray.consumer.state.delivery_state import DeliveryState
from jetray.consumer.state.group_state import KEY


def backup_state(state: DeliveryState, max_deliver: int) -> archive.ArchivedConsumerState:
    """Return the state as a backup stores it.

    A message that has used up its deliveries is listed as redelivered, and not as pending. Replays
    are left out: their dead letters are still in their stream, and can be replayed again.
    """
    group = state.group
    parked = {
        seq: ParkedKey(group.leases[seq][KEY], why, state.errors.get(seq, b"").decode())
        for seq, why in group.parked.items()
    }
    pending = {s: PendingDelivery(*state.consumer_seq_and_time(s)) for s in state.pending_originals}
    pending |= dict.fromkeys(group.skipped, PendingDelivery(state.consumer_seq, state.clock_ns))
    for seq in group.obsolete:  # acked or gone, and kept only to block its key
        if seq not in parked:
            pending.pop(seq, None)
    again = {seq: retry.deliveries - 1 for seq, retry in state.retries.items() if seq in pending}
    redelivered = {seq: count for seq, count in again.items() if count > 0}
    redelivered |= dict.fromkeys(state.exhausted, max(max_deliver, 1))
    delivered = SequencePair(state.consumer_seq, state.cursor)
    floor = SequencePair(state.floor_consumer_seq, state.ack_floor_seq)
    unless_empty = pending or None, redelivered or None, parked or None
    return archive.ArchivedConsumerState(delivered, floor, *unless_empty)
