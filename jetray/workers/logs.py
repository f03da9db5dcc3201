"""A worker's logging.

Exceptions often quote payloads, so control codes in their text are escaped.
"""

import logging

from jetray.terminal import indent_traceback, log_to_stderr


def log_as(worker: str) -> None:
    """Log to stderr under this name, unless the handler's module has set up logging."""
    log_to_stderr(f"%(asctime)s {worker.replace('%', '%%')} %(message)s")


def escape_traceback(record: logging.LogRecord) -> bool:
    """Escape a record's traceback. As a filter, it also covers the handler's own formatters."""
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        record.exc_text = indent_traceback("", traceback).removeprefix("\n")
    return True
