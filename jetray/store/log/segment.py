"""One file of the log: two copies of a header, and then a record for each entry.

A record is never overwritten. After each sync, one copy of the header is rewritten to say how far
the log is durable, which is how recovery tells damage from a torn tail.
"""

from array import array
from math import inf
from typing import Final

from msgspec import Struct, msgpack

from jetray.store.disk.files import LOG, name_of, read
from jetray.store.disk.interface import Disk
from jetray.store.errors import Damaged, DataLoss
from jetray.store.format.records import RECORD_HEADER_BYTES, peek_record, seal, unseal
from jetray.store.limits import SCAN_BYTES

_COPY_BYTES: Final = 128
HEADER_BYTES: Final = 2 * _COPY_BYTES

_encode: Final = msgpack.Encoder().encode


class SegmentHeader(Struct, array_like=True, frozen=True, gc=False):
    """A segment's place in the chain of segments, and how far the log is durable."""

    file: int
    first_index: int
    previous: int = 0  # the segment that this one continues, replacing it from `first_index` on
    previous_term: int = 0  # of the entry before `first_index`
    synced_index: int = 0
    loss: DataLoss | None = None
    replaced_from: int | None = None  # once a segment that replaces the rest is durable


def encode_header(header: SegmentHeader) -> bytes:
    return seal(_encode(header)).ljust(_COPY_BYTES, b"\0")


class Segment:
    """One segment's header, and the offsets of its entries.

    `offsets` has the start of each entry from the index `offsets_from` on, and the end of the last.
    """

    def __init__(
        self, header: SegmentHeader, offsets_from: int, offset: int = HEADER_BYTES
    ) -> None:
        self.header = header
        self.file = header.file
        self.name = name_of(header.file, LOG)
        self.first_index = header.first_index
        self.offsets_from = offsets_from
        self.offsets = array("Q", [offset])
        # Which copy of the header was written last. The first rewrite goes to copy 0, so that a
        # file that is cut within copy 1 still says that it had synced entries.
        self.header_copy = 1
        self.header_writes = 0

    @classmethod
    def open(cls, disk: Disk, file: int) -> "Segment | None":
        """Read a segment's header, but none of its entries. None if both copies are damaged."""
        data = read(disk, name_of(file, LOG), 0, HEADER_BYTES)
        copies = []
        for copy in (0, 1):
            if body := unseal(data[copy * _COPY_BYTES : (copy + 1) * _COPY_BYTES]):
                header = msgpack.decode(body, type=SegmentHeader)
                if header.file == file:
                    progress = header.synced_index, -(header.replaced_from or inf)
                    copies.append((progress, copy, header))
        if not copies or len(data) < HEADER_BYTES:
            return None
        _, newest, header = max(copies)
        segment = cls(header, header.first_index)
        segment.header_copy = newest
        return segment

    @property
    def last_index(self) -> int:
        return self.offsets_from + len(self.offsets) - 2

    @property
    def end(self) -> int:
        return self.offsets[-1]

    def copy_header(self, opened: "Segment") -> None:
        """Use the header that `open` read, in place of the stand-in made from a manifest."""
        self.header, self.header_copy = opened.header, opened.header_copy

    def write_header(self, disk: Disk, header: SegmentHeader, durable_writes: int) -> None:
        """Overwrite one copy of the header.

        The copies alternate only once the last write is durable, so both are never at risk
        together.
        """
        if durable_writes == self.header_writes:
            self.header_copy ^= 1
        self.header, self.header_writes = header, self.header_writes + 1
        disk.write(self.name, self.header_copy * _COPY_BYTES, encode_header(header))

    def add_entries(self, ends: list[int]) -> None:
        self.offsets.fromlist(ends)

    def truncate(self, from_index: int) -> None:
        del self.offsets[from_index - self.offsets_from + 1 :]

    def forget_offsets(self) -> None:
        """Free the entries' offsets. `find_offsets` reads them again if a follower needs them."""
        self.offsets_from, self.offsets = self.last_index + 1, self.offsets[-1:]

    def find_offsets(self, disk: Disk) -> None:
        """Walk the records before `offsets_from`, reading little more than their heads."""
        found = array("Q")
        offset = start = HEADER_BYTES
        buffer = b""
        for expected in range(self.first_index, self.offsets_from):
            if offset + RECORD_HEADER_BYTES > start + len(buffer):
                start, buffer = offset, read(disk, self.name, offset, SCAN_BYTES)
            index, size_bytes = peek_record(buffer, offset - start)
            if index != expected:
                raise Damaged(f"entry {expected} is missing from {self.name}")
            found.append(offset)
            offset += size_bytes
        self.offsets = found + self.offsets
        self.offsets_from = self.first_index
