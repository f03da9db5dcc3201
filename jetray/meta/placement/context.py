"""What the parts of meta's leader share during one term.

The references never change, and only `proposed` writes to `catalog`.
"""

from jetray.meta.catalog.catalog import Catalog
from jetray.meta.catalog.proposed import ProposedCatalog
from jetray.meta.limits import Limits
from jetray.meta.placement.liveness import NodeLiveness
from jetray.meta.placement.placer import Placer
from jetray.meta.placement.room import NodeRoom
from jetray.replica.machine import ReplicaContext


class MetaContext:
    """Gives the reconciler and the request handlers the leader's catalog and its view of nodes."""

    def __init__(
        self, replica: ReplicaContext, committed: Catalog, liveness: NodeLiveness, limits: Limits
    ) -> None:
        self.replica = replica
        self.liveness = liveness
        self.limits = limits
        self.proposed = ProposedCatalog(committed)
        self.catalog = self.proposed.catalog
        self.room = NodeRoom(self.proposed, liveness)
        self.placer = Placer(self.catalog, liveness, self.room)
