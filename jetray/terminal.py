"""Escapes control codes in what commands print and what logs record.

Names, subjects, keys and payloads come from clients. A terminal would obey the codes in them, and a
line break in one would let it pass for another line of a log.
"""

import json
import logging
import sys
from typing import Any, TextIO, cast

_CONTROL_CODES = {
    code: ascii(chr(code))[1:-1]
    for code in [*range(0x20), *range(0x7F, 0xA0)]
    if chr(code) not in "\n\t"
}


def plain(text: str) -> str:
    r"""`text` on one line, with each unprintable character as an escape such as `\x1b`."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def plain_json(document: str) -> str:
    """Escape the unprintable characters in a JSON document's strings. Its value is unchanged."""
    return "".join(
        each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1] for each in document
    )


def indent_traceback(line: str, traceback: str) -> str:
    """Indent a traceback under a log line, so that no line of it can pass for a record."""
    return "\n    ".join([line, *map(plain, traceback.split("\n"))])


class PlainFormatter(logging.Formatter):
    """Formats a log record as one line, with any traceback indented under it."""

    def format(self, record: logging.LogRecord) -> str:
        record.message, record.asctime = record.getMessage(), self.formatTime(record, self.datefmt)
        line = plain(self.formatMessage(record))
        if record.exc_info:
            return indent_traceback(line, self.formatException(record.exc_info))
        return line


def log_to_stderr(line_format: str) -> None:
    """Call `logging.basicConfig` with a `PlainFormatter`."""
    handler = logging.StreamHandler()
    handler.setFormatter(PlainFormatter(line_format))
    logging.basicConfig(handlers=[handler])


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(str.translate(text, _CONTROL_CODES))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def escape_standard_streams() -> None:
    """Make stdout and stderr escape every control code but line breaks and tabs."""
    sys.stdout = cast(TextIO, _EscapingStream(unescaped(sys.stdout)))
    sys.stderr = cast(TextIO, _EscapingStream(unescaped(sys.stderr)))


def unescaped(stream: TextIO) -> TextIO:
    """Return the underlying stream, for styled output whose text is already `plain`."""
    return stream.stream if isinstance(stream, _EscapingStream) else stream
