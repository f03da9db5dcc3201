"""Events as they are written and read, and the checks that keep their text out of the protocol."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from msgspec import Struct, field

from jetray.protocol import headers, subjects

MESSAGE_ID = "Nats-Msg-Id"
EXPECTED_STREAM = "Nats-Expected-Stream"

# A server closes the connection at a protocol line of over 4,096 bytes, which has the reply
# subject too, and at a message whose headers take it past `max_payload`.
SUBJECT_BYTES = 3072
_OWN_HEADER_BYTES = 1024  # with an aggregate's name on top

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_HEADER_NAME = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_PLAIN_SUBJECT = re.compile(r"[\w-]+(?:\.[\w-]+)*", re.ASCII)


class Event(Struct, frozen=True):
    """A message to store."""

    subject: str
    data: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)


class StoredEvent(Struct, frozen=True):
    """A message as it is read. The sequence of an aggregate's last one is its version."""

    subject: str
    data: bytes
    headers: Mapping[str, str]
    sequence: int
    time_ns: int  # when it was stored, since 1970

    @property
    def time(self) -> datetime:
        """When it was stored, in UTC."""
        return _EPOCH + timedelta(microseconds=self.time_ns // 1000)


class Appended(Struct, frozen=True):
    """The result of an append."""

    version: int  # the sequence of its last event
    duplicate: bool = False  # an earlier try, or an earlier call with this id, stored the events


class Ingested(Struct, frozen=True):
    """The result of an ingest."""

    count: int  # events that the stream took, with any that it knew by their `Nats-Msg-Id`
    last_sequence: int  # of the last event that it stored, or 0 if it stored none


def token(text: str) -> str:
    """Percent-encode any text as one subject token. `urllib.parse.unquote` gives it back."""
    if not text:
        raise ValueError("a subject token cannot be empty")
    return quote(text, safe="").replace(".", "%2E")


def check_filter(text: str) -> None:
    """Refuse text that is not a subject, with or without wildcards."""
    if not isinstance(text, str):
        raise TypeError(f"a subject must be str, not {type(text).__name__}")
    if len(encoded := text.encode()) > SUBJECT_BYTES:
        raise ValueError(f"the subject {text[:40]!r}... is longer than {SUBJECT_BYTES} bytes")
    if not (text.isprintable() and subjects.is_valid_filter(encoded)):
        raise ValueError(
            f"{text!r} is not a subject: it has a space, an unprintable character, an empty token"
            " or a token after '>'. `token` encodes any text as one token"
        )


def check_header(name: str, value: str) -> None:
    """Refuse a header that would not be stored as it is."""
    if not (isinstance(name, str) and isinstance(value, str)):
        raise TypeError(f"the name and the value of header {name!r} must be str")
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a header name: use letters, digits and '-'")
    if "\r" in value or "\n" in value or value != value.strip():
        raise ValueError(f"the value of {name} has a line break, or white space at one end")


def checked_size(event: Event, max_payload: int, *, with_id: bool = False) -> int:
    """Refuse an event that cannot be sent as it is, or else return about how many bytes it has.

    It may have no `Nats-*` header, except for `Nats-Msg-Id` if `with_id`.
    """
    if not isinstance(event, Event):
        raise TypeError(f"an event must be an Event, not {type(event).__name__}")
    subject = event.subject
    if not (type(subject) is str and _is_plain(subject)):
        _check_subject(subject)
    if not isinstance(event.data, bytes):
        raise TypeError(f"an event's data must be bytes, not {type(event.data).__name__}")
    size_bytes = len(event.data)
    for name, value in event.headers.items():
        check_header(name, value)
        if name.lower().startswith("nats-") and not (with_id and name == MESSAGE_ID):
            raise ValueError(f"an event cannot have the header {name}, which instructs the stream")
        size_bytes += len(name) + len(value.encode()) + 4
    if size_bytes > (most := max_payload - _OWN_HEADER_BYTES):
        raise ValueError(
            f"the event on {subject!r} has {size_bytes} bytes, and the server's max_payload"
            f" leaves room for {most}"
        )
    return size_bytes + len(subject)


def own_headers(block: bytes) -> dict[str, str]:
    """Return a stored message's headers, without those that steered its batch."""
    if not block:
        return {}
    return {
        name.decode(errors="replace"): value.decode(errors="replace")
        for name, value in headers.parse(block)
        if not name.startswith((b"Nats-Batch-", b"Nats-Expected-"))
    }


def _is_plain(subject: str) -> bool:
    """Whether a subject surely passes `_check_subject`, which takes several times as long."""
    return len(subject) <= SUBJECT_BYTES and _PLAIN_SUBJECT.fullmatch(subject) is not None


def _check_subject(subject: str) -> None:
    check_filter(subject)
    if subjects.has_wildcards(subject.encode()):
        raise ValueError(f"an event's subject cannot have a wildcard, as {subject!r} does")
    if subject.startswith("$"):
        raise ValueError(f"{subject!r} begins with '$', as the server's own subjects do")
