"""Compares what a stream needs with what each node's memory and storage limits leave.

A stream reserves its `max_bytes` on every node of its target. Nodes report their limits and what
they use in their heartbeats.
"""

from typing import NamedTuple

from jetray.meta.catalog.catalog import Asset
from jetray.meta.catalog.proposed import ProposedCatalog
from jetray.meta.placement.liveness import NodeLiveness


class Need(NamedTuple):
    """The memory or the storage that one more replica takes on its node."""

    in_memory: bool = False
    size_bytes: int = 0
    reserves: bool = True  # or else the node's reservations do not matter to it


NO_NEED = Need()


class NodeRoom:
    """Says whether a node has room for a replica, or for a larger reservation."""

    def __init__(self, proposed: ProposedCatalog, liveness: NodeLiveness) -> None:
        self._proposed = proposed
        self._liveness = liveness

    def can_reserve(self, node: str, need: Need) -> bool:
        """Whether a node's limit allows this much beside its reservations, whatever it holds."""
        if not need.reserves or need.size_bytes <= 0:
            return True
        limit_bytes = self._liveness.load(node).limits.of(need.in_memory)
        # A stream above the limit was restored, or is older than the limit. It reserves nothing.
        sizes = self._proposed.reservations(node, need.in_memory).items()
        return self._fits(node, need, sum(size * n for size, n in sizes if size <= limit_bytes))

    def can_take(self, node: str, need: Need) -> bool:
        """Whether a node's limit allows this much beside its reservations, and what it holds."""
        used_bytes = self._liveness.load(node).used.of(need.in_memory)
        return self.can_reserve(node, need) and self._fits(node, need, used_bytes)

    def fits_an_empty_node(self, need: Need) -> bool:
        """Whether any node's limit is as high as this."""
        nodes = self._liveness.heartbeats
        return not nodes or any(self._fits(node, need, 0) for node in nodes)

    def need_of(self, asset: Asset, max_bytes: int | None = None) -> Need:
        """Return what a new replica of an existing asset needs: `max_bytes`, or its size if larger.

        A `max_bytes` that is above every node's limit is left out, or the stream could never move.
        """
        if not asset.is_stream:
            return NO_NEED
        load, in_memory = self._liveness.load, asset.assignment.in_memory
        max_bytes = asset.spec.config.max_bytes if max_bytes is None else max_bytes
        reserved_bytes = max_bytes if self.fits_an_empty_node(Need(in_memory, max_bytes)) else 0
        sizes = [load(node).stream_bytes.get(asset.raft_group, 0) for node in asset.voters]
        return Need(in_memory, max(0, reserved_bytes, *sizes), reserves=reserved_bytes > 0)

    def _fits(self, node: str, need: Need, taken_bytes: int) -> bool:
        limit_bytes = self._liveness.load(node).limits.of(need.in_memory)
        return need.size_bytes <= max(limit_bytes - taken_bytes, 0)
