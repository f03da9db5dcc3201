"""The few bytes that a Raft peer must never forget or roll back.

The first save creates both copies whole, by renaming. Later ones overwrite them in turn, each only
while the other is sound and durable, which needs no free space and no sync of the directory.
"""

from collections.abc import Callable, Iterator

from jetray.store.disk import Disk
from jetray.store.twin import Twin

Done = Callable[[OSError | None], None]
_Syncs = Iterator[tuple[list[str], bool]]


class VoteFile:
    """`data` is the last value given to `save`, or found on opening, or None.

    Only `done` says that a value is durable: one found on opening may have been left unsynced by
    a killed process. Opening raises `Damaged` if there are copies and none is readable.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._twin = Twin(disk, "vote")
        self._waiting: list[Done] = []
        self._saving: list[Done] = []
        self._closed = False
        self.data = self._twin.load(disk.names())
        self._created = self._inherited = self.data is not None
        self._order = sorted(self._twin.names, key=lambda name: name not in self._twin.stale)
        if self.data is not None and self._twin.stale:
            self.save(self.data, lambda error: None)

    def save(self, data: bytes, done: Done) -> None:
        """Saves that arrive during another share the next write, which holds the last of them."""
        self.data = data
        self._waiting.append(done)
        self._start()

    def close(self) -> None:
        """Drop unfinished saves. Do this before the directory is opened again."""
        self._closed = True

    def _start(self) -> None:
        if self._waiting and not self._saving and self.data is not None:
            self._saving, self._waiting = self._waiting, []
            self._advance(self._overwrite(self.data) if self._created else self._create(self.data))

    def _create(self, data: bytes) -> _Syncs:
        self._twin.write(self._twin.staged, data)
        yield self._twin.staged, False
        self._twin.publish()
        yield [], True
        self._created = True

    def _overwrite(self, data: bytes) -> _Syncs:
        if self._inherited:
            yield self._order[1:], True
        sealed = self._twin.seal(data)
        for _ in range(2):
            self._disk.write(self._order[0], 0, sealed)
            yield self._order[:1], self._inherited  # a copy that was missing is a new file
            self._order.reverse()
        self._inherited = False

    def _advance(self, syncs: _Syncs, error: OSError | None = None) -> None:
        if self._closed:
            return
        try:
            wanted = None if error else next(syncs, None)
        except OSError as refusal:
            failure = refusal
            return self._disk.sync([], False, lambda _: self._advance(syncs, failure))
        if wanted is not None:
            return self._disk.sync(*wanted, lambda error: self._advance(syncs, error))
        for done in self._saving:
            if not self._closed:
                done(error)
        self._saving = []
        self._start()
