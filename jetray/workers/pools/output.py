"""Carries what a worker prints to its pool.

The output goes to a file first. So printing never blocks, and the last lines of a worker that has
crashed can still be fetched.
"""

import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from jetray.terminal import plain
from jetray.workers.pools.environment import Redactor
from jetray.workers.pools.limits import LAST_OUTPUT_BYTES, LINE_CHARACTERS, UNREAD_OUTPUT_BYTES

STDOUT, STDERR = 1, 2

_DROPPED = b"\n[%d bytes of output were dropped]\n"
_LINE_BYTES = 5 * LINE_CHARACTERS  # with room for a secret that begins before the cut


class Output(Struct, frozen=True):
    """A piece of one of a worker's standard streams."""

    stream: int
    data: bytes
    offset: int  # in its file, of what has not been read yet


class Line(Struct, frozen=True):
    """A line that a worker has printed, without secrets or control codes."""

    worker: str
    pid: int
    is_stderr: bool
    text: str


class OutputFile:
    """Takes the place of standard streams, and is emptied as it is read."""

    def __init__(self, directory: Path, stream: int, *others: int) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self._file = os.open(directory / str(stream), flags, 0o600)
        self._stream = stream
        self._offset = 0
        self._dropped_bytes = 0
        self._kept = b""  # the last lines from before the file was emptied, if they are unread
        self._lock = threading.Lock()
        sys.stdout.flush()
        sys.stderr.flush()
        for each in (stream, *others):
            os.dup2(self._file, each)

    @property
    def unread_bytes(self) -> int:
        return os.fstat(self._file).st_size - self._offset + len(self._kept)

    def read(self, most_bytes: int) -> Output:
        with self._lock:
            kept, self._kept = self._kept[:most_bytes], self._kept[most_bytes:]
            data = os.pread(self._file, most_bytes - len(kept), self._offset)
            self._offset += len(data)
            notice = _DROPPED % self._dropped_bytes if self._dropped_bytes else b""
            self._dropped_bytes = 0
            if self._offset > UNREAD_OUTPUT_BYTES // 2 and not self.unread_bytes:
                self._empty()
            return Output(self._stream, notice + kept + data, self._offset)

    def enforce_limit(self) -> None:
        """Drop the unread output, but for its last lines, if the file is too large."""
        with self._lock:
            size_bytes = os.fstat(self._file).st_size
            if size_bytes > UNREAD_OUTPUT_BYTES:
                start = max(size_bytes - LAST_OUTPUT_BYTES, self._offset)
                last = os.pread(self._file, LAST_OUTPUT_BYTES, start)
                if start > self._offset:
                    last = last.partition(b"\n")[2]
                self._dropped_bytes += self.unread_bytes - len(last)
                self._kept = last
                self._empty()

    def _empty(self) -> None:
        os.ftruncate(self._file, 0)
        self._offset = 0


def take_last_output(directory: str, offsets: dict[int, int]) -> dict[int, bytes]:
    """Return the end of a dead worker's unread output, and delete its directory."""
    found = {}
    for stream in (STDOUT, STDERR):
        with suppress(OSError), open(os.path.join(directory, str(stream)), "rb") as file:
            size, offset = file.seek(0, os.SEEK_END), offsets.get(stream, 0)
            offset = offset if offset <= size else 0  # it has been emptied since
            skipped = file.seek(max(offset, size - LAST_OUTPUT_BYTES)) - offset
            if skipped:
                skipped += len(file.readline())
            found[stream] = (_DROPPED % skipped if skipped else b"") + file.read(LAST_OUTPUT_BYTES)
    shutil.rmtree(directory, ignore_errors=True)
    return found


class LineReader:
    """Turns the pieces of one stream into lines, without secrets or control codes."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._unfinished = b""

    def feed(self, data: bytes) -> Iterator[str]:
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        self._unfinished = unfinished[:_LINE_BYTES]
        return map(self._text, lines)

    def finish(self) -> Iterator[str]:
        return self.feed(b"\n" if self._unfinished else b"")

    def _text(self, line: bytes) -> str:
        text = self._redactor.redact(line[:_LINE_BYTES].decode(errors="backslashreplace"))
        if len(text) > LINE_CHARACTERS:
            text = f"{text[:LINE_CHARACTERS]} [cut]"
        text = text.removesuffix("\r").expandtabs()
        return text if text.isprintable() else plain(text)
