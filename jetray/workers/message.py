"""What a handler is given, and how it says that a message can never be handled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class Message:
    subject: str
    data: bytes
    headers: Mapping[str, str]
    key: bytes | None
    time: datetime  # when it was stored
    sequence: int  # in its stream. With `deliveries`, it is the handler's fencing token.
    deliveries: int
    replay: bool = False  # it was a dead letter, so its key may have had later messages already


class Reject(Exception):
    """Raise it to give a message up with no retry. Its text is the dead letter's reason."""


# A function of one message, or a class whose instances are such functions.
Handler = Callable[[Message], object] | Callable[[], Callable[[Message], object]]
