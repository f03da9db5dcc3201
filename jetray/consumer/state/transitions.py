"""How each command changes a consumer's `DeliveryState`. Nothing else changes it.

What a command does is part of the stored format, since every replica replays the same log.
"""

from bisect import bisect_left
from itertools import count, repeat
from operator import attrgetter
from typing import Final

from msgspec.structs import replace

from jetray.consumer.state import commands
from jetray.consumer.state.commands import ACK_WAIT, Command
from jetray.consumer.state.delivery_state import DeliveryRun, DeliveryState, Redelivery
from jetray.consumer.state.keyed_state import KeyedState
from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.roaring import BitMap64
from jetray.wire.bitmaps import above, between

_SPARE_RUNS: Final = 64  # finished runs that are always tolerated before the list is rebuilt

_last_seq: Final = attrgetter("last_seq")


def apply_entry(state: DeliveryState, entry: commands.CommandBatch) -> None:
    state.stream_position = entry.position
    for command in entry.commands:
        apply(state, command)


def apply(state: DeliveryState, command: Command) -> None:
    match command:
        case commands.Deliver():
            _deliver(state, command)
        case commands.Ack():
            state.acked_ns = state.clock_ns = command.at_ns
            if command.removes:
                _mark_for_removal(state, command.seqs)
            _finish(state, command.seqs)
        case commands.Grant():
            _grant(state, command)
        case commands.Removed():
            state.unremoved -= command.seqs
        case commands.Redeliver():
            state.consumer_seq += len(command.seqs)
            state.delivered_ns = command.at_ns
            state.redelivered.update(filter(state.delivery_count, command.seqs))
            _set_retries(state, command.seqs, 1, command.at_ns, ACK_WAIT)
        case commands.Undeliver():
            _set_retries(state, command.seqs, -1, command.at_ns, 0)
            once = [seq for seq in command.seqs if state.delivery_count(seq) < 2]
            state.redelivered -= BitMap64(once)
        case commands.Postpone():
            _set_retries(state, command.seqs, 0, command.at_ns, command.delay_ns)
        case commands.Forget():
            _finish(state, command.seqs)
        case commands.Exhaust():
            _remove_pending(state, command.seqs)
            state.exhausted |= command.seqs
        case commands.DeadLetter():
            state.dead_lettering |= dict.fromkeys(command.seqs, command.reason)
        case commands.EndLease():
            state.group.end_leases(command.seqs, command.uncounted)
            _set_retries(state, command.seqs, 0, command.at_ns, command.delay_ns)
        case commands.MarkObsolete():
            state.group.obsolete |= command.seqs
            state.finish_count += 1
            if command.removes:
                _mark_for_removal(state, command.seqs)
        case commands.Park():
            state.group.parked[command.seq] = command.reason
            state.dead_lettering.pop(command.seq, None)
        case commands.Unpark():
            del state.group.parked[command.seq]
            state.group.uncounted[command.seq] = state.delivery_count(command.seq)
            _set_retries(state, [command.seq], 0, state.clock_ns, 0)
        case commands.QueueReplays():
            state.replays.add(command.replays)
        case commands.DeliverReplays():
            _deliver_replays(state, command)
        case commands.FinishReplays():
            state.replays.finish(command.seqs)
        case commands.DeadLettersDeleted():
            state.replays.on_deleted(command.stream, command.copies)
        case commands.Rekey():
            state.group.rekey(command.keys)
        case commands.Supervise():
            state.group.supervised |= command.seqs
        case commands.Suspect():
            state.group.suspects |= command.seqs
        case commands.Blame():
            state.group.blamed[command.seq] = command.delay_ns
        case commands.RecordError():
            state.errors[command.seq] = command.error
        case commands.SetClockOffset():
            state.clock_offset_ns = command.offset_ns
        case commands.Skip():
            state.cursor = command.cursor
        case commands.Restore():
            _restore(state, command.resume, command.at_ns)
            if command.is_group:
                _restore_group(state, command.resume, command.at_ns)
        case commands.Start():
            _start(state, command.cursor)
        case commands.Rebase():
            _rebase(state, command.last_seq)
        case _:
            _apply_keyed(state.keyed, command)


def _apply_keyed(keyed: KeyedState, command: Command) -> None:
    """Apply a command of a group with state. `RecordStore` does what it means for the records."""
    match command:
        case commands.Committed():
            keyed.add_committed(command.numbers)
        case commands.QueueOutputs():
            keyed.queue_outputs(command.stream, command.seqs, command.size_bytes)
        case commands.RemoveOutputs():
            keyed.remove_outputs(command.stream, command.seqs, command.size_bytes, command.stored)
        case commands.OpenTarget():
            keyed.open_target(command.stream, command.stream_group, command.epoch, command.resumed)
        case commands.CloseTarget():
            keyed.targets.pop(command.stream, None)
        case commands.CloseOutbox():
            keyed.closed_until_ns = command.until_ns
        case commands.RecordsRestored():
            keyed.restored_records += command.count


def _deliver(state: DeliveryState, command: commands.Deliver) -> None:
    state.cursor, first = command.seqs.max(), state.consumer_seq + 1
    state.consumer_seq += len(command.seqs)
    state.delivered_ns = state.clock_ns = command.at_ns
    if command.awaits_ack:
        state.pending |= command.seqs
        state.runs.append(DeliveryRun(first, command.at_ns, state.cursor, command.seqs))
    else:
        state.ack_floor_seq, state.floor_consumer_seq = state.cursor, state.consumer_seq
        state.finish_count += 1


def _deliver_replays(state: DeliveryState, command: commands.DeliverReplays) -> None:
    by_seq = state.replays.by_seq
    for number, seq in enumerate(command.seqs, state.consumer_seq + 1):
        by_seq[seq] = replace(by_seq[seq], first_delivery=(number, command.at_ns))
    state.pending.update(command.seqs)
    _set_replay_retries(state, BitMap64(command.seqs), command.at_ns)
    state.consumer_seq += len(command.seqs)
    state.delivered_ns = state.clock_ns = command.at_ns


def _set_replay_retries(state: DeliveryState, seqs: BitMap64, at_ns: int) -> None:
    """Give newly delivered replays their retries, counting on from their dead letters."""
    state.retried |= seqs
    state.redelivered |= seqs
    for seq in seqs:
        earlier = state.replays.earlier_deliveries(seq)
        state.retries[seq] = Redelivery(earlier + 1, at_ns, ACK_WAIT)
        if state.is_group:
            state.group.uncounted[seq] = earlier


def _mark_for_removal(state: DeliveryState, seqs: BitMap64) -> None:
    state.unremoved |= seqs - state.replays.seqs if state.replays.seqs else seqs


def _grant(state: DeliveryState, command: commands.Grant) -> None:
    group, granted, first = state.group, BitMap64(command.seqs), state.consumer_seq + 1
    again, fresh = granted & state.pending, granted - state.pending
    state.is_group = True
    group.keyless += command.keyless
    if again:
        group.unleased -= again
        state.redelivered |= again
        _set_retries(state, list(again), 1, command.at_ns, ACK_WAIT)
    if fresh:
        state.pending |= fresh
        state.cursor = max(state.cursor, fresh.max())
        state.runs.append(DeliveryRun(first, command.at_ns, fresh.max(), fresh))
        group.skipped |= command.skipped
        group.skipped -= fresh
        if state.replays.seqs:
            _set_replay_retries(state, fresh & state.replays.seqs, command.at_ns)
    leases = zip(command.keys, command.members, count(first), repeat(command.at_ns))
    group.leases.update(zip(command.seqs, leases, strict=True))
    state.consumer_seq += len(command.seqs)
    state.delivered_ns = state.clock_ns = command.at_ns


def _set_retries(
    state: DeliveryState, seqs: list[int], more: int, at_ns: int, delay_ns: int
) -> None:
    """Restart the timing of these messages, and add `more` to their delivery counts."""
    state.clock_ns = at_ns
    state.retried.update(seqs)
    for seq in seqs:
        state.retries[seq] = Redelivery(state.delivery_count(seq) + more, at_ns, delay_ns)


def _finish(state: DeliveryState, seqs: BitMap64) -> None:
    """Remove every trace of these messages, which need no further delivery."""
    state.finish_count += 1
    if state.exhausted:
        state.exhausted -= seqs
    if state.redelivered:
        state.redelivered -= seqs
    _remove_pending(state, seqs)
    if state.replays.seqs:
        state.replays.drop(seqs)


def _remove_pending(state: DeliveryState, seqs: BitMap64) -> None:
    """Remove these messages from `pending`, and raise the ack floor as far as it can go."""
    pending = state.pending
    if state.is_group:
        state.group.drop(seqs & pending)
        state.group.skipped -= seqs
    elif not pending:
        return
    originals = state.pending_originals
    lowest = originals.min() if originals else 0
    pending -= seqs
    if originals is not pending:
        originals -= seqs
    if state.retried:
        for seq in seqs & state.retried:
            del state.retries[seq]
        state.retried -= seqs
        if not state.retries:
            state.retries.clear()  # frees its table, which deletions never shrink
    if state.dead_lettering or state.errors:
        for seq in seqs:
            state.dead_lettering.pop(seq, None)
            state.errors.pop(seq, None)
    if state.is_group:
        _raise_group_floor(state)
    elif not originals:
        state.ack_floor_seq, state.floor_consumer_seq = state.cursor, state.consumer_seq
        state.runs.clear()
    elif lowest in seqs:
        lowest = originals.min()
        del state.runs[: bisect_left(state.runs, lowest, key=_last_seq)]
        run = state.runs[0]
        state.ack_floor_seq = lowest - 1
        state.floor_consumer_seq = run.first_consumer_seq + run.seqs.rank(lowest) - 2
    if len(state.runs) > 2 * len(pending) + _SPARE_RUNS:
        state.runs = [run for run in state.runs if run.seqs.intersect(pending)]


def _raise_group_floor(state: DeliveryState) -> None:
    """Raise a group's ack floor. Its runs are in order of time, not of sequence."""
    runs, pending = state.runs, state.pending
    del runs[: next((n for n, run in enumerate(runs) if run.seqs.intersect(pending)), None)]
    sets = filter(None, (state.pending_originals, state.group.skipped))
    state.ack_floor_seq = min(map(BitMap64.min, sets), default=state.cursor + 1) - 1
    state.floor_consumer_seq = runs[0].first_consumer_seq - 1 if runs else state.consumer_seq


def _start(state: DeliveryState, cursor: int) -> None:
    _finish(state, state.unfinished | state.pending | state.replays.seqs)
    state.start_count += 1
    state.group.keyless = 0
    state.cursor = state.ack_floor_seq = cursor
    state.consumer_seq = state.floor_consumer_seq = state.delivered_ns = state.acked_ns = 0


def _restore(state: DeliveryState, resume: RestoredConsumerState, at_ns: int) -> None:
    _start(state, resume.cursor)
    state.consumer_seq, state.clock_ns = resume.delivery, at_ns
    state.ack_floor_seq, state.floor_consumer_seq = resume.floor_seq, resume.floor_delivery
    state.pending, state.retried = BitMap64(resume.pending), BitMap64(resume.pending)
    state.retries = {seq: Redelivery(made, at_ns, 0) for seq, made in resume.pending.items()}
    state.redelivered = BitMap64([seq for seq, made in resume.pending.items() if made > 1])
    state.exhausted = BitMap64(resume.exhausted)
    if state.pending:
        first = state.floor_consumer_seq + 1
        state.runs = [DeliveryRun(first, at_ns, state.pending.max(), state.pending.copy())]


def _restore_group(state: DeliveryState, resume: RestoredConsumerState, at_ns: int) -> None:
    """Keep only parked messages pending. The others go back into their keys' queues."""
    parked = BitMap64(resume.parked) & state.pending
    waiting = state.pending - parked
    _finish(state, waiting)
    state.is_group, state.group.skipped, state.group.unleased = True, waiting, parked
    for seq in parked:
        key, state.group.parked[seq] = resume.parked[seq]
        state.group.leases[seq] = key, "", 0, at_ns
        if seq in resume.errors:
            state.errors[seq] = resume.errors[seq]
    _raise_group_floor(state)


def _rebase(state: DeliveryState, last_seq: int) -> None:
    _finish(state, above(state.unfinished | state.pending | state.replays.seqs, last_seq))
    state.unremoved = between(state.unremoved, 0, last_seq)
    state.cursor = min(state.cursor, last_seq)
    state.ack_floor_seq = min(state.ack_floor_seq, last_seq)
    state.runs = [
        replace(run, last_seq=min(run.last_seq, last_seq), seqs=between(run.seqs, 0, last_seq))
        for run in state.runs
        if run.seqs.min() <= last_seq
    ]
