"""The commands of a consumer's Raft log. Those of one loop turn make one entry.

A command says all that it does, so applying it needs neither the config nor the stream. Times are
on the consumer's own clock, which starts at the wall clock, and never jumps or goes back.
"""

from typing import TypeVar

from msgspec import Struct, field, msgpack

from jetray.consumer.state.replays import Replay
from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.dead_letters import DeadLetterRef
from jetray.roaring import BitMap64
from jetray.store.errors import UnknownFormat
from jetray.wire.bitmaps import pack, unpack
from jetray.wire.consumer_feed import LogPosition

T = TypeVar("T")

ACK_WAIT = -1  # as a delay: whatever the config says for that delivery

_FORMAT = b"\x01"


class _Command(Struct, array_like=True, gc=False):
    """A command is stored as an array: its tag, and then its fields in order."""


class Start(_Command, tag=1):
    """Start, or start again after a reset, with the first message above `cursor`."""

    cursor: int


class Deliver(_Command, tag=2):
    """Record first deliveries, in ascending order of sequence."""

    seqs: BitMap64
    at_ns: int
    awaits_ack: bool = field(name="held")  # false under `ack_policy: none`


class Redeliver(_Command, tag=3):
    """Record one more delivery of each of these pending messages."""

    seqs: list[int]
    at_ns: int


class Postpone(_Command, tag=4):
    """Restart the ack timers of these messages, after a nak or an in-progress ack."""

    seqs: list[int]
    at_ns: int
    delay_ns: int


class Ack(_Command, tag=5):
    """Finish these messages, which are acknowledged."""

    seqs: BitMap64
    at_ns: int
    removes: bool  # the stream is a WorkQueue, and must remove them


class Forget(_Command, tag=6):
    """Finish these messages, which the stream no longer has."""

    seqs: BitMap64


class Exhaust(_Command, tag=7):
    """Stop delivering these messages, which have used up `max_deliver` and stay in the stream."""

    seqs: BitMap64


class DeadLetter(_Command, tag=8):
    """Mark these messages to be stored as dead letters, after which they count as acked."""

    seqs: BitMap64
    reason: bytes


class Removed(_Command, tag=9):
    """Record that the WorkQueue stream has removed these acknowledged messages."""

    seqs: BitMap64


class Rebase(_Command, tag=10):
    """Drop all above `last_seq`. The stream has lost those sequences, and will reuse them."""

    last_seq: int


class Skip(_Command, tag=11):
    """Move the cursor on, since nothing up to there matches the filters."""

    cursor: int


class Restore(_Command, tag=12):
    """Start where a backup left off. Messages that were pending are due at once."""

    resume: RestoredConsumerState
    at_ns: int
    is_group: bool = field(name="keyed")


class Grant(_Command, tag=13):
    """Record a group's leases, first and later deliveries alike, in consumer sequence order."""

    seqs: list[int]
    keys: list[bytes]
    members: list[str]
    at_ns: int
    skipped: BitMap64  # passed by the cursor, and still to be delivered
    keyless: int = 0  # of the first deliveries, how many have no key


class EndLease(_Command, tag=14):
    """End the leases of these messages. They stay pending, and are retried after the delay."""

    seqs: list[int]
    at_ns: int
    delay_ns: int
    uncounted: bool = field(name="spared")  # the last delivery is not held against `max_deliver`


class MarkObsolete(_Command, tag=15):
    """Mark these messages as acknowledged or gone, while they go on blocking their keys."""

    seqs: BitMap64
    removes: bool


class Park(_Command, tag=16):
    """Keep a message that has failed for good at the head of its key, until `Unpark`."""

    seq: int
    reason: bytes


class Unpark(_Command, tag=17):
    """Make a parked message due again, with all of `max_deliver` before it."""

    seq: int


class Rekey(_Command, tag=18):
    """Give keys to pending messages that had none while header names were case-sensitive."""

    keys: dict[int, bytes]


class QueueReplays(_Command, tag=19):
    """Queue these dead letters for another delivery, under their originals' sequences."""

    replays: dict[int, Replay]


class DeliverReplays(_Command, tag=20):
    """Record the first deliveries of replays, outside a group."""

    seqs: list[int]
    at_ns: int


class FinishReplays(_Command, tag=21):
    """Allow the dead letters of these replays to be deleted: each is acked or stored anew."""

    seqs: BitMap64


class DeadLettersDeleted(_Command, tag=22):
    """Record that these dead letters of finished replays have been deleted."""

    stream: str
    copies: list[DeadLetterRef]


class Supervise(_Command, tag=30):
    """Record that these messages have just been leased to supervised members."""

    seqs: BitMap64


class Suspect(_Command, tag=31):
    """Mark these messages to be retried alone, since their supervised member crashed."""

    seqs: BitMap64


class Blame(_Command, tag=32):
    """Count this delivery even if its lease ends unanswered, and delay the retry."""

    seq: int
    delay_ns: int


class Undeliver(_Command, tag=40):
    """Take back the last delivery of each message, which reached nobody. They are due at once."""

    seqs: list[int]
    at_ns: int


class RecordError(_Command, tag=41):
    """Record why a pending message has failed, as its client has said."""

    seq: int
    error: bytes


class Committed(_Command, tag=50):
    """Record that these deliveries have committed, each by its `keyed_state.delivery_number`."""

    numbers: BitMap64


class DeleteValues(_Command, tag=51):
    """Remove these keys' values, each named by its `records.value_id`."""

    value_ids: list[bytes]


class ExpireValues(_Command, tag=52):
    """Remove these records of expired values, unless newer ones have replaced them."""

    seqs: BitMap64


class OpenTarget(_Command, tag=53):
    """Start a new series of outputs for a stream, beginning with any that wait for it."""

    stream: str
    stream_group: str
    epoch: int
    resumed: bool  # by an operator, so it may follow a series of an earlier epoch


class QueueOutputs(_Command, tag=54):
    """Add these records of the same entry to a target's queue."""

    stream: str
    seqs: BitMap64
    size_bytes: int


class RemoveOutputs(_Command, tag=55):
    """Remove the first records of a target's queue, which its stream has or is not to get."""

    stream: str
    seqs: BitMap64
    size_bytes: int
    stored: bool


class CloseTarget(_Command, tag=56):
    """Forget a target whose queue is empty."""

    stream: str


class CloseOutbox(_Command, tag=57):
    """Take no more outputs until this time."""

    until_ns: int


class SetClockOffset(_Command, tag=60):
    """Record how far the consumer's clock is ahead of the wall clock, which was corrected."""

    offset_ns: int


class RecordsRestored(_Command, tag=70):
    """Record that the entry holds so many more of a backup's values and outputs."""

    count: int


_Replaying = QueueReplays | DeliverReplays | FinishReplays | DeadLettersDeleted
_Leasing = Supervise | Suspect | Blame | EndLease | MarkObsolete | Park | Unpark
_Delivering = Restore | Skip | Start | Deliver | Redeliver | Undeliver
_Outcome = Postpone | Ack | Forget | Exhaust | DeadLetter | Removed | RecordError
_Outputs = OpenTarget | QueueOutputs | RemoveOutputs | CloseTarget | CloseOutbox
_Keyed = Committed | RecordsRestored | DeleteValues | ExpireValues | _Outputs
_Grouping = Grant | Rekey | _Leasing | _Keyed
Command = SetClockOffset | _Grouping | _Replaying | _Delivering | _Outcome | Rebase


class CommandBatch(Struct, array_like=True, gc=False):
    """One Raft entry: the commands of a loop turn."""

    position: LogPosition  # in the stream's log, as far as the leader had read
    commands: list[Command] = field(name="steps")


def _unpack_bitmap(_: type, raw: bytes) -> BitMap64:
    return unpack(raw)


_encode = msgpack.Encoder(enc_hook=pack).encode
_decode_entry = msgpack.Decoder(CommandBatch, dec_hook=_unpack_bitmap).decode


def encode(value: Struct) -> bytes:
    """Encode an entry or a checkpoint, after a byte that gives the format."""
    return _FORMAT + _encode(value)


def decode(data: bytes, kind: type[T]) -> T:
    return msgpack.decode(_after_format(data), type=kind, dec_hook=_unpack_bitmap)


def decode_entry(data: bytes) -> CommandBatch:
    return _decode_entry(_after_format(data))


def _after_format(data: bytes) -> bytes:
    if not data.startswith(_FORMAT):
        raise UnknownFormat(f"a consumer has format {data[0]}, and this jetray reads {_FORMAT[0]}")
    return data[1:]
