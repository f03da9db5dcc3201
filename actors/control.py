"""The control messages: between node actors, and between a node actor and its other actors.

They travel on `Channel.CONTROL`. Their tags and field names are part of the wire format, and are
pinned apart from the names in the code.
"""

from msgspec import Struct, field, msgpack

from jetray.actors.host_report import HostReports
from jetray.actors.status import ActorStatus, ClusterStatus, NodeStatus
from jetray.config.schema import Config
from jetray.gateway.auth.config import AuthConfig
from jetray.link.directory import ActorKind, ActorRecord, DirectoryUpdate, NodeRecord
from jetray.link.transport import LinkTransport
from jetray.meta.wire import UnhealthyReplica
from jetray.replica.assignment import Assignment, RaftGroupKind
from jetray.replica.resources import Full, Resources
from jetray.wire.envelope import Address, Channel, Envelope

# From a node actor to its actors, beside `DirectoryUpdate`.


class ForgetNode(Struct, tag="Forget"):
    """Drop a removed node from the receiver's directory."""

    node: str


class BecomeGateway(Struct, tag="Serve"):
    """Become a gateway."""


class AuthUpdate(Struct, tag="Admit"):
    """The auth config that gateways are to use from now on, and its revision.

    It comes before `BecomeGateway`. It is also the answer to an `AuthRevision` that is lower.
    """

    auth: AuthConfig = field(name="admission")
    revision: int


class CatalogChanged(Struct, tag="CatalogNews"):
    """An encoded update for a gateway's copy of the catalog."""

    update: bytes


class OpenReplica(Struct, tag="Open"):
    """Start a replica in its directory, which exists. `fresh` means that it has never run."""

    assignment: Assignment
    peer: int
    fresh: bool
    usage_row: int = field(name="row")  # the actor's, in the node's table of open batches
    actor_kind: ActorKind = field(name="role")  # which need not be the replica's kind


class UpdateAssignment(Struct, tag="Assign"):
    """A newer assignment for a running replica."""

    assignment: Assignment


class CloseReplica(Struct, tag="Close"):
    """Close a replica, so that the node actor can delete its directory."""

    group: str


class Budget(Struct, tag="Budget"):
    """The node's limits, and how much of them the streams of its other actors use."""

    limits: Resources
    others: Resources


class MoveReplica(Struct, tag="Move"):
    """Close a replica and keep its files, if no client would notice. Else say `ReplicaStays`."""

    group: str
    may_step_down: bool


class Stop(Struct, tag="Stop"):
    """End the receiver, which may be a node actor.

    If `graceful`, it first moves its clients and leaderships away.
    """

    graceful: bool = field(name="gently", default=False)
    restart: bool = field(name="again", default=False)  # have Ray start the node actor anew


# From an actor to its node actor.


class HostedReplica(Struct):
    """One replica that an actor hosts, and how far it has started."""

    peer: int
    kind: RaftGroupKind
    opened: bool = False
    ready: bool = False  # its identity is on disk


class Register(Struct, tag="Here"):
    """An actor's role and replicas. It is the first message on every link to a node actor."""

    record: ActorRecord
    replicas: dict[str, HostedReplica]
    usage_row: int | None = field(name="row")


class GatewayListening(Struct, tag="Listening"):
    """The gateway accepts clients at this URL."""

    url: str


class ReplicaOpened(Struct, tag="Opened"):
    """The replica is running, so envelopes may be sent to its mailbox."""

    group: str


class ReplicaPersisted(Struct, tag="Ready"):
    """The replica's identity is on disk, so it must never again start as `fresh`."""

    group: str
    peer: int


class ReplicaClosed(Struct, tag="Closed"):
    """The replica has stopped, and has unlocked its directory."""

    group: str


class ReplicaStays(Struct, tag="Stays"):
    """The replica cannot move to another actor now."""

    group: str


class HealthReport(Struct, tag="Troubles"):
    """Every replica of the actor that lacks a leader or has a problem. Sent on each change."""

    groups: dict[str, UnhealthyReplica]


class UsageReport(Struct, tag="Usage"):
    """What the actor's streams use, and whether they have room for more. Sent on each change."""

    used: Resources
    full: Full
    stream_bytes: dict[str, int]  # of the largest, by group


# From an actor whose replica is about to move. The response to a request is `GRANTED`, or "".

GRANTED = "granted"


class AbsenceRequest(Struct, tag="AskAbsence"):
    """Asks a Raft group's leader whether it can do without the sender's follower for a while."""

    id: int
    group: str


class HoldRequest(Struct, tag="Hold"):
    """Asks a gateway to hold a Raft group's traffic, until it has a leader of a later term."""

    id: int
    group: str


class ResumeTraffic(Struct, tag="Resume"):
    """Ends a gateway's hold, since the leader stays."""

    group: str


# Between node actors, beside `DirectoryUpdate`.


class NodeList(Struct, tag="Known"):
    """All the nodes that the sender knows of."""

    nodes: list[NodeRecord]


# From anyone.


class StatusRequest(Struct, tag="Ask"):
    """A request for the status of the receiver, or of the whole cluster."""

    id: int
    cluster: bool = False
    # Asks a node actor for `HostReports` instead. An earlier release ignores an unknown field,
    # while an unknown message would end it.
    host: bool = False


class ReloadRequest(Struct, tag="Reload"):
    """Asks a node actor to apply the auth settings of `config`. A dry run only checks them."""

    id: int
    config: Config  # with a hash in place of its link secret
    revision: int
    dry_run: bool = field(name="trial")


class ReloadResult(Struct, tag_field="type", tag="reload"):
    """A node actor's response to a `ReloadRequest`."""

    refusal: str  # empty if there is none
    revision: int  # of the node's auth config
    unapplied: list[str]  # the other keys, where they differ from those that the node runs with


class AuthRevision(Struct, tag="HasLogins"):
    """The revision of the sender's auth config. It goes to node actors and gateways."""

    revision: int


class MetaRequest(Struct, tag="AskMeta"):
    """Asks a node actor to pass a request to meta. The response is meta's JSON, or ""."""

    id: int
    action: str
    body: bytes


class ControlResponse(Struct, tag="Answer"):
    """The response to the request with this id."""

    id: int
    result: ActorStatus | NodeStatus | ClusterStatus | HostReports | ReloadResult | str = field(
        name="status"
    )


Control = (
    DirectoryUpdate
    | ForgetNode
    | BecomeGateway
    | CatalogChanged
    | OpenReplica
    | UpdateAssignment
    | CloseReplica
    | Stop
    | Register
    | GatewayListening
    | ReplicaOpened
    | ReplicaPersisted
    | ReplicaClosed
    | HealthReport
    | Budget
    | UsageReport
    | NodeList
    | StatusRequest
    | MetaRequest
    | ControlResponse
    | AuthUpdate
    | ReloadRequest
    | AuthRevision
    | MoveReplica
    | ReplicaStays
    | AbsenceRequest
    | HoldRequest
    | ResumeTraffic
)

_decode = msgpack.Decoder(Control).decode
_encode = msgpack.Encoder().encode


def decode(envelope: Envelope) -> Control:
    message: Control = _decode(envelope.data)
    return message


def send(transport: LinkTransport, message: Control, *receivers: Address) -> None:
    data = _encode(message)
    for receiver in receivers:
        transport.send(Envelope(receiver, transport.actor, Channel.CONTROL, data))
