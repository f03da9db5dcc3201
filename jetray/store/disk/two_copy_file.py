"""Files that are kept in two copies, so that losing or tearing one copy loses nothing.

`TwoCopyFile` has the rules, for the store's files and for a node's identity and catalog alike: read
the newest intact copy, and never put both copies at risk at once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from jetray.store.disk.files import read_sealed
from jetray.store.disk.interface import Disk
from jetray.store.errors import Damaged
from jetray.store.format.records import seal

Name = TypeVar("Name")
Value = TypeVar("Value")

_GENERATION_BYTES = 8


class TwoCopyFile(Generic[Name]):
    """Chooses which copy to believe, and which to write first. Its user supplies format and I/O."""

    def __init__(self, names: Sequence[Name]) -> None:
        self.names = list(names)
        self.stale: list[Name] = []  # missing, damaged or out of date when they were last read
        self.write_order = list(names)  # the last holds the newest value that is known intact

    def read_newest(
        self,
        read: Callable[[Name], Value | None],
        rank: Callable[[Value], Any],
        damage: type[Exception] = Damaged,
    ) -> Value | None:
        """Return the intact copy that ranks highest, or None if there is no copy.

        `read` returns None for a copy that is absent, and raises `damage` for a bad one. That error
        is raised again only if neither copy is intact. Any other error is raised at once.
        """
        values: dict[Name, Value] = {}
        errors = []
        for name in self.names:
            try:
                if (value := read(name)) is not None:
                    values[name] = value
            except damage as error:
                errors.append(error)
        newest = max(values.values(), key=rank, default=None)
        self.stale = [name for name in self.names if name not in values or values[name] != newest]
        self.write_order = sorted(self.names, key=lambda name: name not in self.stale)
        if errors and not values:
            raise errors[0]
        return newest

    def in_turn(self) -> Iterator[Name]:
        """Yield each copy to be written, a stale one first, which repairs it.

        The caller makes one copy durable before it asks for the next. If it gives up, the copy that
        it was writing comes first the next time, so the intact one is never overwritten before it.
        """
        for _ in self.names:
            yield self.write_order[0]
            self.write_order.reverse()
        self.stale = []


class SealedTwoCopyFile(TwoCopyFile[str]):
    """A value on a `Disk`, in `NAME.a` and `NAME.b`. Each is sealed, with a generation number.

    To replace both copies by renaming: `write` the `staged` files, sync, `publish`, and sync the
    directory.
    """

    def __init__(self, disk: Disk, name: str) -> None:
        super().__init__([f"{name}.a", f"{name}.b"])
        self.staged = [f"{copy}.new" for copy in self.names]
        self._disk = disk
        self._generation = 0

    def exists(self) -> bool:
        return not set(self.names).isdisjoint(self._disk.names())

    def load(self) -> bytes:
        """Return the newest value. Raises `Damaged` if neither copy is readable."""
        # A body begins with its generation, big-endian, so the newer one is also the greater.
        newest = self.read_newest(lambda name: read_sealed(self._disk, name) or None, bytes)
        if newest is None:
            raise Damaged(f"neither {' nor '.join(self.names)} is readable")
        generation = int.from_bytes(newest[:_GENERATION_BYTES], "big")
        self._generation = max(self._generation, generation)
        return newest[_GENERATION_BYTES:]

    def seal(self, value: bytes) -> bytes:
        """Encode a copy's content, with a generation above any before it."""
        self._generation += 1
        return seal(self._generation.to_bytes(_GENERATION_BYTES, "big") + value)

    def write(self, names: list[str], value: bytes) -> None:
        """Write both copies at once, under names that nothing relies on yet."""
        sealed = self.seal(value)
        for name in names:
            self._disk.write(name, 0, sealed)

    def publish(self) -> None:
        for staged, name in zip(self.staged, self.names, strict=True):
            self._disk.rename(staged, name)
        self.stale = []

    def repair(self) -> None:
        """Overwrite the stale copy with the other."""
        stale, intact = self.write_order
        if body := read_sealed(self._disk, intact):
            self._disk.write(stale, 0, seal(body))
