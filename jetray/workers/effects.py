"""What a handler does to its key's value, and what it publishes, kept until the commit.

Each change is checked as it is made, so that the handler's own line raises, and one message's
effects always fit in one commit.
"""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import NoReturn

from msgspec import json

from jetray.protocol.api.commit_api import MAX_OUTPUTS, MAX_TTL_NS, VALUE_BYTES, Output
from jetray.protocol.subjects import is_valid_literal

Bytes = bytes | bytearray | memoryview
Duration = float | timedelta  # a number is in seconds

COMMIT_FIELDS_BYTES = 128  # the most that a commit has, apart from its value and its outputs

_HEADER_NAME = re.compile(r"[!-9;-~]+")
_encode = json.Encoder().encode


class NoState(Exception):
    """A handler used state or outputs, and its consumer has none."""


class Effects:
    """One message's view of its key's value, and its outputs."""

    __slots__ = (
        "_keyed",
        "_room_bytes",
        "changed",
        "is_open",
        "output_bytes",
        "outputs",
        "ttl_ns",
        "value",
        "value_bytes",
    )

    def __init__(self, keyed: bool, max_payload: int) -> None:
        self._keyed = keyed
        self._room_bytes = max_payload - COMMIT_FIELDS_BYTES
        self.is_open = False  # its handler is running

    def open(self, value: bytes | None) -> None:
        """Start from the key's value, with no changes."""
        self.is_open = True
        self.value = value
        self.changed = False
        self.ttl_ns = 0
        self.outputs: list[Output] = []
        self.value_bytes = self.output_bytes = 0  # in a commit

    def fresh(self) -> "Effects":
        """Return effects for another call with the same message."""
        return Effects(self._keyed, self._room_bytes + COMMIT_FIELDS_BYTES)

    def read(self) -> bytes | None:
        if not self._keyed:
            _refuse_keyless()
        return self.value

    def write(self, value: bytes | None, ttl: Duration | None) -> None:
        """Replace the value. None deletes it."""
        if not self._keyed:
            _refuse_keyless()
        size_bytes = len(value or b"")
        if size_bytes > VALUE_BYTES:
            raise ValueError(f"a value may have at most {VALUE_BYTES} bytes, not {size_bytes}")
        ttl_ns = 0 if ttl is None else nanoseconds(ttl, "ttl", zero_allowed=False)
        encoded_bytes = (size_bytes + 2) // 3 * 4
        self._check_change(encoded_bytes + self.output_bytes)
        self.value, self.changed = value, True
        self.ttl_ns, self.value_bytes = ttl_ns, encoded_bytes

    def publish(self, subject: str, data: bytes, headers: Mapping[str, str] | None) -> None:
        if not isinstance(subject, str):
            raise TypeError(f"the subject must be str, not {type(subject).__name__}")
        if not is_valid_literal(subject.encode()):
            raise ValueError(f"{subject!r} is not a subject that can be published to")
        if len(self.outputs) >= MAX_OUTPUTS:
            raise ValueError(f"one message may have at most {MAX_OUTPUTS} outputs")
        output = Output(subject, data, _checked_headers(headers) if headers else None)
        output_bytes = self.output_bytes + len(_encode(output)) + 1
        self._check_change(self.value_bytes + output_bytes)
        self.outputs.append(output)
        self.output_bytes = output_bytes

    def _check_change(self, size_bytes: int) -> None:
        if not self.is_open:
            raise RuntimeError("the message's handler has ended, so this would never be committed")
        if size_bytes > self._room_bytes:
            raise ValueError(
                f"the message's value and outputs take {size_bytes} bytes in base64, "
                f"and the server's max_payload leaves room for {self._room_bytes}"
            )


def as_bytes(value: object, name: str) -> bytes:
    """Return a copy of a buffer that could still change. Raises `TypeError` for other types."""
    if isinstance(value, Bytes):
        return bytes(value)
    hint = ": call its encode()" if isinstance(value, str) else ""
    raise TypeError(f"{name} must be bytes, not {type(value).__name__}{hint}")


def nanoseconds(duration: Duration, name: str, zero_allowed: bool) -> int:
    """Check a duration that a handler gave, and convert it."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif not isinstance(duration, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(duration).__name__}")
    if not (0 < duration <= MAX_TTL_NS / 1e9 or (zero_allowed and duration == 0)):
        least = "at least" if zero_allowed else "over"
        raise ValueError(f"{name} must be {least} 0 and at most 100 years, not {duration:g} s")
    return min(max(round(duration * 1e9), 1), MAX_TTL_NS) if duration else 0


def _refuse_keyless() -> NoReturn:
    raise ValueError("the message has no key, so it has no state")


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"a header's name and value must be str, unlike {name!r}: {value!r}")
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a valid header name")
        if name.lower().startswith("nats-"):
            raise ValueError(f"an output may have no Nats-* header, such as {name}")
        if "\r" in value or "\n" in value:
            raise ValueError(f"the value of the header {name} has a line break")
    return dict(headers)
