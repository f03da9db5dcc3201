"""JetStream's cluster API: requests about peers and moves, and for lists of streams."""

from jetray.protocol.api.api_json import Strict

CLUSTER_NAME = "jetray"


class PeerRequest(Strict, frozen=True):
    """The body of a request that removes or evacuates a peer. `peer` is a node's name or id."""

    peer: str = ""
    peer_id: str = ""


class MoveRequest(Strict, frozen=True):
    """The body of a request to move a stream off `server`, onto a node with these tags."""

    server: str = ""
    cluster: str = ""
    domain: str = ""
    tags: tuple[str, ...] = ()


class StreamPageRequest(Strict, frozen=True):
    """The body of `STREAM.NAMES` and `STREAM.LIST`."""

    offset: int = 0
    subject: str = ""
