"""What replicas send one another on `Channel.TRANSFER`.

Any of these may be lost, repeated or reordered.
"""

from msgspec import field

from jetray.raft.messages import PeerMessage


class SnapshotChunk(PeerMessage, tag="Chunk"):
    """A piece of a snapshot. One is in flight at a time, repeated until its `SnapshotAck`."""

    epoch: int
    transfer_id: int = field(name="transfer")
    last_included: tuple[int, int] = field(name="at")  # the checkpoint's term and index
    number: int
    data: bytes | None  # None after the last


class SnapshotAck(PeerMessage, tag="Taken"):
    """Answers a `SnapshotChunk`."""

    transfer_id: int = field(name="transfer")
    number: int
    more: bool  # false once the snapshot is installed, or is not wanted


class RepairRequest(PeerMessage, tag="AskRepair"):
    """Asks a peer for its copies of messages that are damaged here."""

    epoch: int
    sequences: bytes  # a serialized bitmap


class RepairResponse(PeerMessage, tag="Copies"):
    """Answers a `RepairRequest` with as many of the messages as fit in a chunk."""

    epoch: int
    data: bytes


class ErasureQuery(PeerMessage, tag="AskErased"):
    """Asks whether erased messages have left a peer's files. The leader repeats it until so."""

    sequences: bytes  # a serialized bitmap


class ErasureAck(PeerMessage, tag="Erased"):
    """Answers an `ErasureQuery` with the sequences that have left the files."""

    sequences: bytes


_Snapshot = SnapshotChunk | SnapshotAck
TransferMessage = _Snapshot | RepairRequest | RepairResponse | ErasureQuery | ErasureAck
