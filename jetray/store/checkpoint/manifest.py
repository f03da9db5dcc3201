"""A checkpoint in its three forms: from the driver, in memory, and on disk (the manifest).

The manifest lists every file that a restart needs, apart from later segments of the log.
"""

from bisect import bisect_right

from msgspec import Struct, field, msgpack
from pyroaring import BitMap64

from jetray.store.disk.files import PART, name_of
from jetray.store.disk.interface import Disk
from jetray.store.disk.two_copy_file import TwoCopyFile
from jetray.store.messages.table import MessageTable

MANIFEST = "checkpoint"


class Checkpoint(Struct, frozen=True):
    """A state machine's encoded state, and the group's membership, as of one log index."""

    index: int = field(name="index")
    term: int = field(name="term")
    members: bytes = field(name="members")
    state: bytes = field(name="state")


class CheckpointState(Struct):
    """The store's state at a checkpoint: the live sequences, the parts, and where replay begins.

    The state stays valid while compaction rewrites the files that hold its messages. A *part* is a
    piece of a state machine's state that has its own file, which many checkpoints share.
    """

    checkpoint: Checkpoint
    live: BitMap64
    last_seq: int
    parts: dict[str, int]
    anchor: int  # the segment and the offset at which the log goes on
    anchor_offset: int
    live_bytes_by_file: dict[int, int] = field(default_factory=dict)

    def messages_in(self, table: MessageTable) -> int:
        """Count the table's messages that had been added by this checkpoint, live or not."""
        return bisect_right(table.seqs, self.last_seq)

    def live_bytes(self, table: MessageTable) -> int:
        if table.file not in self.live_bytes_by_file:
            self.live_bytes_by_file[table.file] = table.bytes_of(table.within(self.live))
        return self.live_bytes_by_file[table.file]

    def disk_bytes(self, table: MessageTable) -> int:
        """Estimate the disk space needed by the table's messages that are live at this checkpoint."""
        live = table.count_in(self.live)
        return table.disk_bytes(live, self.live_bytes(table)) if live else 0


class TableRow(Struct, array_like=True, gc=False):
    """The manifest's entry for one file that holds messages."""

    file: int
    packed: bool
    index_file: int
    live_bytes: int
    first_seq: int
    last_seq: int
    first_offset: int  # of the first record and of the last, for rebuilding the index
    last_offset: int
    compressed: bool = False


class SegmentRow(Struct, array_like=True, gc=False):
    """The manifest's entry for one segment of the log."""

    file: int
    first_index: int
    end: int


class Manifest(Struct):
    """The content of the `checkpoint.a` and `checkpoint.b` files."""

    checkpoint: Checkpoint = field(name="checkpoint")
    live: bytes = field(name="live")
    last_seq: int = field(name="last_seq")
    parts: dict[str, int] = field(name="parts")
    tables: list[TableRow] = field(name="tables")
    # From the base to the checkpoint; the log goes on at the last's end.
    segments: list[SegmentRow] = field(name="segments")
    terms: list[tuple[int, int]] = field(name="terms")
    erased: dict[int, bytes] = field(name="erased")
    last_id: int = field(name="last_id")
    voided: dict[int, list[int]] = field(name="voided", default_factory=dict)
    purged: dict[int, bytes] = field(name="purged", default_factory=dict)
    strays: dict[int, tuple[int, int]] = field(name="strays", default_factory=dict)

    def encode(self) -> bytes:
        return msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        return msgpack.decode(data, type=cls)

    def files(self) -> set[int]:
        """Return the ids of all the files that this manifest lists."""
        return {
            *self.parts.values(),
            *(row.file for row in self.tables),
            *(row.index_file for row in self.tables),
            *(row.file for row in self.segments),
        }


def part_file(disk: Disk, file: int) -> TwoCopyFile:
    return TwoCopyFile(disk, name_of(file, PART))


def read_part(disk: Disk, file: int) -> bytes:
    """Read a checkpoint's part. Raises `Damaged` if neither copy is readable."""
    copies = part_file(disk, file)
    return copies.load(copies.names) or b""
