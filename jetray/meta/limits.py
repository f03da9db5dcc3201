"""Meta's limits and timing."""

from msgspec import Struct

NAMES_PAGE = 1024
LIST_PAGE = 256
ASSETS_PER_TURN = 64  # reconciled in one loop turn
# The whole catalog travels in one envelope, and after meta's forced recovery it holds itself too.
CATALOG_BYTES = 56 << 20
ASSET_BYTES = 512  # counted for each, beside its spec and names
HISTORY_BYTES = 8 << 20  # of updates kept for nodes that are behind; others get the whole catalog
HISTORY_UPDATES = 1024
RESEND_S = 0.5  # before what a node lacks is sent again
SHORTAGE_S = 120.0  # a refused placement asks for another node this long
LISTED_MOVES = 1024  # in one answer about the cluster
NAMED_ASSETS = 10  # in one refusal; the rest are counted
REBALANCE_MOVES = 16  # started by one request
RECOVERY_REVISION_GAP = 1 << 32  # more than a lost majority of meta can have used unseen
RECOVERY_PEER_GAP = 1 << 16


class Limits(Struct, frozen=True):
    """Meta's size, its limit on streams, and how long it waits for a silent node."""

    max_streams: int = 100_000
    """The most streams that one account may have. The catalog's fixed size may be reached first."""
    meta_replicas: int = 3
    """The number of replicas to which meta grows as nodes join."""
    offline_s: float = 3.5
    """How long a node may go without a heartbeat before it counts as offline, and gets no new
    replicas.
    """
    node_grace_s: float = 300.0
    """How long a node may go without a heartbeat before its replicas are rebuilt on other nodes."""
