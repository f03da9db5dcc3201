"""A value kept in two files, each replaced in one step, so that neither is ever torn."""

from jetray.store.damage import Damaged
from jetray.store.disk import Disk
from jetray.store.files import read_sealed
from jetray.store.records import seal


class Twin:
    """To save: `stage`, sync the staged files, `publish`, and sync the directory."""

    def __init__(self, disk: Disk, name: str) -> None:
        self.names = [f"{name}.a", f"{name}.b"]
        self.staged = [f"{copy}.new" for copy in self.names]
        self.sound = True  # at the last `load`, both copies were readable and alike
        self._disk = disk
        self._generation = 0

    def load(self, present: list[str]) -> bytes | None:
        """The newest readable value, or None if `present` has neither file."""
        if not any(name in present for name in self.names):
            return None
        first, second = (read_sealed(self._disk, name) for name in self.names)
        self.sound = first is not None and first == second
        newest = max(first or b"", second or b"", key=lambda body: body[:8])
        if not newest:
            raise Damaged(f"neither {' nor '.join(self.names)} is readable")
        self._generation = max(self._generation, int.from_bytes(newest[:8], "big"))
        return newest[8:]

    def stage(self, value: bytes) -> None:
        self._put(self.staged, value)

    def write(self, value: bytes) -> None:
        """In place: only for a value that nothing depends on yet."""
        self._put(self.names, value)

    def mend(self) -> None:
        """Of a value that never changes: overwrite an unreadable copy with the other."""
        for name, other in (self.names, self.names[::-1]):
            if read_sealed(self._disk, name) is None and (body := read_sealed(self._disk, other)):
                self._disk.write(name, 0, seal(body))

    def publish(self) -> None:
        for staged, name in zip(self.staged, self.names, strict=True):
            self._disk.rename(staged, name)
        self.sound = True

    def _put(self, names: list[str], value: bytes) -> None:
        self._generation += 1
        sealed = seal(self._generation.to_bytes(8, "big") + value)
        for name in names:
            self._disk.write(name, 0, sealed)
