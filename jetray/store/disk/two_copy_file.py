"""A value kept in two files, so that losing or tearing one of them loses nothing."""

from jetray.store.disk.files import read_sealed
from jetray.store.disk.interface import Disk
from jetray.store.errors import Damaged
from jetray.store.format.records import seal

_GENERATION_BYTES = 8


class TwoCopyFile:
    """To replace both copies: `write` the `staged` files, sync, `publish`, sync the directory."""

    def __init__(self, disk: Disk, name: str) -> None:
        self.names = [f"{name}.a", f"{name}.b"]
        self.staged = [f"{copy}.new" for copy in self.names]
        self.stale: list[str] = []  # at the last `load`, these were unreadable or out of date
        self._disk = disk
        self._generation = 0

    def load(self, present: list[str]) -> bytes | None:
        """The newest readable value, or None if `present` has neither file."""
        if not any(name in present for name in self.names):
            return None
        bodies = {name: read_sealed(self._disk, name) or b"" for name in self.names}
        newest = max(bodies.values())
        self.stale = [name for name, body in bodies.items() if not body or body != newest]
        if not newest:
            raise Damaged(f"neither {' nor '.join(self.names)} is readable")
        generation = int.from_bytes(newest[:_GENERATION_BYTES], "big")
        self._generation = max(self._generation, generation)
        return newest[_GENERATION_BYTES:]

    def seal(self, value: bytes) -> bytes:
        """What a copy holds, newer than any before it."""
        self._generation += 1
        return seal(self._generation.to_bytes(_GENERATION_BYTES, "big") + value)

    def write(self, names: list[str], value: bytes) -> None:
        sealed = self.seal(value)
        for name in names:
            self._disk.write(name, 0, sealed)

    def publish(self) -> None:
        for staged, name in zip(self.staged, self.names, strict=True):
            self._disk.rename(staged, name)
        self.stale = []

    def repair(self) -> None:
        """Overwrite the stale copy with the other."""
        (stale,) = self.stale
        sound = self.names[1 - self.names.index(stale)]
        if body := read_sealed(self._disk, sound):
            self._disk.write(stale, 0, seal(body))
