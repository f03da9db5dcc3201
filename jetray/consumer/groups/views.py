"""What `$JETRAY.GROUP.INFO` and `KEYS` show."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from jetray.consumer.groups.lines import Key, Lines
from jetray.consumer.tenure import Tenure
from jetray.consumer.waiting import Waiting
from jetray.protocol.group_api import GroupInfo, KeyInfo, Member, quoted


def group_info(tenure: Tenure, lines: Lines, waiting: Waiting) -> GroupInfo:
    state, holds = tenure.state, tenure.state.holds
    leased = state.pending - holds.resting
    holders = {holds.held[seq][0] or seq: holds.held[seq][1] for seq in leased}
    leases = Counter(holders.values())
    asking = {str(name): sum(pull.left for pull in tier) for name, tier in waiting.tiers.items()}
    isolating = {holds.held[seq][1] for seq in chain(holds.suspects & leased, holds.blamed)}
    members = [
        Member(name, leases[name], asking.get(name, 0), name in isolating)
        for name in sorted({*leases, *asking})
    ]
    delayed = max(len(lines.busy) - len(holders) - len(holds.parked) - lines.retrying, 0)
    keys = lines.ready, len(holders), delayed, len(holds.parked)
    waiting_messages = len(lines.seqs) + lines.replay_count
    return GroupInfo(*keys, waiting_messages, members, holds.keyless + lines.keyless)


def key_count(lines: Lines) -> int:
    return len(lines.busy) + lines.ready + len(lines.deferred) - lines.retrying


def keys_in_order(tenure: Tenure, lines: Lines, offset: int, limit: int) -> Iterator[Key]:
    """Parked keys, then the others that are busy, oldest first, and then the rest in their turn."""
    holds = tenure.state.holds
    parked = dict.fromkeys(holds.held[seq][0] or seq for seq in holds.parked)
    busy = chain(parked, (key for key in lines.busy if key not in parked))
    yield from islice(busy, offset, offset + limit)
    start = max(offset - len(lines.busy), 0)
    stop = max(offset + limit - len(lines.busy), 0)
    yield from islice(lines.idle_keys(), start, stop)


def key_info(tenure: Tenure, lines: Lines, key: Key, problem: str) -> KeyInfo | None:
    """`problem` is why dead letters are not being stored."""
    state, holds = tenure.state, tenure.state.holds
    name = quoted(key).decode() if isinstance(key, bytes) else ""
    behind, line = lines.waiting_behind(key), lines.busy.get(key)
    if line is None:
        return KeyInfo(name, "ready", len(behind), behind.min()) if behind else None
    seq = line[0]
    info = KeyInfo(name, "ready", len(line) + len(behind), seq, state.deliveries_of(seq))
    if seq not in holds.resting:
        info.state, info.holder = "leased", holds.held[seq][1]
        info.why = "its holder has yet to answer" if seq in holds.void else ""
    elif seq in holds.parked:
        info.state, info.why = "parked", holds.parked[seq].decode(errors="replace")
    elif seq in state.dying:
        info.state, info.why = "dead_letter", problem or "its dead letter is being stored"
    else:
        retry = state.retries[seq]
        left_s = (retry.at_ns + retry.delay_ns - tenure.clock_ns) / 1e9
        if left_s > 0:
            info.state, info.why = "delayed", f"retry in {left_s:.1f} s"
    return info
