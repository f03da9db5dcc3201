"""What replicas send one another on `Channel.TRANSFER`."""

from jetray.raft.messages import Addressed


class Chunk(Addressed, tag="Chunk"):
    """A piece of a snapshot. One is on its way at a time, and is repeated until it is `Taken`."""

    epoch: int
    transfer: int
    at: tuple[int, int]  # the checkpoint's term and index
    number: int
    data: bytes | None  # None after the last


class Taken(Addressed, tag="Taken"):
    transfer: int
    number: int
    more: bool  # false once the snapshot is installed, or is not wanted


class AskRepair(Addressed, tag="AskRepair"):
    epoch: int
    sequences: bytes  # a serialized bitmap


class Copies(Addressed, tag="Copies"):
    epoch: int
    data: bytes


class AskErased(Addressed, tag="AskErased"):
    """From a leader, until the peer has answered that these erased messages have left its files."""

    sequences: bytes  # a serialized bitmap


class Erased(Addressed, tag="Erased"):
    sequences: bytes


Transfer = Chunk | Taken | AskRepair | Copies | AskErased | Erased
