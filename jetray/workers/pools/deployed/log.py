"""A deployed pool's log: its controller's records and its workers' output, in two bounded files."""

import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from jetray.files import open_private
from jetray.terminal import PlainFormatter, plain
from jetray.workers.pools.environment import Redactor
from jetray.workers.pools.limits import LOG_BYTES, STEP_S
from jetray.workers.pools.output import Line

_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} ")  # as `logging` writes it


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


class PoolLog(logging.Handler):
    """Writes the log. A line that the disk does not take is dropped, and the pool goes on."""

    def __init__(self, path: Path, redactor: Redactor) -> None:
        super().__init__()
        self.setFormatter(PlainFormatter("%(asctime)s pool %(message)s"))
        self._path = path
        self._redactor = redactor
        self._file: BinaryIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._write(self._redactor.redact(self.format(record)))

    def add_output(self, output: Line) -> None:
        """Add a worker's line, after the time and its name. Those replace any that it has."""
        worker, line = output.worker, output.text
        if (stamp := _TIME.match(line)) and line.startswith(f"{worker} ", stamp.end()):
            line = line[stamp.end() + len(worker) + 1 :]
        at = datetime.now().isoformat(" ", "milliseconds").replace(".", ",")
        self._write(f"{at} {plain(worker)} {line}")

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _write(self, line: str) -> None:
        with suppress(OSError):
            if self._file and self._file.tell() >= LOG_BYTES:
                self._file.close()
                self._file = None
                self._path.replace(_older(self._path))
            self._file = self._file or open(self._path, "ab", 0, opener=open_private)  # noqa: SIM115
            self._file.write(f"{line}\n".encode(errors="backslashreplace"))


def read(path: Path, last: int | None, follow: bool) -> Iterator[str]:
    """Yield the log's lines, or its `last` ones. With `follow`, go on to yield new ones."""
    lines: deque[bytes] = deque(maxlen=last)
    with suppress(FileNotFoundError), open(_older(path), "rb") as older:
        lines.extend(older)
    news = _new_lines(path)
    lines.extend(iter(news.__next__, None))
    for line in lines:
        yield _text(line)
    while follow:
        time.sleep(STEP_S)
        yield from map(_text, iter(news.__next__, None))


def _new_lines(path: Path) -> Iterator[bytes | None]:
    """Yield each whole line as it comes, across rotations, and None whenever there is none."""
    while True:
        try:
            file = open(path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            yield None
            continue
        with file:
            while True:
                is_rotated, line = not _is_at(file, path), file.readline()
                while line.endswith(b"\n"):
                    yield line
                    line = file.readline()
                if is_rotated:
                    break
                file.seek(-len(line), os.SEEK_CUR)
                yield None


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _text(line: bytes) -> str:
    return line.decode(errors="backslashreplace").removesuffix("\n")
