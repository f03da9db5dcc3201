"""Builds the responses to `$JETRAY.GROUP.INFO`, `KEYS` and `OUTBOX.INFO`.

Nothing here changes the group.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.waiting import WaitingPulls
from jetray.consumer.groups.commit_handler import CommitHandler
from jetray.consumer.groups.key_queues import KeyQueues
from jetray.consumer.state.group_state import GroupState, Key
from jetray.protocol.api.group_api import GroupInfo, KeyInfo, MemberInfo, quote_key
from jetray.protocol.api.state_api import TargetInfo, TargetState

_DAMAGED = "its value is damaged, and needs repair from another replica, or a forced recovery"


def group_info(context: LeaderContext, queues: KeyQueues, waiting: WaitingPulls) -> GroupInfo:
    group, leased = context.state.group, context.state.leased
    holders = {group.key_of(seq): group.member_of(seq) for seq in leased}
    leases = Counter(holders.values())
    pulling = {str(name): sum(pull.left for pull in tier) for name, tier in waiting.tiers.items()}
    isolating = set(map(group.member_of, chain(group.suspects & leased, group.blamed)))
    members = [
        MemberInfo(name, leases[name], pulling.get(name, 0), name in isolating)
        for name in sorted({*leases, *pulling})
    ]
    delayed = len(queues.busy_keys) - len(holders) - len(group.parked) - queues.retrying_count
    keys = queues.ready_count, len(holders), max(delayed, 0), len(group.parked)
    keyless = group.keyless + queues.keyless_count
    paused = context.config.pause_until_ns > context.replica.now.wall_ns
    held = context.record_store.value_count, context.state.keyed.output_count
    return GroupInfo(*keys, queues.waiting_count, members, keyless, paused, *held)


def keys_in_order(group: GroupState, queues: KeyQueues, offset: int, limit: int) -> Iterator[Key]:
    """Yield a page of keys: parked ones, other busy ones by age, and the rest in their turn."""
    parked = dict.fromkeys(map(group.key_of, group.parked))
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
    behind, pending = queues.waiting_behind(key), queues.busy_keys.get(key)
    damage = _DAMAGED if isinstance(key, bytes) and context.record_store.is_damaged(key) else ""
    if pending is None:
        return KeyInfo(name, "ready", len(behind), behind.min(), reason=damage) if behind else None
    seq = pending[0]
    info = KeyInfo(name, "ready", len(pending) + len(behind), seq, state.delivery_count(seq))
    info.reason, info.error = damage, state.errors.get(seq, b"").decode()
    if seq not in group.unleased:
        info.state, info.holder = "leased", group.member_of(seq)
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


def target_infos(context: LeaderContext, commits: CommitHandler) -> list[TargetInfo]:
    """Describe each of a group's targets, in the order of their names."""
    infos, messages = [], context.replica.messages
    for stream, target in sorted(context.state.keyed.targets.items()):
        if not target.seqs:
            infos.append(TargetInfo(stream, "flowing", 0, 0))
            continue
        status, first = commits.sender.status(stream), target.seqs.min()
        waiting: TargetState = "waiting" if status.problem else "flowing"
        now_ns = context.replica.now.wall_ns
        age_ns = max(now_ns - messages.time_of(first), 0) if first in messages.live else 0
        sizes = len(target.seqs), target.size_bytes, commits.is_full(stream)
        state: TargetState = "blocked" if status.is_blocked else waiting
        infos.append(TargetInfo(stream, state, *sizes, status.problem, age_ns))
    return infos
