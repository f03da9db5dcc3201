"""What a consumer's leader and its stream say to each other, on `Channel.MACHINE`.

The consumer follows the replica on its own node, in a session: the replica tells it which
sequences have come and gone, and the consumer fetches the ones it is about to deliver. A session
ends when a letter may have been lost. What only the stream's leader can do goes as an `Errand`.

Sets of sequences travel as `bitmaps.pack` makes them.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, msgpack

from jetray.protocol.backup_api import Resume
from jetray.protocol.consumer_api import ConsumerConfig
from jetray.protocol.dead_letters import Reference
from jetray.protocol.letters import Address
from jetray.protocol.roster import RosterHeld
from jetray.store.messages import Batch

Position = tuple[int, int]  # in a group's log: an epoch and an index

# What a batch holds beside its sequences: all, or keys in place of subjects, or times.
Form = Literal["bodies", "keys", "times"]


class _Letter(Struct, array_like=True, gc=False):
    pass


class Terms(Struct, frozen=True):
    """All that the stream's log says about one consumer."""

    config: ConsumerConfig
    created_ns: int
    start_seq: int
    retention: str
    epoch: int
    epoch_seq: int  # the last sequence that came through into this epoch
    resume: Resume | None = None
    loops: bool = False  # its dead letters would come back to it


# From a consumer to the replica beside it.


class Follow(_Letter, tag="Follow"):
    """Begin a session for the sequences above `cursor`, and for the fate of those `held`."""

    session: int
    cursor: int
    held: bytes


class Poll(_Letter, tag="Poll"):
    """Asks for one `News`, as soon as there is any, or the replica has reached `position`."""

    session: int
    floor: int  # nothing up to this sequence matters any more
    position: Position
    prompt: bool  # answer even if there is nothing to tell
    room_bytes: int  # for the first of the added messages, or for a group, their keys


class Fetch(_Letter, tag="Fetch"):
    session: int
    number: int
    seqs: list[int]
    room_bytes: int
    form: Form


class Unfollow(_Letter, tag="Unfollow"):
    session: int


class AskReady(_Letter, tag="AskReady"):
    """Asks for `Ready`, if the replica is whole and has reached `position`."""

    position: Position


# From that replica.


class Opened(_Letter, tag="Opened"):
    """The answer to `Follow`. There are no terms if the replica does not know the consumer."""

    session: int
    terms: Terms | None


class News(_Letter, tag="News"):
    session: int
    position: Position  # every match up to here has now been told
    searched: int  # and so has every match up to this sequence
    more: bool  # the next poll will be answered at once
    added: bytes
    gone: bytes
    batch: Batch | None
    deadlines_s: list[float]  # as in `Fetched`


class Fetched(_Letter, tag="Fetched"):
    """A fetch that meets damage gets no answer, while later ones may."""

    session: int
    number: int
    batch: Batch
    gone: list[int]
    # When each of the bodies expires, by the node's monotonic clock. Empty if none does.
    deadlines_s: list[float]


class Ready(_Letter, tag="Ready"):
    pass


class Changed(_Letter, tag="Changed"):
    """The session is over, as the terms have changed or the replica has restarted."""


class Deleted(_Letter, tag="Deleted"):
    """The consumer's deletion is committed."""


# From a consumer to the stream's leader.


class Sync(_Letter, tag="Sync"):
    """Asks for the stream's read index."""


class Remove(_Letter, tag="Remove"):
    """A WorkQueue consumer has committed acks for these."""

    epoch: int
    seqs: bytes


class Progress(_Letter, tag="Progress"):
    """An interest consumer needs no more than `unfinished` and what matches above `cursor`."""

    epoch: int
    version: Position  # of the consumer's own log
    cursor: int
    unfinished: bytes


class Retire(_Letter, tag="Retire"):
    """Delete the consumer, unless an update has changed the threshold that it has outlived."""

    inactive_threshold: int


Task = Sync | Remove | Progress | Retire


class Errand(_Letter, tag="Errand"):
    """A replica that does not lead passes this on to the one that does, once."""

    consumer: Address
    number: int
    task: Task


class Done(_Letter, tag="Done"):
    """An errand's effect is committed, at or before `position`."""

    number: int
    position: Position


class Bequest(_Letter, tag="Bequest"):
    """From a consumer's old leader to its new one: the pulls that were cut off."""

    inboxes: list[tuple[Address, bytes]]


# Between a consumer and the leader of the stream that holds its dead letters.


class ReadDeadLetters(_Letter, tag="ReadDeadLetters"):
    number: int
    copies: list[Reference]
    room_bytes: int


class DeleteDeadLetters(_Letter, tag="DeleteDeadLetters"):
    number: int
    copies: list[Reference]


class DeadLettersDone(_Letter, tag="DeadLettersDone"):
    """The answer to either. For a read, it has the first that fit, and all that are gone."""

    number: int
    batch: Batch
    gone: list[int]


ToStream = (
    ReadDeadLetters
    | DeleteDeadLetters
    | Follow
    | Poll
    | Fetch
    | Unfollow
    | AskReady
    | Errand
    | RosterHeld
)
ToConsumer = DeadLettersDone | Opened | News | Fetched | Ready | Changed | Deleted | Done | Bequest

decode_to_stream: Callable[[bytes], ToStream] = msgpack.Decoder(ToStream).decode
decode_to_consumer: Callable[[bytes], ToConsumer] = msgpack.Decoder(ToConsumer).decode
