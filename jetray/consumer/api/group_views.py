"""Builds the responses to `$JETRAY.GROUP.INFO` and `KEYS`. Nothing here changes the group."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.waiting import WaitingPulls
from jetray.consumer.groups.key_queues import Key, KeyQueues
from jetray.protocol.api.group_api import GroupInfo, KeyInfo, MemberInfo, quote_key


def group_info(context: LeaderContext, queues: KeyQueues, waiting: WaitingPulls) -> GroupInfo:
    state, group = context.state, context.state.group
    leased = state.pending - group.unleased
    holders = {group.leases[seq][0] or seq: group.leases[seq][1] for seq in leased}
    leases = Counter(holders.values())
    asking = {str(name): sum(pull.left for pull in tier) for name, tier in waiting.tiers.items()}
    isolating = {group.leases[seq][1] for seq in chain(group.suspects & leased, group.blamed)}
    members = [
        MemberInfo(name, leases[name], asking.get(name, 0), name in isolating)
        for name in sorted({*leases, *asking})
    ]
    delayed = max(
        len(queues.busy_keys) - len(holders) - len(group.parked) - queues.retrying_count, 0
    )
    keys = queues.ready_count, len(holders), delayed, len(group.parked)
    waiting_messages = len(queues.seqs) + queues.replay_count
    return GroupInfo(*keys, waiting_messages, members, group.keyless + queues.keyless_count)


def key_count(queues: KeyQueues) -> int:
    return (
        len(queues.busy_keys)
        + queues.ready_count
        + len(queues.deferred_keys)
        - queues.retrying_count
    )


def keys_in_order(
    context: LeaderContext, queues: KeyQueues, offset: int, limit: int
) -> Iterator[Key]:
    """Yield a page of keys: parked ones, other busy ones by age, and the rest in their turn."""
    group = context.state.group
    parked = dict.fromkeys(group.leases[seq][0] or seq for seq in group.parked)
    busy = chain(parked, (key for key in queues.busy_keys if key not in parked))
    yield from islice(busy, offset, offset + limit)
    start = max(offset - len(queues.busy_keys), 0)
    stop = max(offset + limit - len(queues.busy_keys), 0)
    yield from islice(queues.idle_keys(), start, stop)


def key_info(context: LeaderContext, queues: KeyQueues, key: Key, problem: str) -> KeyInfo | None:
    """Describe one key, or return None if it has no messages.

    `problem` is why dead letters are not being stored.
    """
    state, group = context.state, context.state.group
    name = quote_key(key).decode() if isinstance(key, bytes) else ""
    behind, key_pending = queues.waiting_behind(key), queues.busy_keys.get(key)
    if key_pending is None:
        return KeyInfo(name, "ready", len(behind), behind.min()) if behind else None
    seq = key_pending[0]
    info = KeyInfo(name, "ready", len(key_pending) + len(behind), seq, state.delivery_count(seq))
    if seq not in group.unleased:
        info.state, info.holder = "leased", group.leases[seq][1]
        info.reason = "its holder has yet to answer" if seq in group.obsolete else ""
    elif seq in group.parked:
        info.state, info.reason = "parked", group.parked[seq].decode(errors="replace")
    elif seq in state.dead_lettering:
        info.state, info.reason = "dead_letter", problem or "its dead letter is being stored"
    else:
        retry = state.retries[seq]
        left_s = (retry.at_ns + retry.delay_ns - context.clock_ns) / 1e9
        if left_s > 0:
            info.state, info.reason = "delayed", f"retry in {left_s:.1f} s"
    return info
