"""What a consumer writes in its log: the steps of one loop turn make one entry.

A step says all that it does, so applying it needs neither the config nor the stream. Times are on
the consumer's own clock, which starts at the wall clock, and never jumps or goes back.
"""

from typing import Any, TypeVar

from msgspec import Struct, field, msgpack
from pyroaring import BitMap64

from jetray.consumer.state.replays import Replay
from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.dead_letters import DeadLetterRef
from jetray.store.errors import UnknownFormat
from jetray.wire.bitmaps import pack, unpack
from jetray.wire.consumer_feed import LogPosition

T = TypeVar("T")

ACK_WAIT = -1  # as a delay: whatever the config says for that delivery

_FORMAT = b"\x01"


class _Command(Struct, array_like=True, gc=False):
    pass


class Start(_Command, tag=1):
    """Begin, or begin again, with the first message above `cursor`."""

    cursor: int


class Deliver(_Command, tag=2):
    """First deliveries, in ascending order."""

    seqs: BitMap64
    at_ns: int
    awaits_ack: bool = field(name="held")  # until they are acknowledged


class Redeliver(_Command, tag=3):
    seqs: list[int]
    at_ns: int


class Postpone(_Command, tag=4):
    """A nak, or word that the work goes on."""

    seqs: list[int]
    at_ns: int
    delay_ns: int


class Ack(_Command, tag=5):
    seqs: BitMap64
    at_ns: int
    removes: bool  # from a WorkQueue


class Forget(_Command, tag=6):
    """The stream has these no more."""

    seqs: BitMap64


class Exhaust(_Command, tag=7):
    """These have used up `max_deliver`, and stay in the stream."""

    seqs: BitMap64


class DeadLetter(_Command, tag=8):
    """These are to be stored as dead letters, and then count as acknowledged."""

    seqs: BitMap64
    reason: bytes


class Removed(_Command, tag=9):
    """The WorkQueue has removed these."""

    seqs: BitMap64


class Rebase(_Command, tag=10):
    """The stream has lost what it had above `last_seq`, and will use those sequences again."""

    last_seq: int


class Skip(_Command, tag=11):
    """Nothing up to here matches the filters."""

    cursor: int


class Restore(_Command, tag=12):
    """Begin where a backup left off. What was pending is due at once."""

    resume: RestoredConsumerState
    at_ns: int
    is_group: bool = field(name="keyed")


class Grant(_Command, tag=13):
    """A group's deliveries, first and later ones, in the order of their consumer sequences."""

    seqs: list[int]
    keys: list[bytes]
    members: list[str]
    at_ns: int
    skipped: BitMap64  # passed by the cursor, and still to be delivered
    keyless: int = 0  # of the first deliveries, how many have no key


class EndLease(_Command, tag=14):
    """These are leased no more, and may be retried after the delay."""

    seqs: list[int]
    at_ns: int
    delay_ns: int
    uncounted: bool = field(
        name="spared"
    )  # their last delivery does not count towards `max_deliver`


class MarkObsolete(_Command, tag=15):
    """These are acknowledged or gone, but their keys stay shut."""

    seqs: BitMap64
    removes: bool


class Park(_Command, tag=16):
    seq: int
    reason: bytes


class Unpark(_Command, tag=17):
    """The message has all of `max_deliver` before it again."""

    seq: int


class Rekey(_Command, tag=18):
    """These pending messages had no key, and have one now that headers match in any case."""

    keys: dict[int, bytes]


class QueueReplays(_Command, tag=19):
    """These dead letters are to be delivered again, under their originals' sequences."""

    replays: dict[int, Replay]


class DeliverReplays(_Command, tag=20):
    """First deliveries of replays, outside a group."""

    seqs: list[int]
    at_ns: int


class FinishReplays(_Command, tag=21):
    """These replays are acknowledged, or are new dead letters, so the old ones may be deleted."""

    seqs: BitMap64


class DeadLettersDeleted(_Command, tag=22):
    stream: str
    copies: list[DeadLetterRef]


class Supervise(_Command, tag=30):
    """These have just been leased to supervised members."""

    seqs: BitMap64


class Suspect(_Command, tag=31):
    """These were leased to a supervised member when it crashed, and are to be retried alone."""

    seqs: BitMap64


class Blame(_Command, tag=32):
    """If this lease ends with no answer, the delivery counts and the retry has this delay."""

    seq: int
    delay_ns: int


class Undeliver(_Command, tag=40):
    """The last delivery of each reached nobody. It does not count, and they are due at once."""

    seqs: list[int]
    at_ns: int


class SetClockOffset(_Command, tag=60):
    """The wall clock has been corrected, and the consumer's clock is now this far ahead of it."""

    offset_ns: int


Command = (
    SetClockOffset
    | Grant
    | Rekey
    | QueueReplays
    | DeliverReplays
    | FinishReplays
    | DeadLettersDeleted
    | Supervise
    | Suspect
    | Blame
    | EndLease
    | MarkObsolete
    | Park
    | Unpark
    | Restore
    | Skip
    | Start
    | Deliver
    | Redeliver
    | Undeliver
    | Postpone
    | Ack
    | Forget
    | Exhaust
    | DeadLetter
    | Removed
    | Rebase
)


class CommandBatch(Struct, array_like=True, gc=False):
    position: LogPosition  # in the stream's log, as far as the leader had read
    commands: list[Command] = field(name="steps")


def _to_bitmap(kind: type, data: Any) -> BitMap64:
    return unpack(data)


_encode = msgpack.Encoder(enc_hook=pack).encode


def encode(value: Struct) -> bytes:
    return _FORMAT + _encode(value)


def decode(data: bytes, kind: type[T]) -> T:
    if data[:1] != _FORMAT:
        raise UnknownFormat(f"a consumer has format {data[0]}, and this jetray reads {_FORMAT[0]}")
    return msgpack.decode(memoryview(data)[1:], type=kind, dec_hook=_to_bitmap)
