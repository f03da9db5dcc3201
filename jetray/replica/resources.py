"""Amounts of memory and storage, as a node's actors report them and meta compares them."""

from msgspec import Struct

UNLIMITED_BYTES = 1 << 62


class Resources(Struct, frozen=True):
    """The bytes of memory streams and of file streams, as a usage or as a limit."""

    memory: int = 0
    storage: int = 0

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(self.memory + other.memory, self.storage + other.storage)

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(self.memory - other.memory, self.storage - other.storage)

    def of(self, in_memory: bool) -> int:
        return self.memory if in_memory else self.storage


UNLIMITED = Resources(UNLIMITED_BYTES, UNLIMITED_BYTES)


class Full(Struct, frozen=True, omit_defaults=True):
    """Whether a node has no room for writes to memory streams, and to file streams."""

    memory: bool = False
    storage: bool = False

    def of(self, in_memory: bool) -> bool:
        return self.memory if in_memory else self.storage
