"""The disk as the cores see it: one flat directory, owned by one replica.

Reads and writes return at once, as they do from a page cache. Nothing is durable until a `sync`
that began after it has finished: neither a file's bytes nor its creation, new name or removal.
Faults are raised as `OSError`; a full disk has `errno.ENOSPC`.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Disk(Protocol):
    """The file operations that a store needs. Actors, the simulator and tests each implement it."""

    def names(self) -> list[str]:
        """Every file, sorted."""

    def size(self, name: str) -> int: ...

    def read(self, name: str, offset: int, size_bytes: int) -> bytes:
        """Returns fewer bytes only at the end of the file."""

    def write(self, name: str, offset: int, data: bytes) -> None:
        """Creates the file if need be. After an error, any part of `data` may have been written."""

    def truncate(self, name: str, size_bytes: int) -> None: ...

    def rename(self, old: str, new: str) -> None:
        """Replaces `new` in one step."""

    def remove(self, name: str) -> None: ...

    def free_bytes(self) -> int:
        """Space left for this directory. It may be up to a second old.

        Writes may go on below zero, for as long as the node's reserve lasts.
        """

    def sync(
        self, names: Sequence[str], directory: bool, done: Callable[[OSError | None], None]
    ) -> None:
        """Make these files' bytes durable, and then the directory's names if `directory` is set.

        `done` runs on the loop, never within the call. One disk's syncs finish in order.
        """

    def run(self, job: Callable[[], T], done: Callable[[T | OSError], None]) -> None:
        """Run a long job off the loop. It may use the methods above `sync`, on its own files or
        on files that nobody writes. `done` runs on the loop, never within the call.
        """
