"""Replaces what a stream says and keeps its shape: sizes, token counts, and which were equal.

Every replacement depends on a random key that is never stored, so a guess cannot be checked. Long
values are hashed. Short ones, whose hashes would collide, go through a keyed permutation.
"""

import hashlib
import re
import secrets
import string
from collections.abc import Callable
from functools import lru_cache
from itertools import count
from typing import Any

_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_TEXT = bytes(byte for byte in range(33, 127) if byte not in b".*>/\\${}")
_ANY = bytes(range(256))
_TO_ALPHANUMERIC = (_ALPHANUMERIC * 5)[:256]
_HASHED_BYTES = 12
_ROUNDS = 6
_TRIES_PER_SIZE = 200
_REMEMBERED = 1 << 16

_HEADER_LINE = re.compile(
    rb"(?m)^(?:\A(NATS/1\.0(?: \d{3})?)|([!-9;-~]*):)?([ \t]*)((?:[^\r\n]+|\r(?!\n))*+)"
)
# These steer a server, and say nothing of the data.
_KEPT_HEADERS = {
    b"KV-Operation",
    b"Nats-Batch-Commit",
    b"Nats-Batch-Sequence",
    b"Nats-Expected-Last-Sequence",
    b"Nats-Expected-Last-Subject-Sequence",
    b"Nats-Marker-Reason",
    b"Nats-Rollup",
    b"Nats-Schedule",
    b"Nats-Schedule-Rollup",
    b"Nats-Schedule-Time-Zone",
    b"Nats-Schedule-TTL",
    b"Nats-TTL",
}
_SUBJECT_HEADERS = {
    b"Nats-Expected-Last-Subject-Sequence-Subject",
    b"Nats-Schedule-Source",
    b"Nats-Schedule-Target",
    b"Nats-Scheduler",
    b"Nats-Subject",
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
    "api",
    "deliver",
    "deliver_subject",
    "filter_subject",
    "filter_subjects",
    "jetray.dead_letter",
    "src",
    "subjects",
}
_OWN_METADATA = ("_nats.", "jetray.")
_PLACEHOLDER = re.compile(rb"\$\d+|\{\{[^{}]*\}\}")


class Obfuscator:
    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._given: dict[tuple[bytes, bytes], bytes] = {}
        self._taken: set[bytes] = set()
        self._short_text = lru_cache(_REMEMBERED)(self._short_text_of)

    def payload(self, payload: bytes) -> bytes:
        if len(payload) < _HASHED_BYTES:
            return self._permuted(payload, _ANY)
        return self._hash(payload, len(payload))

    def text(self, text: bytes) -> bytes:
        """What is equal as a subject token and as a header value stays so."""
        if len(text) < _HASHED_BYTES:
            return self._short_text(text)
        return self._hash(text, len(text)).translate(_TO_ALPHANUMERIC)

    def subject(self, subject: bytes) -> bytes:
        tokens = subject.split(b".")
        return b".".join(token if token in (b"*", b">") else self.text(token) for token in tokens)

    def name(self, name: bytes) -> bytes:
        return self._unused(name, b"") if name else name

    def headers(self, block: bytes) -> bytes:
        """Names are kept, so that a group's `header:NAME` key still works."""
        return _HEADER_LINE.sub(self._header_line, block)

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Of a stream or a consumer. Placement is dropped, as no cluster would satisfy it."""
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
        elif key == "dest":
            replace = self._destination
        return replace(value.encode()).decode()

    def _metadata(self, key: str, value: Any) -> tuple[str, Any]:
        if not key.startswith(_OWN_METADATA):
            return self._field("", key), self._field("", value)
        return key, self._field(key, value) if key in _SUBJECT_FIELDS else value

    def _destination(self, subject: bytes) -> bytes:
        tokens = subject.split(b".")
        return b".".join(t if _PLACEHOLDER.fullmatch(t) else self.subject(t) for t in tokens)

    def _header_line(self, line: re.Match[bytes]) -> bytes:
        name, value = line[2], line[4]
        if name == b"Nats-Expected-Stream":
            value = self.name(value)
        elif name not in _KEPT_HEADERS:
            value = self.subject(value) if name in _SUBJECT_HEADERS else self.text(value)
        return line[0][: line.start(4) - line.start()] + value

    def _short_text_of(self, text: bytes) -> bytes:
        # The slash keeps the few that have other characters apart from the permutation's results.
        return self._unused(text, b"/") if text.strip(_TEXT) else self._permuted(text, _TEXT)

    def _unused(self, text: bytes, prefix: bytes) -> bytes:
        """It grows by a byte only when there are too many of one size to tell apart."""
        for attempt in count():
            if (prefix, text) in self._given:
                break
            size = len(text) - len(prefix) + attempt // _TRIES_PER_SIZE
            guess = prefix + self._hash(b"%d %b" % (attempt, text), size).translate(
                _TO_ALPHANUMERIC
            )
            if guess not in self._taken:
                self._given[prefix, text] = guess
                self._taken.add(guess)
        return self._given[prefix, text]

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
        if (alphabet, b"") not in self._given:
            order = sorted(
                alphabet, key=lambda byte: self._hash(b"%d %d" % (len(alphabet), byte), 16)
            )
            self._given[alphabet, b""] = bytes(order)
        return self._given[alphabet, b""]

    def _hash(self, data: bytes, size: int) -> bytes:
        return hashlib.shake_128(self._key + data).digest(size)
