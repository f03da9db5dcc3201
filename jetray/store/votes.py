"""The few bytes that a Raft peer must never forget or roll back."""

from collections.abc import Callable

from jetray.store.damage import Damaged as Damaged
from jetray.store.disk import Disk
from jetray.store.twin import Twin

Done = Callable[[OSError | None], None]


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
        if self.data is not None and not self._twin.sound:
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
        if self._saving or not self._waiting or self._closed:
            return
        assert self.data is not None
        self._saving, self._waiting = self._waiting, []
        try:
            self._twin.stage(self.data)
        except OSError as error:
            failure = error
            self._disk.sync([], False, lambda _: self._finish(failure))
        else:
            self._disk.sync(self._twin.staged, False, self._publish)

    def _publish(self, error: OSError | None) -> None:
        if error is not None or self._closed:
            return self._finish(error)
        try:
            self._twin.publish()
        except OSError as failure:
            return self._finish(failure)
        self._disk.sync([], True, self._finish)

    def _finish(self, error: OSError | None) -> None:
        for done in self._saving:
            if not self._closed:
                done(error)
        self._saving = []
        self._start()
