"""RestoreCommit."""

from msgspec import Struct, field

from jetray.protocol.api.stream_api import Predecessor


class RestoreCommit(Struct, frozen=True):
    """The body of `RESTORE.COMMIT`, in MessagePack."""

    config: bytes
    fingerprint: str
    predecessors: tuple[Predecessor, ...]


class ConsumerLocation(Struct, frozen=True):
    """A stream's answer to a gateway, which then asks the consumer itself for its info."""

    raft_group: str = field(name="group")
    name: str


class ConsumerLocationPage(Struct, frozen=True):
    total: int
    offset: int
    limit: int
    consumers: list[ConsumerLocation]


class LastGets(Struct, array_like=True, gc=False):
    """From a gateway, as `DIRECT.LAST`: direct gets of the last messages of literal subjects."""

    subjects: list[bytes]
    replies: list[bytes]


class QueueReplaysRequest(Struct, frozen=True):
    """The body of a `QUEUE` request, from a gateway to a consumer."""

    stream: str  # that holds the dead letters
    dead_letters: list[tuple[int, int, bytes]] = field(
        name="letters"
    )  # the sequence, the time and the headers of each


class QueueReplaysResponse(Struct, frozen=True):
    replayed: int
    skipped: int


class RepublishRequest(Struct, array_like=True):
    """The body of a `REPUBLISH` request, from a gateway to a stream, in MessagePack."""

    subject: bytes
    headers: bytes
    payload: bytes
