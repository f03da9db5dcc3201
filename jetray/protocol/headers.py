"""Header blocks (ADR-4): `NATS/1.0`, perhaps a status, `Name: value` lines, and an empty line.

Blocks come from clients unchecked, so no reader here fails on any bytes. Names keep their letter
case, and `b""` is the absent block.
"""

import re
from collections.abc import Callable, Iterable

VERSION = b"NATS/1.0"

Field = tuple[bytes, bytes]

_CRLF = b"\r\n"
_BLANKS = b" \t"
_LINE_END = re.compile(rb"\r?\n")
ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


def parse(block: bytes) -> list[Field]:
    """Return the fields in their order. A name may repeat."""
    lines = (line.partition(b":") for line in block.split(_CRLF)[1:])
    return [(name, value.strip(_BLANKS)) for name, colon, value in lines if colon]


def lookup(block: bytes, name: bytes) -> bytes | None:
    """Return the first value of a field, without parsing the others."""
    start = block.find(b"\r\n%b:" % name)
    if start < 0:
        return None
    start += len(name) + 3
    end = block.find(_CRLF, start)
    return (block[start:] if end < 0 else block[start:end]).strip(_BLANKS)


def build(fields: Iterable[Field]) -> bytes:
    return b"%b\r\n%b\r\n" % (VERSION, _lines(fields))


def status(code: int, description: bytes = b"", fields: Iterable[Field] = ()) -> bytes:
    """Build the block of a status message, such as `404 No Messages`."""
    first = (b"%b %d %b" % (VERSION, code, description.translate(ON_ONE_LINE))).rstrip()
    return b"%b\r\n%b\r\n" % (first, _lines(fields))


def no_responders(subject: bytes) -> bytes:
    """Build the block of the 503 that answers a request to a subject with no subscriber."""
    return status(503, fields=[(b"Nats-Subject", subject)])


def status_of(block: bytes) -> tuple[int, bytes] | None:
    """Return the code and description of a status message, or None for any other block."""
    code, _, description = block.partition(_CRLF)[0][len(VERSION) :].strip().partition(b" ")
    return (int(code), description.strip()) if len(code) == 3 and code.isdigit() else None


def extend(block: bytes, fields: Iterable[Field]) -> bytes:
    """Return the block, which may be absent, with more fields at its end."""
    return b"%b\r\n%b\r\n" % (block.rstrip(_CRLF) or VERSION, _lines(fields))


def without(block: bytes, unwanted: Callable[[bytes], bool]) -> bytes:
    """Return the block without the unwanted fields, or `b""` if nothing is left.

    Some clients end a line at a bare LF, or trim a name, so no field may hide behind either.
    """
    first, *lines = _LINE_END.split(block)
    kept = [line for line in lines if line and not unwanted(line.partition(b":")[0].strip())]
    return _CRLF.join([first, *kept, _CRLF]) if kept or first not in (VERSION, b"") else b""


def _lines(fields: Iterable[Field]) -> bytes:
    """Format fields. Line breaks in a value become spaces, so that no value can add a field."""
    return b"".join(b"%b: %b\r\n" % (name, value.translate(ON_ONE_LINE)) for name, value in fields)
