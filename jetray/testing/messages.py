"""Messages with state, for tests that call a handler directly, with no broker."""

from dataclasses import fields

from jetray.gateway.limits import Limits
from jetray.protocol.api.commit_api import Output
from jetray.workers.effects import Bytes, Effects, as_bytes
from jetray.workers.message import Message


class MessageWithState(Message):
    """A message as in a group with state, which also shows what its handler has published."""

    __slots__ = ()

    @property
    def outputs(self) -> list[Output]:
        """What `publish` has been given, in order."""
        return list(self._effects_for("outputs").outputs)


def with_state(message: Message, value: Bytes | None = None) -> MessageWithState:
    """Return a copy of a message whose key has this value, or no value if it is None.

    The handler's changes are checked as in a worker, against the default `max_payload`.
    """
    if message.key is None and value is not None:
        raise ValueError("a message without a key has no state: give it one, as key=b'...'")
    effects = Effects(message.key is not None, Limits().max_payload)
    effects.open(None if value is None else as_bytes(value, "the value"))
    content = {field.name: getattr(message, field.name) for field in fields(message)}
    content["_effects"] = effects
    return MessageWithState(**content)
