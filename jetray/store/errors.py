"""The errors that the store raises, and its description of lost data.

A file of an unknown format is never treated as damage, so nothing repairs or replaces it.
"""

import errno
from typing import Final

from msgspec import Struct

# The error numbers that say nothing about the disk's health, and pass once something is freed.
NO_DESCRIPTOR: Final = (errno.EMFILE, errno.ENFILE)
SHORTAGES: Final = (errno.ENOSPC, *NO_DESCRIPTOR)


class Damaged(Exception):
    """Stored bytes are missing, or fail their checksum."""


class UnknownFormat(Exception):
    """A file passes its checksum, but another version of jetray wrote it."""


class DataLoss(Struct, frozen=True, array_like=True):
    """What a replica once had on disk and has no longer. Ranges include both ends.

    More may be gone than the ranges say, when the evidence went with it. A last index or sequence
    below its first one means that nothing is known of where the loss ends.
    """

    first_index: int
    last_index: int
    first_seq: int
    last_seq: int
    checkpoint: bool = False  # the checkpoint, or a part of it, is lost too

    def __str__(self) -> str:
        entries = _span("entries", self.first_index, self.last_index)
        messages = _span("sequences", self.first_seq, self.last_seq)
        return f"{'the checkpoint, ' if self.checkpoint else ''}{entries} and {messages}"


def _span(what: str, first: int, last: int) -> str:
    return f"{what} {first} to {last}" if last >= first else f"any {what} from {first} on"
