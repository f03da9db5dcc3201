"""A node's log file, in its data directory. All of the node's actors append to it.

No text from a client can pass for a record of its own, and a full disk never fails an actor.
"""

import json
import logging
import time
from contextlib import suppress
from io import TextIOWrapper
from logging.handlers import WatchedFileHandler
from pathlib import Path

from jetray.actors.limits import LOG_RESERVE_BYTES, MAX_LOG_BYTES, RESERVE_STEP_BYTES
from jetray.actors.reserve import DiskReserve
from jetray.config.schema import LogConfig
from jetray.files import open_private
from jetray.terminal import indent_traceback, plain, plain_json

FILE = "jetray.log"


class Formatter(logging.Formatter):
    """Formats a record as one line of text or JSON, with control codes escaped."""

    converter = staticmethod(time.gmtime)
    default_time_format = "%Y-%m-%dT%H:%M:%S"
    default_msec_format = "%s.%03dZ"

    def __init__(self, config: LogConfig, node: str, actor: str) -> None:
        super().__init__()
        self.actor = actor
        self._node = node
        self._as_json = config.format == "json"

    def set_actor(self, actor: str) -> None:
        """Name another kind of actor in the records from now on."""
        self.actor = actor

    def format(self, record: logging.LogRecord) -> str:
        at, level, message = self.formatTime(record), record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            fields = {"time": at, "level": level, "node": self._node, "actor": self.actor}
            optional = {"pid": record.process, "message": message, "trace": trace}
            entry = fields | {key: value for key, value in optional.items() if value}
            return plain_json(json.dumps(entry, ensure_ascii=False, separators=(",", ":")))
        line = f"{at} {level:7} {self.actor}[{record.process}] {plain(message)}"
        return indent_traceback(line, trace) if trace else line


class _Handler(WatchedFileHandler):
    """A file handler that drops a record on a failed disk, rather than raise.

    On a full disk it spends the node's reserve, up to `LOG_RESERVE_BYTES` in one process.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / FILE, delay=True)
        self._reserve = DiskReserve(directory)
        self._spent_bytes = 0
        with suppress(OSError):  # now, so that running out of descriptors can be logged
            self.stream = self._open()

    def flush(self) -> None:
        try:
            super().flush()
        except OSError:
            if self._spent_bytes >= LOG_RESERVE_BYTES:
                raise
            self._reserve.spend_on(super().flush)
            self._spent_bytes += RESERVE_STEP_BYTES

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding="utf-8", opener=open_private)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)


def start(directory: Path, config: LogConfig, node: str, actor: str) -> Formatter:
    """Send this process's logging to the node's log file."""
    formatter = Formatter(config, node, actor)
    handler = _Handler(directory)
    handler.setFormatter(formatter)
    for name in ("jetray", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(config.level.upper())
    return formatter


def rotate(directory: Path) -> None:
    """Rename the log if it is too long. Each writer notices, and opens a new one."""
    path = directory / FILE
    with suppress(OSError):
        if path.stat().st_size > MAX_LOG_BYTES:
            path.replace(directory / f"{FILE}.1")


def to_stderr(actor: str) -> None:
    """Send the log of a process that belongs to no node to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(LogConfig(), "", actor))
    logging.getLogger("jetray").addHandler(handler)
    logging.getLogger("jetray").setLevel(logging.INFO)
