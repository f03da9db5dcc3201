"""A consumer's state as a backup has it."""

from jetray.backup.archive import ConsumerState, Mark, Parked, Pending
from jetray.consumer.state import State


def backed_up(state: State, max_deliver: int) -> ConsumerState:
    """A message that has used up its deliveries is listed as redelivered, and not as pending.

    Replays are left out. Their dead letters are still in their stream, and can be replayed again.
    """
    holds = state.holds
    parked = {seq: Parked(holds.held[seq][0], reason) for seq, reason in holds.parked.items()}
    pending = {seq: Pending(*state.delivery_of(seq)) for seq in state.pending_originals}
    pending |= dict.fromkeys(holds.skipped, Pending(state.delivery, state.clock_ns))
    for seq in holds.void:  # acked or gone, and kept only to shut its key
        if seq not in parked:
            pending.pop(seq, None)
    again = {seq: retry.deliveries - 1 for seq, retry in state.retries.items() if seq in pending}
    redelivered = {seq: count for seq, count in again.items() if count > 0}
    redelivered |= dict.fromkeys(state.exhausted, max(max_deliver, 1))
    delivered, floor = (
        Mark(state.delivery, state.cursor),
        Mark(state.floor_delivery, state.floor_seq),
    )
    return ConsumerState(delivered, floor, pending or None, redelivered or None, parked or None)
