"""Tracks which files still hold bytes of erased messages, until those files are replaced."""

from pyroaring import BitMap64

from jetray.store.checkpoint.checkpointer import Checkpointer
from jetray.store.log.raft_log import RaftLog
from jetray.store.messages.live import LiveMessages

_ANY_SEQUENCE = (0, (1 << 63) - 1)


def mark_stray_copies(log: RaftLog, messages: LiveMessages, checkpointer: Checkpointer) -> None:
    """Mark the files that may hold something of an erased message, apart from its own.

    A write that was cut from the log, or left unfinished, may be an earlier try of any message.
    """
    cut_short = (each.file for each in log.segments if each.header.replaced_from is not None)
    messages.stray_copies.update(
        dict.fromkeys([*cut_short, *checkpointer.void_runs], _ANY_SEQUENCE)
    )
    if not messages.erased:
        return
    erased = BitMap64().union(*messages.erased.values())
    for file, (first_seq, last_seq) in messages.stray_copies.items():
        seq = next(erased.iter_equal_or_larger(first_seq), None)
        if seq is not None and seq <= last_seq:
            messages.erased.setdefault(file, BitMap64()).update(erased)


def needs_checkpoint(log: RaftLog, messages: LiveMessages, checkpointer: Checkpointer) -> bool:
    """Whether the durable checkpoint is too old for every marked file to be replaced."""
    cut, erased = checkpointer.durable, messages.erased
    return (
        cut is None
        or any(seqs.intersect(cut.live) or seqs.max() > cut.last_seq for seqs in erased.values())
        or any(each.file in erased for each in log.segments if each.file >= cut.anchor)
        or checkpointer.lists_unused_files
    )


def fully_erased(seqs: BitMap64, messages: LiveMessages, checkpointer: Checkpointer) -> BitMap64:
    swept = checkpointer.last_swept
    if swept is None:
        return BitMap64()
    dead = BitMap64(seq for seq in seqs if seq <= swept.last_seq and seq not in swept.live)
    for marked in messages.erased.values():
        dead -= marked
    return dead
