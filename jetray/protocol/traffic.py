"""What gateways and replicas send one another, on `Channel.TRAFFIC`.

Messages travel in columns: lists of equal length, with `b""` for an absent reply or header block.
A header block is raw, from `NATS/1.0` to its empty line.
"""

from typing import Literal

from msgspec import Struct, field

NEXT = b"+NXT"  # begins an ack that is also a pull


class _Traffic(Struct, array_like=True, gc=False):
    pass


# From a gateway to a replica.


class Publishes(_Traffic, tag="Publishes"):
    """Messages for a stream, in the order their clients sent them."""

    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class Acks(_Traffic, tag="Acks"):
    """Messages for a consumer on its `$JS.ACK.` and `$JS.FC.` subjects."""

    subjects: list[bytes]
    replies: list[bytes]
    payloads: list[bytes]


class Pulls(_Traffic, tag="Pulls"):
    """Pull requests, and those of `+NXT` acks. The ids are unique within the sending gateway."""

    clients: list[int]
    subscriptions: list[int]  # the client's own that matches the reply subject, or 0 if none does
    replies: list[bytes]
    payloads: list[bytes]


class Departed(_Traffic, tag="Departed"):
    """Inboxes of earlier pulls that have lost their last subscriber."""

    inboxes: list[bytes]


class Undelivered(_Traffic, tag="Undelivered"):
    """Deliveries that reached nobody, since their inboxes have no subscriber."""

    inboxes: list[bytes]  # each once
    replies: list[bytes]  # the deliveries' ack subjects


class ListInboxes(_Traffic, tag="ListInboxes"):
    """Asks a consumer for `InboxesInUse`."""

    number: int


class Interest(_Traffic, tag="Interest"):
    """Whether the gateway's own clients have a literal subscription to a watched subject."""

    subject: bytes
    plain: bool
    queues: list[bytes]


class Quota(Struct, frozen=True):
    """What an account may have, where -1 is no limit."""

    max_streams: int = field(name="max_streams", default=-1)
    max_consumers: int = field(name="max_consumers", default=-1)  # of each stream
    # `max_bytes` times replicas, summed over its file streams.
    max_storage: int = field(name="max_storage", default=-1)
    max_memory: int = field(name="max_memory", default=-1)  # and over its memory streams
    max_ack_pending: int = field(name="max_ack_pending", default=-1)  # of each consumer
    # `max_bytes` of each file stream.
    storage_max_stream_bytes: int = field(name="storage_max_stream_bytes", default=-1)
    # And of each memory stream.
    memory_max_stream_bytes: int = field(name="memory_max_stream_bytes", default=-1)

    @property
    def max_bytes_required(self) -> bool:
        totals = self.max_storage, self.max_memory
        return max(*totals, self.storage_max_stream_bytes, self.memory_max_stream_bytes) >= 0


class Request(_Traffic, tag="Request"):
    """An API call. `action` is its subject without prefix and names, such as `STREAM.PURGE`."""

    id: int
    action: str
    account: str
    names: list[str]  # the rest of the subject: stream, consumer, filter, as far as given
    body: bytes
    quota: Quota = Quota()  # the account's, as the gateway knows it


class Probe(_Traffic, tag="Probe"):
    """Asks for a `Receipt` once all that was sent before has been applied or given up."""

    mark: int


# From a replica to a gateway.


class Replies(_Traffic, tag="Replies"):
    """Messages for the gateway to route by subject, like any that a client publishes."""

    account: str
    subjects: list[bytes]
    payloads: list[bytes]
    headers: list[bytes] | None = None
    replies: list[bytes] | None = None


class Deliveries(_Traffic, tag="Deliveries"):
    """Messages for the subscribers of `to`, which are shown with their own subjects."""

    account: str
    to: bytes
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class Scattered(_Traffic, tag="Scattered"):
    """Like `Deliveries`, with a `to` for each message."""

    account: str
    to: list[bytes]
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


class Watch(_Traffic, tag="Watch"):
    """From a consumer: send `Interest` for this subject now and on every change, or stop."""

    account: str
    subject: bytes
    on: bool = True


class InboxesInUse(_Traffic, tag="InboxesInUse"):
    """The inboxes of a consumer's unfinished pulls that came through this gateway."""

    number: int  # of the `ListInboxes`
    inboxes: list[bytes]


class Forward(_Traffic, tag="Forward"):
    """For the leader of a stream that the sender knows only by name. It may be lost.

    The gateway passes `data` on, on `Channel.MACHINE` and in the sender's name.
    """

    account: str
    stream: str
    data: bytes
    remote: str = ""  # if the stream is on another server, the gateway answers for it


class Response(_Traffic, tag="Response"):
    """The JSON answer to a `Request`. None means that it was not acted on: ask the leader."""

    id: int
    body: bytes | None


class Receipt(_Traffic, tag="Receipt"):
    """It stands for all earlier marks too."""

    mark: int


class Route(Struct, frozen=True, array_like=True):
    """A leader's claim to a group's traffic. Of two claims, the one with the higher term holds."""

    group: str
    kind: Literal["meta", "stream", "consumer"]
    account: str = ""
    stream: str = ""
    consumer: str = ""
    subjects: tuple[bytes, ...] = ()  # what a stream listens to
    revision: int = 0  # of the newest assignment whose config has been applied
    term: int = 0  # filled in by the driver
    origins: tuple[str, ...] = ()  # the streams of which it copies everything
    brings: tuple[bytes, ...] = ()  # filters for what else its sources and its transform store


class Routes(_Traffic, tag="Routes"):
    """Changes to the claims of the sending actor. If `complete`, it has no others."""

    claimed: list[Route]
    withdrawn: list[str]
    complete: bool = False


ToMachine = Publishes | Acks | Pulls | Departed | Undelivered | ListInboxes | Interest | Request
ToReplica = ToMachine | Probe
ToGateway = (
    Replies | Deliveries | Scattered | Forward | Response | Receipt | Routes | Watch | InboxesInUse
)
