"""What replicas send one another on `Channel.TRANSFER`."""

from msgspec import field

from jetray.raft.messages import PeerMessage


class SnapshotChunk(PeerMessage, tag="Chunk"):
    """A piece of a snapshot. One is on its way at a time, and is repeated until it is `SnapshotAck`."""

    epoch: int
    transfer_id: int = field(name="transfer")
    last_included: tuple[int, int] = field(name="at")  # the checkpoint's term and index
    number: int
    data: bytes | None  # None after the last


class SnapshotAck(PeerMessage, tag="Taken"):
    transfer_id: int = field(name="transfer")
    number: int
    more: bool  # false once the snapshot is installed, or is not wanted


class RepairRequest(PeerMessage, tag="AskRepair"):
    epoch: int
    sequences: bytes  # a serialized bitmap


class RepairResponse(PeerMessage, tag="Copies"):
    epoch: int
    data: bytes


class ErasureQuery(PeerMessage, tag="AskErased"):
    """From a leader, until the peer has answered that these erased messages have left its files."""

    sequences: bytes  # a serialized bitmap


class ErasureAck(PeerMessage, tag="Erased"):
    sequences: bytes


TransferMessage = (
    SnapshotChunk | SnapshotAck | RepairRequest | RepairResponse | ErasureQuery | ErasureAck
)
