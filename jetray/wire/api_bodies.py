"""The bodies and responses of the API calls that only jetray's own actors make.

They are JSON unless a docstring says otherwise. Their field names are part of the wire format.
"""

from msgspec import Struct, field

from jetray.protocol.api.stream_api import Predecessor


class RestoreCommit(Struct, frozen=True):
    """The body of `RESTORE.COMMIT`, from a gateway to meta, in MessagePack."""

    config: bytes
    fingerprint: str
    predecessors: tuple[Predecessor, ...]


class AssetLocation(Struct, frozen=True, omit_defaults=True):
    """Meta's response about a stream or consumer: the claim that a gateway should wait for."""

    raft_group: str = field(name="group")
    revision: int
    changed: bool = False  # the request has created or deleted it
    # A deletion has not been made, since these groups must first drain their outboxes.
    undrained: dict[str, str] = {}  # their Raft groups, by name


class ConsumerLocation(Struct, frozen=True, omit_defaults=True):
    """A stream leader's response about a consumer, which the gateway then asks for its info."""

    raft_group: str = field(name="group")
    name: str
    new_ephemeral: bool = False  # the request has created it, with no durable name


class ConsumerLocationPage(Struct, frozen=True):
    """A stream leader's answer to `CONSUMER.LIST`."""

    total: int
    offset: int
    limit: int
    consumers: list[ConsumerLocation]


class QueueReplaysRequest(Struct, frozen=True):
    """The body of `GROUP.REPLAY.QUEUE`, from a gateway to a consumer."""

    stream: str  # that holds the dead letters
    dead_letters: list[tuple[int, int, bytes]] = field(name="letters")  # sequence, time, headers


class QueueReplaysResponse(Struct, frozen=True):
    """The response to `GROUP.REPLAY.QUEUE`."""

    replayed: int
    skipped: int


class RepublishRequest(Struct, array_like=True):
    """The body of `GROUP.REPLAY.REPUBLISH`, from a gateway to a stream, in MessagePack."""

    subject: bytes
    headers: bytes
    payload: bytes
