"""The file of a Raft peer's hard state: the few bytes that it must never forget or roll back.

The first save creates both copies whole, by renaming. Later ones overwrite them in turn, each only
while the other is intact and durable, which needs no free space and no sync of the directory.
"""

from collections.abc import Callable, Iterator

from jetray.store.disk.interface import Disk
from jetray.store.disk.two_copy_file import SealedTwoCopyFile

Done = Callable[[OSError | None], None]
_Syncs = Iterator[tuple[list[str], bool]]  # a save, which yields the arguments of each `Disk.sync`


class HardStateFile:
    """Loads and saves the encoded hard state, in `vote.a` and `vote.b`.

    `data` is the last value given to `save`, or found on opening, or None. Only `done` says that a
    value is durable: one found on opening may have been left unsynced by a killed process. Opening
    raises `Damaged` if there are copies and none is readable.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._copies = SealedTwoCopyFile(disk, "vote")
        self._waiting: list[Done] = []
        self._saving: list[Done] = []
        self._closed = False
        self.data = self._copies.load() if self._copies.exists() else None
        self._created = self._maybe_unsynced = self.data is not None
        if self.data is not None and self._copies.stale:
            self.save(self.data, lambda error: None)

    def save(self, data: bytes, done: Done) -> None:
        """Make `data` durable, and call `done`. Saves queued behind another share one write."""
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
        self._copies.write(self._copies.staged, data)
        yield self._copies.staged, False
        self._copies.publish()
        yield [], True
        self._created = True

    def _overwrite(self, data: bytes) -> _Syncs:
        if self._maybe_unsynced:
            yield self._copies.write_order[1:], True
        sealed = self._copies.seal(data)
        for name in self._copies.in_turn():
            self._disk.write(name, 0, sealed)
            yield [name], self._maybe_unsynced  # a copy that was missing is a new file
        self._maybe_unsynced = False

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
