"""What must hold of any groups once the faults have stopped."""

from jetray.store.errors import Damaged
from jetray.wire.batch import StoredBatch
from jetray.wire.envelope import NODE_MAILBOX, Channel
from tests.sim.fakes.network import kind_of
from tests.sim.fakes.world import Violation

RECOVERY_S = 8  # from the last fault to an acknowledged write
CONVERGENCE_S = 40  # and to every replica being where it is wanted, and up to date
FAILOVER_S = 3  # from the loss of a healthy group's leader to an acknowledged write
COMPARE_CLOCKS_S = 2  # more, if the clocks that answer a new leader disagree
_UPKEEP_S = 120  # for a slow disk to finish rewriting its files
_CALM_S = 3


def describe(cluster, group):
    """Every replica's state, for the message of a failure."""
    lines = []
    for node, replica in cluster.replicas(group).items():
        raft = replica.driver and replica.driver.raft
        ballot = f"\n      {raft.role.name} {raft.hard_state}" if raft else ""
        lines.append(f"\n  {node.id}: {replica.status()}{ballot}")
    return "".join(lines)


def unsettled(cluster, assignment):
    """Why a group is not yet at rest where it is wanted, if it is not."""
    reason = _unsettled(cluster, assignment)
    return reason and f"{assignment.raft_group} {reason}{describe(cluster, assignment.raft_group)}"


def _unsettled(cluster, assignment):
    group = assignment.raft_group
    leader, replicas = cluster.leader(group), cluster.replicas(group)
    if leader is None:
        return "has no leader"
    holders = {node.id: node.holdings[group] for node in cluster.storage if group in node.holdings}
    if (
        not assignment.converged
        or {n: each.peer for n, each in holders.items()} != assignment.peers
    ):
        step = replicas[leader].driver.context.raft_group_view().pending_step
        return f"is on {list(holders)}, not settled on {assignment.peers}: {step}"
    if len(replicas) < len(holders) or any(
        each.assignment != assignment for each in holders.values()
    ):
        return "has replicas that have not heard of its assignment"
    last_index = replicas[leader].status().last_index
    for node, replica in replicas.items():
        status = replica.status()
        if status.problem or not status.log_intact or status.applied_index != last_index:
            return f"is behind on {node.id}"
        # A log of an earlier epoch may be just as long by chance.
        if replica.driver.raft.term != replicas[leader].driver.raft.term:
            return f"is in another term on {node.id}"
    return None


def stored(replica):
    """All the live messages of a replica. Raises `Damaged` until they have been repaired."""
    messages, found = replica.store.messages, StoredBatch([], [], [], [], [])
    rest = list(messages.live)
    while rest:
        batch = messages.read(rest, 1 << 30)
        for column in StoredBatch.__struct_fields__:
            getattr(found, column).extend(getattr(batch, column))
        rest = rest[len(batch.seqs) :]
    return found


def unreadable(cluster, group):
    for node, replica in cluster.replicas(group).items():
        try:
            stored(replica)
        except Damaged as error:
            cluster.call(node, group, lambda driver: None)
            return f"{group} on {node.id} is damaged: {error}"
    return None


def unrest(cluster, assignments):
    reasons = (
        unsettled(cluster, each) or unreadable(cluster, each.raft_group) for each in assignments
    )
    return next(filter(None, reasons), None)


def require_rest(cluster, assignments, within_s=CONVERGENCE_S):
    """`assignments` is a function, as they change until the groups have settled."""

    cluster.world.require("every group settles", lambda: unrest(cluster, assignments()), within_s)


def check_equal(cluster, group, state_of):
    (first, one), *others = cluster.replicas(group).items()
    for node, other in others:
        if stored(one) != stored(other):
            raise Violation(f"{group} has other messages on {node.id} than on {first.id}")
        ours, theirs = state_of(one.driver.machine), state_of(other.driver.machine)
        if ours != theirs:
            raise Violation(f"{group} differs: {ours} on {first.id}, {theirs} on {node.id}")


def require_silence(cluster, chatter):
    """Idle groups come to send nothing but merged pulses, and to write nothing."""
    world, last = cluster.world, {"at_s": cluster.world.now_s, "noise": "", "changes": None}

    def tap(process, envelope):
        if (
            envelope.channel not in (Channel.HEARTBEAT, *chatter)
            and envelope.sender.mailbox != NODE_MAILBOX
        ):
            last.update(at_s=world.now_s, noise=f"{envelope.sender} sends {kind_of(envelope)}")

    def obstacle():
        changes = [each.volume.changes for n in cluster.storage for each in n.holdings.values()]
        if changes != last["changes"]:
            last.update(at_s=world.now_s, noise="a disk is written", changes=changes)
        return last["noise"] if world.now_s - last["at_s"] < _CALM_S else None

    cluster.network.taps.append(tap)
    world.require("idle groups fall silent", obstacle, _UPKEEP_S)
    cluster.network.taps.remove(tap)
