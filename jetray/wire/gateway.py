"""What gateways and replicas send one another, on `Channel.CLIENT`.

Messages travel in columns: lists of equal length, with `b""` for an absent reply or header block. A
header block is raw, from `NATS/1.0` to its empty line.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field, msgpack

ACK_NEXT = b"+NXT"  # begins an ack that is also a pull


class _Wire(Struct, array_like=True, gc=False):
    pass


# From a gateway to a replica.


class Publishes(_Wire, tag="Publishes"):
    """Messages for a stream, in the order their clients sent them."""

    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class Gets(_Wire, tag="Gets"):
    """Direct gets of the last message on each of these literal subjects.

    A replica answers with `GetResults`. One that cannot sends an `ApiResponse` with this id, whose
    body is an error, or None if the gets may be sent again.
    """

    id: int  # negative, so that no `ApiRequest` has the same
    subjects: list[bytes]


class Acks(_Wire, tag="Acks"):
    """Messages for a consumer on its `$JS.ACK.` and `$JS.FC.` subjects."""

    subjects: list[bytes]
    replies: list[bytes]
    payloads: list[bytes]


class BoundOutputs(_Wire):
    """The outputs of one commit for one stream."""

    stream: str
    stream_group: str
    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class BoundCommit(_Wire):
    """What follows `+COMMIT` in the `Acks` for a group with state, once a gateway has read it."""

    count: int  # 0 if the commit could not be read
    delay_ns: int
    changes_value: bool  # it sets or deletes the key's value
    value: bytes | None
    ttl_ns: int
    targets: list[BoundOutputs]
    refusal: str = ""  # why it can never take effect
    obstacle: str = ""  # why it cannot just now
    max_bytes: int = 0  # of the group's values and outbox, if its account has a storage limit


decode_bound_commit: Callable[[bytes], BoundCommit] = msgpack.Decoder(BoundCommit).decode


class Pulls(_Wire, tag="Pulls"):
    """Pull requests, and those of `+NXT` acks. The ids are unique within the sending gateway."""

    clients: list[int]
    subscriptions: list[int]  # the client's own that matches the reply subject, or 0 if none does
    replies: list[bytes]
    payloads: list[bytes]


class CancelPulls(_Wire, tag="Departed"):
    """Cancels the waiting pulls whose inboxes have lost their last subscriber."""

    inboxes: list[bytes]


class Undelivered(_Wire, tag="Undelivered"):
    """Deliveries that reached nobody, since their inboxes have no subscriber."""

    inboxes: list[bytes]  # each once
    replies: list[bytes]  # the deliveries' ack subjects


class ListInboxes(_Wire, tag="ListInboxes"):
    """Asks a consumer for `InboxesInUse`."""

    number: int


class PushInterestUpdate(_Wire, tag="Interest"):
    """Says whether the gateway's own clients have a literal subscription to a watched subject."""

    subject: bytes
    has_plain_subscriber: bool = field(name="plain")
    queues: list[bytes]


class Quota(Struct, frozen=True):
    """An account's JetStream limits, where -1 is no limit."""

    max_streams: int = field(name="max_streams", default=-1)
    """The most streams that the account may have. -1 is no limit."""
    max_consumers: int = field(name="max_consumers", default=-1)
    """The most consumers that each of the account's streams may have. -1 is no limit."""
    max_storage: int = field(name="max_storage", default=-1)
    """The limit on `max_bytes` times replicas, summed over the account's file streams. -1 is no
    limit.
    """
    max_memory: int = field(name="max_memory", default=-1)
    """The limit on `max_bytes` times replicas, summed over the account's memory streams. -1 is no
    limit.
    """
    max_ack_pending: int = field(name="max_ack_pending", default=-1)
    """The highest `max_ack_pending` of each of the account's consumers. -1 is no limit."""
    storage_max_stream_bytes: int = field(name="storage_max_stream_bytes", default=-1)
    """The highest `max_bytes` of each of the account's file streams. -1 is no limit."""
    memory_max_stream_bytes: int = field(name="memory_max_stream_bytes", default=-1)
    """The highest `max_bytes` of each of the account's memory streams. -1 is no limit."""

    @property
    def max_bytes_required(self) -> bool:
        totals = self.max_storage, self.max_memory
        return max(*totals, self.storage_max_stream_bytes, self.memory_max_stream_bytes) >= 0


class ApiRequest(_Wire, tag="Request"):
    """A JetStream API call. `action` is its subject less prefix and names, as `STREAM.PURGE`."""

    id: int
    action: str
    account: str
    names: list[str]  # the rest of the subject: stream, consumer, filter, as far as given
    body: bytes
    quota: Quota = Quota()  # the account's, as the gateway knows it


class FlowProbe(_Wire, tag="Probe"):
    """Asks for a `FlowAck` once all that was sent before has been applied or given up.

    A gateway uses the pair to bound what it has in flight to a leader.
    """

    mark: int


# From a replica to a gateway.


class Replies(_Wire, tag="Replies"):
    """Messages for the gateway to route by subject, like any that a client publishes."""

    account: str
    subjects: list[bytes]
    payloads: list[bytes]
    headers: list[bytes] | None = None
    replies: list[bytes] | None = None


class GetResults(_Wire, tag="GetResults"):
    """The answers to the next of a `Gets`, in order. Large ones come in several parts."""

    id: int
    headers: list[bytes]
    payloads: list[bytes]


class Deliveries(_Wire, tag="Deliveries"):
    """Messages for the subscribers of `to`, which are shown with their own subjects."""

    account: str
    to: bytes
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class MultiDeliveries(_Wire, tag="Scattered"):
    """Like `Deliveries`, with a separate destination subject for each message."""

    account: str
    to: list[bytes]
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class WatchPushInterest(_Wire, tag="Watch"):
    """Starts or stops a push consumer's watch on a subject.

    The gateway sends a `PushInterestUpdate` at once, and on every change.
    """

    account: str
    subject: bytes
    on: bool = True


class InboxesInUse(_Wire, tag="InboxesInUse"):
    """The inboxes of a consumer's unfinished pulls that came through this gateway."""

    number: int  # of the `ListInboxes`
    inboxes: list[bytes]


class ForwardToStream(_Wire, tag="Forward"):
    """A struct for the leader of a stream that the sender knows only by name. It may be lost.

    The gateway passes `data` on, on `Channel.MACHINE` and in the sender's name.
    """

    account: str
    stream: str
    data: bytes
    remote: str = ""  # if the stream is on another server, the gateway answers for it


class ApiResponse(_Wire, tag="Response"):
    """The JSON answer to an `ApiRequest`. No body means it was not acted on: ask the leader."""

    id: int
    body: bytes | None


class FlowAck(_Wire, tag="Receipt"):
    """Answers the `FlowProbe` with this mark, and every earlier one."""

    mark: int


class LeaderClaim(Struct, frozen=True, array_like=True):
    """A leader's claim to a Raft group's client traffic. The claim with the higher term wins."""

    raft_group: str = field(name="group")
    kind: Literal["meta", "stream", "consumer"]
    account: str = ""
    stream: str = ""
    consumer: str = ""
    subjects: tuple[bytes, ...] = ()  # what a stream listens to
    revision: int = 0  # of the newest assignment whose config has been applied
    term: int = 0  # filled in by the driver
    # The streams that a stream mirrors or sources whole.
    copied_streams: tuple[str, ...] = field(name="origins", default=())
    # Filters for the other subjects that its sources and its transform store in it.
    imported_subjects: tuple[bytes, ...] = field(name="brings", default=())
    local_reads: bool = False  # any of a stream's replicas may answer a direct get
    has_state: bool = False  # it is a group that takes commits
    targets: tuple[str, ...] = ()  # the streams that such a group has sent outputs


class LeaderClaims(_Wire, tag="Routes"):
    """Changes to the leader claims of the sending actor. If `complete`, it has no others."""

    claimed: list[LeaderClaim]
    withdrawn: list[str]
    complete: bool = False


_ToConsumer = Acks | Pulls | CancelPulls | Undelivered | ListInboxes | PushInterestUpdate
ToMachine = Publishes | Gets | _ToConsumer | ApiRequest
ToReplica = ToMachine | FlowProbe
_ToClients = Replies | GetResults | Deliveries | MultiDeliveries
_FromConsumer = WatchPushInterest | InboxesInUse
ToGateway = _ToClients | ForwardToStream | ApiResponse | FlowAck | LeaderClaims | _FromConsumer
