"""The rules for the leases of supervised members, whose pulls say `jetray_supervised`.

Such a member renews a lease for as long as its handler runs. So a lease that ends with no answer
means that the member's process is gone, and any of the messages that it held may be the cause.
None of them uses up a delivery. Each becomes a suspect, which the next member handles alone, after
it has asked that a crash be blamed on that message. A suspect that keeps killing members before
they can ask is blamed without that.
"""

from collections import Counter
from collections.abc import Callable

from pyroaring import BitMap64

from jetray.consumer import steps
from jetray.consumer.tenure import Tenure
from jetray.protocol import group_api

SPARED_DELIVERIES = 3  # of a suspect, before a lost member that held nothing else is its fault


def extend_to_minimum(tenure: Tenure, seq: int) -> bool:
    """Extend a lease whose `ack_wait` has passed, if that was shorter than the minimum."""
    state = tenure.state
    retry = state.retries.get(seq)
    if seq not in state.holds.supervised or (retry and retry.delay_ns != steps.ACK_WAIT):
        return False
    renewed_ns = retry.at_ns if retry else state.holds.held[seq][3]
    left_ns = renewed_ns + round(group_api.MIN_SUPERVISED_LEASE_S * 1e9) - tenure.clock_ns
    if left_ns > 0:
        tenure.record(steps.Postpone([seq], tenure.clock_ns, left_ns), lazy=True)
    return left_ns > 0


def end_unanswered(tenure: Tenure, seqs: list[int], end_lease: Callable[..., None]) -> int:
    """End the leases of these messages, which timed out or were evicted, and count them."""
    holds, ended, suspects = tenure.state.holds, 0, BitMap64()
    explained = {holds.held[seq][1] for seq in holds.blamed}  # members whose crash has a cause
    culprits = _culprits(tenure, seqs)
    for seq in seqs:
        if seq not in holds.held or seq in holds.resting:
            continue  # its lease ended with that of a message ahead of it in its run
        ended += 1
        spared = seq in holds.supervised and seq not in holds.blamed and seq not in culprits
        if seq in holds.suspects or (spared and holds.held[seq][1] not in explained):
            suspects.add(seq)
        end_lease(seq, holds.blamed.get(seq, 0), spared=spared)
    if suspects := suspects & tenure.state.pending:
        tenure.record(steps.Suspect(suspects))
    return ended


def _culprits(tenure: Tenure, seqs: list[int]) -> set[int]:
    """The suspects among these that were spared often enough, and are a member's only lease."""
    holds = tenure.state.holds
    suspects = [seq for seq in seqs if seq in holds.suspects]
    repeated = [seq for seq in suspects if holds.spared.get(seq, 0) >= SPARED_DELIVERIES]
    if not repeated:
        return set()
    leases = Counter(hold[1] for seq, hold in holds.held.items() if seq not in holds.resting)
    return {seq for seq in repeated if leases[holds.held[seq][1]] == 1}
