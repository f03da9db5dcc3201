"""The names and ids of a store's files, and the pins that keep a file from being removed.

Every file but the checkpoint is named for an id that no other has had. All the files of one id are
kept or removed together. Once the store has closed or failed, no callback runs.
"""

import errno
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from jetray.store.disk.interface import Disk
from jetray.store.errors import Damaged
from jetray.store.format.records import unseal

T = TypeVar("T")

LOG = "log"
PACKED = "msg"
INDEX = "idx"
PART = "part"
PATCH = "fix"
TAIL = "tail"

_NAME = re.compile(rf"(\d{{10,}})\.({LOG}|{PACKED}|{INDEX}|{PART}|{PATCH}|{TAIL})(?:\.(\w+))?")
_UNREADABLE = {errno.ENOENT, errno.EIO, errno.EBADMSG}


def name_of(file: int, kind: str) -> str:
    return f"{file:010}.{kind}"


def parse_name(name: str) -> tuple[int, str] | None:
    """The id and kind of a numbered file."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), match[2]) if match else None


def ids_of(names: Iterable[str], kind: str) -> list[int]:
    return sorted(parsed[0] for parsed in map(parse_name, names) if parsed and parsed[1] == kind)


def size_of(disk: Disk, name: str) -> int:
    """Return a file's size in bytes, or 0 if the file is missing."""
    try:
        return disk.size(name)
    except FileNotFoundError:
        return 0


def read(disk: Disk, name: str, offset: int = 0, size_bytes: int | None = None) -> bytes:
    """Read from a file. A missing or unreadable file gives no bytes, and so fails its checksum."""
    try:
        if size_bytes is None:
            size_bytes = disk.size(name) - offset
        return disk.read(name, offset, size_bytes) if size_bytes > 0 else b""
    except OSError as error:
        if error.errno in _UNREADABLE:
            return b""
        raise


def read_sealed(disk: Disk, name: str) -> bytes | None:
    """Return the body of a sealed file, or None if the file is missing or damaged."""
    return unseal(read(disk, name))


def unless_full(write: Callable[[], object]) -> bool:
    """Call `write`, and return False if it met a full disk. Other errors are raised."""
    try:
        write()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        return False
    return True


class StoreFiles:
    """Allocates file ids, pins files for readers, and runs syncs and jobs until it is closed."""

    def __init__(
        self, disk: Disk, failed: Callable[[OSError], None], on_unpin: Callable[[], None]
    ) -> None:
        self.disk = disk
        self.closed = False
        self.last_id = 0
        self.pins: dict[object, set[int]] = {}
        self._on_unpin = on_unpin
        self._failed = failed

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def reserve_ids(self, through_id: int) -> None:
        self.last_id = max(self.last_id, through_id)

    def pin(self, holder: object, files: Iterable[int]) -> None:
        self.pins.setdefault(holder, set()).update(files)

    def unpin(self, holder: object) -> None:
        if self.pins.pop(holder, None):
            self._on_unpin()

    def close(self) -> None:
        self.closed = True

    def sync(self, names: Sequence[str], directory: bool, done: Callable[[], None]) -> None:
        """Sync files, and then call `done`. A failed sync fails the store instead."""

        def finished(error: OSError | None) -> None:
            if error is not None:
                self.fail(error)
            elif not self.closed:
                done()

        self.disk.sync(names, directory, finished)

    def run(self, job: Callable[[], T], done: Callable[[T | Exception | None], None]) -> None:
        """Run a job off the loop, and give `done` its result, its `OSError` or its `Damaged`."""

        def work() -> T | Damaged | None:
            try:
                return None if self.closed else job()
            except Damaged as damage:
                return damage

        def finished(result: T | Exception | None) -> None:
            if not self.closed:
                done(result)

        self.disk.run(work, finished)

    def fail(self, error: OSError) -> None:
        """Close the store, and report the error. Only the first error is reported."""
        if not self.closed:
            self.closed = True
            self._failed(error)
