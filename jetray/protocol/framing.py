"""The NATS client protocol's frames: bytes in, operations out, and messages back to bytes.

How a client's bytes are cut into reads changes nothing but how its publishes are batched.
"""

import re
from functools import lru_cache
from typing import Final

from msgspec import Struct

from jetray.protocol import speedups
from jetray.protocol.speedups import Column, Columns

PING = b"PING\r\n"
PONG = b"PONG\r\n"
OK = b"+OK\r\n"

UNAUTHORIZED = "Authorization Violation"
UNKNOWN_OPERATION = "Unknown Protocol Operation"

Span = tuple[int, int, bytes]  # a start and a stop in a batch, and the sid that they are sent under


class MessageBatch(Struct, gc=False):
    """Messages in columns of equal length, with `b""` for an absent reply or header block."""

    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class Publish(Struct, frozen=True, gc=False):
    """A publish that is not ordinary, so its subject and reply still have to be checked.

    An ordinary publish is spelled in capitals with single spaces and CRLF. No token of its subject
    is empty or starts like a wildcard, and its reply does not start with `$`.
    """

    subject: bytes
    reply: bytes
    header: bytes
    payload: bytes


class Subscribe(Struct, frozen=True, gc=False):
    """A `SUB`. `queue` is empty for a plain subscription."""

    subject: bytes
    queue: bytes
    sid: bytes


class Unsubscribe(Struct, frozen=True, gc=False):
    """An `UNSUB`."""

    sid: bytes
    max_messages: int  # in all, before it ends; 0 to end it now


class Connect(Struct, frozen=True, gc=False):
    """A `CONNECT`, with its JSON still undecoded."""

    options: bytes


class Signal(Struct, frozen=True, gc=False):
    """An operation whose arguments do not matter: `PING`, `PONG`, `+OK`, `-ERR` or `INFO`."""

    verb: bytes


Operation = MessageBatch | Publish | Subscribe | Unsubscribe | Connect | Signal
InboxChange = tuple[
    int, Subscribe | Unsubscribe
]  # with how many of a batch's publishes came before it


class ProtocolError(Exception):
    """A violation that ends the connection. Its text is sent in `-ERR`."""


_P: Final = ord("P")
_H: Final = ord("H")
_VERB = re.compile(
    rb"(H?PUB|SUB|UNSUB|-ERR)[ \t]+|(CONNECT|INFO|PING|PONG|\+OK)[ \t]*", re.IGNORECASE
)
_VERBS = b"PUB HPUB SUB UNSUB -ERR CONNECT INFO PING PONG +OK".split()
_ARGUMENT = re.compile(rb"[^ \t\r]+")
_TOKEN = rb"[^\x00- .*>][^\x00- .]*+"
_ORDINARY = re.compile(
    rb"(H)?PUB (%b(?:\.%b)*+) (?:([^\x00- $][^\x00- ]*+|) )??(?(1)(\d{1,9}) )(\d{1,9})\r\n"
    % (_TOKEN, _TOKEN)
)
_INBOX = rb"_INBOX(?:\.\w++)++"
_INBOX_CHANGE = re.compile(rb"SUB (%b)  ?(\d++)\r\n|UNSUB (\d++) ?\r\n" % _INBOX)
is_inbox = re.compile(_INBOX).fullmatch


class Codec:
    """Turns one connection's bytes into operations, and the messages for it into bytes.

    `feed` it each read, and then call `next` while it `has_input` and gives an operation.
    """

    def __init__(self) -> None:
        self.logged_in = False  # until then, only `CONNECT` is accepted
        self.with_headers = False
        self.has_input = False  # `next` may have something to give

    def feed(self, data: bytes) -> None:
        raise NotImplementedError

    def next(self) -> Operation | None:
        """Return the next operation, or None until more is fed. Raises `ProtocolError`."""
        raise NotImplementedError

    def read_inbox_changes(self, batch: MessageBatch, most: int) -> list[InboxChange]:
        """Parse up to `most` inbox SUBs and plain UNSUBs, adding their publishes to `batch`."""
        return []

    def encode(self, batch: MessageBatch, spans: list[Span]) -> bytes | bytearray:
        """Return the frames of the messages in the spans.

        Codecs of one class that agree on `with_headers` must give the same bytes.
        """
        raise NotImplementedError


class ClientCodec(Codec):
    """The codec of the NATS client protocol."""

    def __init__(self, max_control_line: int, max_payload: int) -> None:
        super().__init__()
        self._max_line = max_control_line
        self._max_payload = max_payload
        self._data = b""
        self._at = 0
        self._partial = bytearray()  # an unfinished frame, while it is shorter than `_wanted`
        self._wanted = 0

    def feed(self, data: bytes) -> None:
        if self._wanted:
            self._partial += data
            if len(self._partial) >= self._wanted:
                self._data, self._wanted = bytes(self._partial), 0
                self._partial.clear()
        elif self.has_input:
            self._data, self._at = self._data[self._at :] + data, 0
        else:
            self._data = data
        self.has_input = bool(self._data)

    def next(self) -> Operation | None:
        """Return the next operation. Consecutive ordinary publishes come as one `MessageBatch`."""
        data, at = self._data, self._at
        if not data:
            return None
        first = data[at]
        if not self.logged_in and first not in b"Cc":
            raise ProtocolError(UNAUTHORIZED)
        operation: Operation | None = None
        if first in (_P, _H):
            columns: Columns = [], [], [], []
            self._at = _parse_publishes(
                data, at, self._max_line, self._max_payload, self.with_headers, columns
            )
            if self._at > at:
                operation = MessageBatch(*columns)
        if operation is None:
            operation = self._parse_one(data, at)
        if self._at == len(data):
            self._data, self._at, self.has_input = b"", 0, False
        return operation

    def read_inbox_changes(self, batch: MessageBatch, most: int) -> list[InboxChange]:
        data, at, match = self._data, self._at, _INBOX_CHANGE.match
        columns = batch.subjects, batch.replies, batch.headers, batch.payloads
        changes: list[InboxChange] = []
        while (
            (line := match(data, at)) and len(changes) < most and line.end() - at <= self._max_line
        ):
            subject, sid, ended = line.groups(b"")
            change = Unsubscribe(ended, 0) if ended else Subscribe(subject, b"", sid)
            changes.append((len(batch.subjects), change))
            at = _parse_publishes(
                data, line.end(), self._max_line, self._max_payload, self.with_headers, columns
            )
        self.has_input = at < len(data)
        self._data, self._at = (data, at) if self.has_input else (b"", 0)
        return changes

    def encode(self, batch: MessageBatch, spans: list[Span]) -> bytes | bytearray:
        headers = batch.headers if self.with_headers else _no_headers(len(batch.headers))
        return format_messages(batch.subjects, batch.replies, headers, batch.payloads, spans)

    def _parse_one(self, data: bytes, at: int) -> Operation | None:
        verb_match = _VERB.match(data, at)
        if verb_match is None:
            start = data[at : at + 8].upper()
            if not any(verb.startswith(start) for verb in _VERBS):
                raise ProtocolError(UNKNOWN_OPERATION)
            return self._wait_for_bytes(len(start) + 1)
        line_end = data.find(b"\n", verb_match.end())
        line = data[verb_match.end() : line_end if line_end >= 0 else None].removesuffix(b"\r")
        if len(line) > self._max_line or verb_match.end() - at > self._max_line:
            raise ProtocolError("maximum control line exceeded")
        if line_end < 0:
            return self._wait_for_bytes(len(data) - at + 1)
        verb = (verb_match[1] or verb_match[2]).upper()
        if verb.endswith(b"PUB"):
            return self._parse_publish(verb == b"HPUB", _ARGUMENT.findall(line), line_end + 1)
        self._at = line_end + 1
        if verb == b"SUB":
            return _subscribe(_ARGUMENT.findall(line))
        if verb == b"UNSUB":
            return _unsubscribe(_ARGUMENT.findall(line))
        return Connect(line) if verb == b"CONNECT" else Signal(verb)

    def _parse_publish(self, headed: bool, arguments: list[bytes], body: int) -> Publish | None:
        if headed and not self.with_headers:
            raise ProtocolError("message headers not supported")
        names, sizes = arguments[: -1 - headed], arguments[-1 - headed :]
        if len(names) not in (1, 2):
            usage = "a publish takes a subject, a reply if any, and sizes"
            raise ProtocolError(f"Parser Error: {usage}")
        head_size, size = _size(sizes[0]) if headed else 0, _size(sizes[-1])
        if not 0 <= head_size <= size:
            raise ProtocolError("Parser Error: bad or missing size")
        if size > self._max_payload:
            raise ProtocolError("Maximum Payload Violation")
        data, end = self._data, body + size
        if not b"\r\n".startswith(data[end : end + 2]):
            raise ProtocolError(UNKNOWN_OPERATION)
        if len(data) < end + 2:
            return self._wait_for_bytes(max(end, len(data)) + 1 - self._at)
        self._at = end + 2
        reply = names[1] if len(names) == 2 else b""
        return Publish(names[0], reply, data[body : body + head_size], data[body + head_size : end])

    def _wait_for_bytes(self, wanted: int) -> Publish | None:
        """Set an unfinished frame aside, so that it is not parsed again on each read."""
        self._partial += memoryview(self._data)[self._at :]
        self._data, self._at, self._wanted, self.has_input = b"", 0, wanted, False
        return None


@lru_cache(maxsize=1)
def _no_headers(count: int) -> list[bytes]:
    return [b""] * count


def _size(argument: bytes) -> int:
    return int(argument) if len(argument) < 10 and argument.isdigit() else -1


def _subscribe(arguments: list[bytes]) -> Subscribe:
    if len(arguments) not in (2, 3):
        raise ProtocolError("Parser Error: SUB takes a subject, a queue group if any, and a sid")
    return Subscribe(arguments[0], arguments[1] if len(arguments) == 3 else b"", arguments[-1])


def _unsubscribe(arguments: list[bytes]) -> Unsubscribe:
    if len(arguments) not in (1, 2):
        raise ProtocolError("Parser Error: UNSUB takes a sid, and a count if any")
    return Unsubscribe(arguments[0], max(0, _size(arguments[1])) if len(arguments) == 2 else 0)


def match_publishes(
    data: bytes, at: int, max_line: int, max_payload: int, with_headers: bool, columns: Columns
) -> int:
    """Append the complete, ordinary publishes from `at` on, and return where they end."""
    subjects, replies, headers, payloads = columns
    match = _ORDINARY.match
    while line := match(data, at):
        headed, subject, reply, head_size, size = line.groups(b"")
        body = split = line.end()
        end = body + int(size)
        if headed:
            split += int(head_size)
            if not with_headers or split > end:
                break
        if (
            end - body > max_payload
            or body - at - len(headed) - 6 > max_line
            or data[end : end + 2] != b"\r\n"
        ):
            break
        subjects.append(subject)
        replies.append(reply)
        headers.append(data[body:split])
        payloads.append(data[split:end])
        at = end + 2
    return at


def join_messages(
    subjects: Column, replies: Column, headers: Column, payloads: Column, spans: list[Span]
) -> bytes | bytearray:
    """Return the `MSG` and `HMSG` frames for each span's start, stop and sid."""
    frames = []
    for start, stop, sid in spans:
        for i in range(start, stop):
            header, payload = headers[i], payloads[i]
            to = b"%b %b" % (sid, replies[i]) if replies[i] else sid
            if header:
                fields = subjects[i], to, len(header), len(header) + len(payload), header, payload
                frames.append(b"HMSG %b %b %d %d\r\n%b%b\r\n" % fields)
            else:
                frames.append(b"MSG %b %b %d\r\n%b\r\n" % (subjects[i], to, len(payload), payload))
    return b"".join(frames)


def sum_sizes(one: Column, other: Column, start: int, stop: int) -> int:
    """Return the total size of two columns' items from `start` to `stop`."""
    return sum(map(len, one[start:stop] + other[start:stop]))


size_of_columns = speedups.walk_sizes if speedups.COMPILED else sum_sizes
_parse_publishes = speedups.walk_publishes if speedups.COMPILED else match_publishes
format_messages = speedups.write_messages if speedups.COMPILED else join_messages
