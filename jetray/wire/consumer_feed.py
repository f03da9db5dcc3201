"""What a consumer's leader and its stream send each other, on `Channel.MACHINE`.

The consumer reads from the stream replica on its own node, in a session: the replica reports which
sequences were added and removed, and the consumer fetches those that it is about to deliver. A
session ends whenever an envelope may have been lost. What only the stream's leader can do goes as a
`LeaderRequest`.

Sets of sequences travel as `bitmaps.pack` makes them.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field, msgpack

from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.api.dead_letters import DeadLetterRef
from jetray.wire.batch import StoredBatch
from jetray.wire.envelope import Address
from jetray.wire.placement import PlacementAck

LogPosition = tuple[int, int]  # in a Raft group's log: an epoch and an index

# What a batch holds beside its sequences: all, or keys in place of subjects, or times.
BatchForm = Literal["bodies", "keys", "times"]


class _Wire(Struct, array_like=True, gc=False):
    """The base of the structs below. Their tags and field order are the wire format."""


class ConsumerDefinition(Struct, frozen=True):
    """All that the stream's log says about one consumer."""

    config: ConsumerConfig
    created_ns: int
    start_seq: int
    retention: str
    epoch: int
    epoch_seq: int  # the last sequence that came through into this epoch
    resume: RestoredConsumerState | None = None
    # Its dead letters would come back to it.
    dead_letters_loop: bool = field(name="loops", default=False)
    # It is a group with state, and its stream is still being restored.
    staged: bool = field(name="staged", default=False)


# From a consumer to the replica beside it.


class OpenSession(_Wire, tag="Follow"):
    """Opens a session that reports the matches above `cursor`, and removals among `tracked`."""

    session: int
    cursor: int
    tracked: bytes = field(name="held")


class Poll(_Wire, tag="Poll"):
    """Asks for a `PollResult`, once there is a change or the replica has reached `position`.

    It replaces any earlier poll. While the results are small, one poll may get several.
    """

    session: int
    floor: int  # nothing up to this sequence matters any more
    position: LogPosition
    no_wait: bool = field(name="prompt")  # answer even if there is nothing to report
    # For the first of the added messages, or for a message group, their keys.
    max_bytes: int = field(name="room_bytes")


class Fetch(_Wire, tag="Fetch"):
    """Asks for the messages with these sequences."""

    session: int
    request_id: int = field(name="number")
    seqs: list[int]
    max_bytes: int = field(name="room_bytes")
    form: BatchForm


class CloseSession(_Wire, tag="Unfollow"):
    """Ends a session."""

    session: int


class CheckReady(_Wire, tag="AskReady"):
    """Asks for `ReplicaReady`, if the replica's log is intact and has reached `position`."""

    position: LogPosition


# From that replica.


class SessionOpened(_Wire, tag="Opened"):
    """Answers `OpenSession`. It has no definition if the replica cannot serve the session."""

    session: int
    definition: ConsumerDefinition | None = field(name="terms")


class PollResult(_Wire, tag="News"):
    """The matching sequences that were added and removed since the session's last result."""

    session: int
    position: LogPosition  # every match up to here has now been reported
    searched: int  # and so has every match up to this sequence
    more: bool  # the next poll will be answered at once
    added: bytes
    removed: bytes = field(name="gone")
    batch: StoredBatch | None
    deadlines_s: list[float]  # as in `FetchResult`
    still_polling: bool  # the poll stays open for the next change


class FetchResult(_Wire, tag="Fetched"):
    """Answers a `Fetch`. A fetch that meets damage gets no answer, while later ones may."""

    session: int
    request_id: int = field(name="number")
    batch: StoredBatch
    removed: list[int] = field(name="gone")
    # When each of the bodies expires, by the node's monotonic clock. Empty if none does.
    deadlines_s: list[float]


class ReplicaReady(_Wire, tag="Ready"):
    """Answers `CheckReady`: this replica can serve a session."""


class SessionEnded(_Wire, tag="Changed"):
    """Ends the session: the consumer's definition has changed, or the replica has restarted."""


class ConsumerDeleted(_Wire, tag="Deleted"):
    """Says that the consumer's deletion is committed."""


# From a consumer to the stream's leader.


class GetReadIndex(_Wire, tag="Sync"):
    """Asks for the stream's read index."""


class RemoveAcked(_Wire, tag="Remove"):
    """Removes the messages that a WorkQueue consumer has committed acks for."""

    epoch: int
    seqs: bytes


class InterestProgress(_Wire, tag="Progress"):
    """Says that an interest consumer needs only `unfinished` and its matches above `cursor`."""

    epoch: int
    version: LogPosition  # of the consumer's own log
    cursor: int
    unfinished: bytes


class InterestChanges(_Wire, tag="ProgressChanges"):
    """Like `InterestProgress`, as the changes since the progress whose version is `since`."""

    epoch: int
    since: LogPosition
    version: LogPosition
    cursor: int
    unfinished: bytes  # to be added to the unfinished ones
    finished: bytes  # to be taken from them


class DeleteInactive(_Wire, tag="Retire"):
    """Deletes an inactive consumer, unless an update has changed its `inactive_threshold`."""

    inactive_threshold: int


LeaderTask = GetReadIndex | RemoveAcked | InterestProgress | InterestChanges | DeleteInactive


class LeaderRequest(_Wire, tag="Errand"):
    """Carries a task to the stream's leader. A follower forwards it to the leader, once."""

    consumer: Address
    request_id: int = field(name="number")
    task: LeaderTask


class LeaderReply(_Wire, tag="Done"):
    """Says that a `LeaderRequest` has taken effect, and is committed at or before `position`."""

    request_id: int = field(name="number")
    position: LogPosition


class OrphanedPulls(_Wire, tag="Bequest"):
    """Hands the pull requests that a consumer's old leader dropped to its new leader."""

    inboxes: list[tuple[Address, bytes]]


# Between a consumer and the leader of the stream that holds its dead letters.


class ReadDeadLetters(_Wire, tag="ReadDeadLetters"):
    """Asks a dead-letter stream's leader for the messages of a replay."""

    request_id: int = field(name="number")
    copies: list[DeadLetterRef]
    max_bytes: int = field(name="room_bytes")


class DeleteDeadLetters(_Wire, tag="DeleteDeadLetters"):
    """Asks a dead-letter stream's leader to remove the messages of finished replays."""

    request_id: int = field(name="number")
    copies: list[DeadLetterRef]


class DeadLettersDone(_Wire, tag="DeadLettersDone"):
    """Answers either request. For a read: the first messages that fit, and all that are removed."""

    request_id: int = field(name="number")
    batch: StoredBatch
    removed: list[int] = field(name="gone")


# Between a group with state and the leader of a stream that it has outputs for.

# The group's epoch, and a number that rises whenever its outputs for some stream are numbered anew.
OutputSeries = tuple[int, int]


class OutputPosition(Struct, frozen=True, array_like=True, gc=False):
    """How far a stream has taken a group's outputs. The stream logs it."""

    series: OutputSeries
    count: int


class StoreOutputs(_Wire, tag="StoreOutputs"):
    """Asks a stream to store those of these outputs that it has not had.

    It stores none unless it is `stream_group`, and has taken `confirmed` outputs of the series.
    Only a `resumed` series may follow one of an earlier epoch.
    """

    request_id: int
    sender: str  # the group's Raft group
    stream_group: str
    series: OutputSeries
    resumed: bool
    confirmed: int
    first_number: int  # above `confirmed + 1` if an operator has dropped some
    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class OutputsStored(_Wire, tag="OutputsStored"):
    """Answers `StoreOutputs` with the stream's committed position, whatever it has stored."""

    request_id: int
    stream_group: str
    position: OutputPosition
    problem: str  # why the stream refuses the next output


SessionRequest = OpenSession | Poll | Fetch | CloseSession | CheckReady
ToStream = ReadDeadLetters | DeleteDeadLetters | SessionRequest | LeaderRequest | PlacementAck
SessionReply = SessionOpened | PollResult | FetchResult | ReplicaReady | SessionEnded
_FromOtherStream = DeadLettersDone | OutputsStored
ToConsumer = _FromOtherStream | SessionReply | ConsumerDeleted | LeaderReply | OrphanedPulls

decode_to_stream: Callable[[bytes], ToStream] = msgpack.Decoder(ToStream).decode
decode_to_consumer: Callable[[bytes], ToConsumer] = msgpack.Decoder(ToConsumer).decode
decode_outputs: Callable[[bytes], StoreOutputs] = msgpack.Decoder(StoreOutputs).decode
_OUTPUTS_TAG = msgpack.encode(StoreOutputs.__struct_config__.tag)


def is_outputs(data: bytes) -> bool:
    return data.startswith(_OUTPUTS_TAG, 1)
