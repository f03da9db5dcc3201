"""The `resources` section of the configuration: how much memory and storage a node may use."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_Size = Annotated[int, Meta(ge=0)]
_LEAST_RESERVE_BYTES = 128 << 20
_MOST_RESERVE_BYTES = 1 << 30


class Limits(Struct, frozen=True):
    """How much memory and storage the streams of each node may use."""

    max_memory: _Size | Literal["auto"] = "auto"
    """The most memory that a node's memory streams may use, with their indexes, or reserve with
    `max_bytes`. `auto` is half of the machine's memory, or of its cgroup's limit if that is lower,
    divided among the nodes of one `jetray up`.
    """
    max_storage: _Size | Literal["auto"] = "auto"
    """The most bytes that a node's file streams may hold, or reserve with `max_bytes`. `auto` is
    three quarters of the size of the data directory's file system, divided among the nodes of one
    `jetray up`.
    """
    memory_reserve: _Size | Literal["auto"] = "auto"
    """With less available memory than this in the machine or its cgroup, memory streams refuse
    writes. With less than a quarter of it, file streams do too. `auto` is an eighth of the memory,
    from 128 MiB to 1 GiB. 0 turns this check off.
    """

    def memory_bytes(self, total_bytes: int, nodes: int) -> int:
        """Return `max_memory` for one of so many nodes that share this much memory."""
        return total_bytes // 2 // nodes if self.max_memory == "auto" else self.max_memory

    def storage_bytes(self, total_bytes: int, nodes: int) -> int:
        """Return `max_storage` for one of so many nodes that share a file system of this size."""
        return total_bytes * 3 // 4 // nodes if self.max_storage == "auto" else self.max_storage

    def reserve_bytes(self, total_bytes: int) -> int:
        """Return `memory_reserve` for a machine or a cgroup with this much memory."""
        if self.memory_reserve != "auto":
            return self.memory_reserve
        return min(max(total_bytes // 8, _LEAST_RESERVE_BYTES), _MOST_RESERVE_BYTES)
