"""A lease, its deliveries, and how those are read from what the server sends."""

from datetime import UTC, datetime
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from jetray.workers.effects import Effects
from jetray.workers.message import Message

_FENCED_TOKENS = 12  # of a reply subject in a group with state. Other consumers' have 9.


class Delivery(Struct, gc=False):
    """One message under a lease."""

    message: Message
    reply: str
    consumer_seq: int
    effects: Effects | None  # None if its consumer has no state

    def renew_effects(self) -> None:
        """Prepare for another call, which no task that an earlier one left running can affect."""
        if self.effects:
            old, self.effects = self.message, self.effects.fresh()
            content = old.subject, old.data, old.headers, old.key, old.time
            self.message = Message(*content, old.sequence, old.deliveries, old.replay, self.effects)


class Lease(Struct, eq=False):
    """One key's run of messages, or a single message that has no key."""

    name: str  # unique in its worker, unlike the server's numbers, which a reset starts again
    first_seq: int  # the consumer sequence of its first delivery, as in `Jetray-Lease`
    last: Delivery  # it is answered last, so its reply subject renews the lease
    waiting: list[Delivery]  # for the handler
    renewed_s: float  # the server granted or renewed it at this time or later
    suspect: bool
    value: bytes | None  # its key's, after the messages that have been handled
    held: int = 1  # messages that take up room in the worker
    ended: bool = False  # so its waiting messages will be delivered again
    sequence: int = 0  # of the message whose handler is running
    deadline_s: float = 0.0  # by when that handler must end; 0 if none is running


class Outcome(Struct):
    """What became of the first few of a lease's waiting messages."""

    handled: list[Delivery]
    failure: tuple[Delivery, BaseException] | None = None  # of the message after those


def read_delivery(
    subject: str, reply: str, data: bytes, headers: dict[str, str], in_group: bool, max_payload: int
) -> Delivery:
    """Make a `Delivery`. This avoids `Msg.metadata`, which takes longer than a short handler."""
    tokens = reply.split(".")
    # Outside a group, any such header is a publisher's own, or a dead letter's.
    quoted = headers.get("Jetray-Key") if in_group else None
    key = None if quoted is None else unquote_to_bytes(quoted) if "%" in quoted else quoted.encode()
    if len(tokens) == _FENCED_TOKENS:
        effects, numbers = Effects(key is not None, max_payload), tokens[6:10]
    else:
        effects, numbers = None, tokens[4:8]
    deliveries, sequence, consumer_seq, time_ns = map(int, numbers)
    message = Message(
        subject,
        data,
        headers,
        key,
        datetime.fromtimestamp(time_ns / 1e9, UTC),
        sequence,
        deliveries,
        "Jetray-Replay" in headers,
        effects,
    )
    return Delivery(message, reply, consumer_seq, effects)
