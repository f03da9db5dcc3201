"""A worker's log. Exceptions often quote payloads, so their text is escaped."""

import logging

from jetray.terminal import indent_traceback, log_to_stderr


def log_as(worker: str) -> None:
    """Log to stderr under this name, unless the handler's module has set up logging."""
    log_to_stderr(f"%(asctime)s {worker.replace('%', '%%')} %(message)s")


def escape_traceback(record: logging.LogRecord) -> bool:
    """A logging filter. It also serves formatters that the handler's module has set up."""
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        record.exc_text = indent_traceback("", traceback).removeprefix("\n")
    return True
