"""What a handler is given, and how it says that a message can never be handled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class Message:
    """One delivery of a group's message, as a handler gets it."""

    subject: str
    data: bytes
    headers: Mapping[str, str]
    key: bytes | None
    time: datetime  # when it was stored
    sequence: int  # in its stream. With `deliveries`, it is the handler's fencing token.
    deliveries: int
    replay: bool = False  # it was a dead letter, so its key may have had later messages already


class Reject(Exception):
    """Raised by a handler to give a message up with no retry. Its text is the reason."""


# A function of one message, or a class whose instances are such functions.
Handler = Callable[[Message], object] | Callable[[], Callable[[Message], object]]
