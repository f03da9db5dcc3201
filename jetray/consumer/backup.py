"""A consumer's state as a backup has it."""

from jetray.backup.archive import ConsumerState, Mark, Pending
from jetray.consumer.state import State


def backed_up(state: State, max_deliver: int) -> ConsumerState:
    """A message that has used up its deliveries is listed as redelivered, and not as pending."""
    pending = {seq: Pending(*state.delivery_of(seq)) for seq in state.pending}
    pending |= dict.fromkeys(state.holds.skipped, Pending(state.delivery, state.clock_ns))
    again = {seq: retry.deliveries - 1 for seq, retry in state.retries.items()}
    redelivered = {seq: count for seq, count in again.items() if count}
    redelivered |= dict.fromkeys(state.exhausted, max(max_deliver, 1))
    delivered, floor = (
        Mark(state.delivery, state.cursor),
        Mark(state.floor_delivery, state.floor_seq),
    )
    return ConsumerState(delivered, floor, pending or None, redelivered or None)
