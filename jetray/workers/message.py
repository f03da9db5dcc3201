"""What a handler is given, and what it raises to give a message up or to put it off."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from jetray.workers.effects import Bytes, Duration, Effects, NoState, as_bytes, nanoseconds


@dataclass(frozen=True, slots=True)
class Message:
    """One delivery of a message, as a handler gets it.

    In a group with state, the new value and the outputs are committed with the ack when the handler
    returns, and are discarded if it raises. The defaults are for tests that make one.
    """

    subject: str = ""
    data: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    key: bytes | None = None
    time: datetime = field(default_factory=lambda: datetime.now(UTC))  # when it was stored
    sequence: int = 1  # in its stream. With `deliveries`, it is the handler's fencing token.
    deliveries: int = 1
    replay: bool = False  # it was a dead letter, so its key may have had later messages already
    _effects: Effects | None = field(default=None, repr=False, compare=False)

    @property
    def state(self) -> bytes | None:
        """The key's value, with this handler's own changes, or None if it has none."""
        return self._effects_for("state").read()

    def set_state(self, value: Bytes, ttl: Duration | None = None) -> None:
        """Replace the key's value. With a `ttl`, it is deleted that long after the commit."""
        effects = self._effects_for("set_state")
        effects.write(value if type(value) is bytes else as_bytes(value, "the value"), ttl)

    def delete_state(self) -> None:
        """Delete the key's value, if it has one."""
        self._effects_for("delete_state").write(None, None)

    def publish(
        self, subject: str, data: Bytes = b"", headers: Mapping[str, str] | None = None
    ) -> None:
        """Store a message in the stream that has `subject`, exactly once, after the commit."""
        effects = self._effects_for("publish")
        effects.publish(subject, data if type(data) is bytes else as_bytes(data, "data"), headers)

    def _effects_for(self, use: str) -> Effects:
        if self._effects is None:
            raise NoState(
                f"message.{use} needs a group with state, as `jetray group create --state` makes"
            )
        return self._effects


class Reject(Exception):
    """Raised by a handler to give a message up with no retry. Its text is the reason."""


class Retry(Exception):
    """Raised by a handler to get the message again later, without using up a delivery.

    `after` is a number of seconds or a `timedelta`.
    """

    def __init__(self, reason: str = "", *, after: Duration = 1.0) -> None:
        if not isinstance(reason, str):
            raise TypeError("Retry takes a reason as str, and its delay as after=SECONDS")
        super().__init__(reason)
        self.after_ns = nanoseconds(after, "after", zero_allowed=True)


# A function of one message or of a list of them, or a class whose instances are such functions.
Handler = Callable[[Any], object] | Callable[[], Callable[[Any], object]]
