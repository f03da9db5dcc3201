"""Replaces what a stream says and keeps its shape: sizes, token counts, and which were equal.

Every replacement depends on a random key that is never stored, so a guess cannot be checked. Long
values are hashed. Short ones, whose hashes would collide, go through a keyed permutation.
"""

import hashlib
import re
import secrets
import string
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any
from zoneinfo import available_timezones

from jetray.protocol.api import group_api
from jetray.protocol.api.consumer_api import DEAD_LETTER

_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_TEXT = bytes(byte for byte in range(33, 127) if byte not in b".*>/\\${}")
_HEADER_NAME = (string.ascii_lowercase + string.digits + "-_").encode()
_ANY = bytes(range(256))
_TO_ALPHANUMERIC = (_ALPHANUMERIC * 5)[:256]
_HASHED_BYTES = 12
_ROUNDS = 6
_TRIES_PER_SIZE = 200
_REMEMBERED = 1 << 16

_HEADER_LINE = re.compile(
    rb"(?m)^(?:\A(NATS/1\.0(?: \d{3})?)|([!-9;-~]*):)?([ \t]*)((?:[^\r\n]+|\r(?!\n))*+)"
)
_NUMBER = rb"\d{1,20}"
_DURATION = rb"(?i:never)|\d+|(?:[\d.]+(?:[num]?s|m|h))+"
_CRON = (
    rb"(?i:[\d*?/,# -]|sun|mon|tue|wed|thu|fri|sat|jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
)
# Values that steer a server, and say nothing of the data. A publisher may send any other.
_KEPT_VALUES = {
    name: re.compile(pattern)
    for name, pattern in {
        b"KV-Operation": rb"DEL|PURGE",
        b"Nats-Batch-Commit": rb"1|eob",
        b"Nats-Batch-Sequence": _NUMBER,
        b"Nats-Expected-Last-Sequence": _NUMBER,
        b"Nats-Expected-Last-Subject-Sequence": _NUMBER,
        b"Nats-Marker-Reason": rb"MaxAge|Purge|Remove",
        b"Nats-Rollup": rb"(?i:sub|all)",
        b"Nats-Schedule": rb"@at [\d:.TZ+-]+|@every (?:%b)|%b+" % (_DURATION, _CRON)
        + rb"|@(?:yearly|annually|monthly|weekly|daily|midnight|hourly)",
        b"Nats-Schedule-Rollup": rb"sub",
        b"Nats-Schedule-TTL": _DURATION,
        b"Nats-TTL": _DURATION,
    }.items()
}
_ZONE_HEADER = b"Nats-Schedule-Time-Zone"
_SUBJECT_HEADERS = {
    b"Nats-Expected-Last-Subject-Sequence-Subject",
    b"Nats-Schedule-Source",
    b"Nats-Schedule-Target",
    b"Nats-Scheduler",
    b"Nats-Subject",
}
# The names that NATS and jetray define, in lower case. Any other is the user's.
_KEPT_NAMES = {name.lower() for name in (*_KEPT_VALUES, *_SUBJECT_HEADERS, _ZONE_HEADER)} | {
    *(b"nats-" + name for name in b"batch-id counter-sources expected-last-msg-id".split()),
    *(b"nats-" + name for name in b"expected-stream incr last-sequence msg-id msg-size".split()),
    *(
        b"nats-" + name
        for name in b"schedule-next sequence stream stream-source time-stamp".split()
    ),
    *(b"jetray-" + name for name in b"consumer deliveries hops key msg-id reason".split()),
    *(b"jetray-" + name for name in b"error replay sequence stream subject time".split()),
}
_KEPT_FIELDS = {
    "ack_policy",
    "compression",
    "deliver_policy",
    "discard",
    "opt_start_time",
    "pause_until",
    "persist_mode",
    "priority_policy",
    "replay_policy",
    "retention",
    "sample_freq",
    "storage",
}
_NAME_FIELDS = {"deliver_group", "durable_name", "name", "priority_groups"}
_SUBJECT_FIELDS = {
    "deliver",
    "deliver_subject",
    "filter_subject",
    "filter_subjects",
    "src",
    "subjects",
}
_KEPT_METADATA = {
    "_nats.level": re.compile(r"\d+"),
    "_nats.req.level": re.compile(r"\d+"),
    "_nats.ver": re.compile(r"[\d.]+"),
    group_api.KEY: re.compile(r"subject|tokens:[\d, ]+"),
    group_api.ON_DEAD: re.compile(r"continue|hold"),
    group_api.STATE: re.compile(r"true|false"),
}
_STREAM_METADATA = ("_nats.src.stream", "_nats.mirror.stream")
_REMOTE_API = re.compile(rb"(\$JS\.)(.*)(\.API)")
# A transform's token that takes only numbers, and one that ends with a delimiter.
_PLACEHOLDER = re.compile(rb"\$\d+|\{\{\s*\w+\s*\([\d\s,+-]*\)\s*\}\}")
_SPLIT = re.compile(rb"(\{\{\s*split\s*\([\d\s]+,\s*)(.+?)(\s*\)\s*\}\})", re.IGNORECASE)


class Obfuscator:
    """Replaces payloads, subjects, headers and configs, consistently within one backup."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._replacements: dict[tuple[bytes, bytes], bytes] = {}
        self._used: set[bytes] = set()
        self._short_text = lru_cache(_REMEMBERED)(self._short_text_of)
        self._short_name = lru_cache(_REMEMBERED)(partial(self._permuted, alphabet=_HEADER_NAME))

    def payload(self, payload: bytes) -> bytes:
        if len(payload) < _HASHED_BYTES:
            return self._permuted(payload, _ANY)
        return self._hash(payload, len(payload))

    def text(self, text: bytes) -> bytes:
        """Replace a subject token or a header value. Texts that were equal stay equal."""
        if len(text) < _HASHED_BYTES:
            return self._short_text(text)
        return self._hash(text, len(text)).translate(_TO_ALPHANUMERIC)

    def subject(self, subject: bytes) -> bytes:
        tokens = subject.split(b".")
        return b".".join(token if token in (b"*", b">") else self.text(token) for token in tokens)

    def name(self, name: bytes) -> bytes:
        return self._unused(name, b"") if name else name

    def headers(self, block: bytes) -> bytes:
        return _HEADER_LINE.sub(self._header_line, block)

    def header_name(self, name: bytes) -> bytes:
        """Replace a header's name, ignoring letter case as a message group's `header:NAME` does."""
        if not name or name.lower() in _KEPT_NAMES:
            return name
        if len(name) < _HASHED_BYTES and not name.lower().translate(None, _HEADER_NAME):
            return self._short_name(name.lower())
        return self._hash(name.lower(), len(name)).translate(_TO_ALPHANUMERIC).lower()

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Replace a stream's or a consumer's config, dropping a placement that none could meet."""
        return {key: self._field(key, value) for key, value in config.items() if key != "placement"}

    def _field(self, key: str, value: Any) -> Any:
        if key == "metadata" and isinstance(value, dict):
            return dict(self._metadata(key, value) for key, value in value.items())
        if isinstance(value, dict):
            return self.config(value)
        if isinstance(value, list):
            return [self._field(key, item) for item in value]
        if not isinstance(value, str) or key in _KEPT_FIELDS:
            return value
        replace: Callable[[bytes], bytes] = self.text
        if key in _NAME_FIELDS:
            replace = self.name
        elif key in _SUBJECT_FIELDS:
            replace = self.subject
        elif key == "api":
            replace = self._api
        elif key == "dest":
            replace = self._destination
        return replace(value.encode()).decode()

    def _metadata(self, key: str, value: Any) -> tuple[str, Any]:
        text = str(value)
        if key in _KEPT_METADATA and _KEPT_METADATA[key].fullmatch(text):
            return key, text
        if key == group_api.KEY and group_api.is_in_header(text):
            kind, colon, name = text.encode().partition(b":")
            return key, (kind + colon + self.header_name(name)).decode()
        if key == DEAD_LETTER:
            return key, self.subject(text.encode()).decode()
        if key in _STREAM_METADATA:
            return key, self.name(text.encode()).decode()
        return self._field("", key), self._field("", value)

    def _api(self, subject: bytes) -> bytes:
        parts = _REMOTE_API.fullmatch(subject)
        return parts[1] + self.subject(parts[2]) + parts[3] if parts else self.subject(subject)

    def _destination(self, subject: bytes) -> bytes:
        return b".".join(map(self._destination_token, subject.split(b".")))

    def _destination_token(self, token: bytes) -> bytes:
        if parts := _SPLIT.fullmatch(token):
            return parts[1] + self.name(parts[2]) + parts[3]
        return token if _PLACEHOLDER.fullmatch(token) else self.subject(token)

    def _header_line(self, line: re.Match[bytes]) -> bytes:
        name, value = line[2], line[4]
        if name == b"Nats-Expected-Stream":
            value = self.name(value)
        elif not _is_server_directive(name, value):
            value = self.subject(value) if name in _SUBJECT_HEADERS else self.text(value)
        start = line[1] or (b"" if name is None else self.header_name(name) + b":")
        return start + line[3] + value

    def _short_text_of(self, text: bytes) -> bytes:
        # The slash keeps the few that have other characters apart from the permutation's results.
        return self._unused(text, b"/") if text.strip(_TEXT) else self._permuted(text, _TEXT)

    def _unused(self, text: bytes, prefix: bytes) -> bytes:
        """Return a replacement that no other text has.

        It grows by a byte only when there are too many texts of one size to tell apart.
        """
        for attempt in count():
            if (prefix, text) in self._replacements:
                break
            size = len(text) - len(prefix) + attempt // _TRIES_PER_SIZE
            guess = prefix + self._hash(b"%d %b" % (attempt, text), size).translate(
                _TO_ALPHANUMERIC
            )
            if guess not in self._used:
                self._replacements[prefix, text] = guess
                self._used.add(guess)
        return self._replacements[prefix, text]

    def _permuted(self, value: bytes, alphabet: bytes) -> bytes:
        """A Feistel network over the values of this size."""
        radix, size = len(alphabet), len(value)
        if size == 1:
            return bytes([self._shuffled(alphabet)[alphabet.index(value)]])
        number = 0
        for byte in value:
            number = number * radix + alphabet.index(byte)
        ours, theirs = radix ** (size // 2), radix ** (size - size // 2)
        left, right = divmod(number, theirs)
        for step in range(_ROUNDS):
            noise = int.from_bytes(self._hash(b"%d %d %d %d" % (radix, size, step, right), 16))
            left, right, ours, theirs = right, (left + noise) % ours, theirs, ours
        number, digits = left * theirs + right, bytearray()
        for _ in range(size):
            number, digit = divmod(number, radix)
            digits.append(alphabet[digit])
        return bytes(digits)

    def _shuffled(self, alphabet: bytes) -> bytes:
        if (alphabet, b"") not in self._replacements:
            order = sorted(
                alphabet, key=lambda byte: self._hash(b"%d %d" % (len(alphabet), byte), 16)
            )
            self._replacements[alphabet, b""] = bytes(order)
        return self._replacements[alphabet, b""]

    def _hash(self, data: bytes, size: int) -> bytes:
        return hashlib.shake_128(self._key + data).digest(size)


def _is_server_directive(name: bytes | None, value: bytes) -> bool:
    if name == _ZONE_HEADER:
        return value.decode(errors="replace") in _zones()
    return name in _KEPT_VALUES and _KEPT_VALUES[name].fullmatch(value) is not None


_zones = cache(available_timezones)
