"""Which files still hold something of an erased message, and what it takes to replace them."""

from pyroaring import BitMap64

from jetray.store.log import Log
from jetray.store.messages import Messages
from jetray.store.upkeep import Upkeep

_ANY_SEQUENCE = (0, (1 << 63) - 1)


def mark_strays(log: Log, messages: Messages, upkeep: Upkeep) -> None:
    """Mark the files that may hold something of an erased message, apart from its own.

    A write that was cut from the log, or left unfinished, may be an earlier try of any message.
    """
    cut_short = (each.file for each in log.segments if each.header.replaced_from is not None)
    messages.strays.update(dict.fromkeys([*cut_short, *upkeep.voided], _ANY_SEQUENCE))
    if not messages.erased:
        return
    erased = BitMap64().union(*messages.erased.values())
    for file, (first_seq, last_seq) in messages.strays.items():
        seq = next(erased.iter_equal_or_larger(first_seq), None)
        if seq is not None and seq <= last_seq:
            messages.erased.setdefault(file, BitMap64()).update(erased)


def needs_checkpoint(log: Log, messages: Messages, upkeep: Upkeep) -> bool:
    """Whether the durable checkpoint is too old for every marked file to be replaced."""
    cut, erased = upkeep.cut, messages.erased
    return (
        cut is None
        or any(seqs.intersect(cut.live) or seqs.max() > cut.last_seq for seqs in erased.values())
        or any(each.file in erased for each in log.segments if each.file >= cut.anchor)
        or upkeep.names_unused_files
    )


def erased_among(seqs: BitMap64, messages: Messages, upkeep: Upkeep) -> BitMap64:
    swept = upkeep.swept
    if swept is None:
        return BitMap64()
    dead = BitMap64(seq for seq in seqs if seq <= swept.last_seq and seq not in swept.live)
    for marked in messages.erased.values():
        dead -= marked
    return dead
