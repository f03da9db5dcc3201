"""The letters of `Channel.CONTROL`: between node actors, and between one and its other actors."""

from msgspec import Struct, field, msgpack

from jetray.actors.status import ActorStatus, ClusterStatus, NodeStatus
from jetray.config.schema import Config
from jetray.gateway.auth.config import AuthConfig
from jetray.link.directory import ActorRecord, DirectoryUpdate, NodeRecord
from jetray.link.transport import LinkTransport
from jetray.meta.wire import UnhealthyReplica
from jetray.replica.assignment import Assignment
from jetray.wire.envelope import Address, Channel, Envelope


class _Control(Struct):
    pass


# From a node actor to its actors, beside the directory's `Update`.


class ForgetNode(_Control, tag="Forget"):
    node: str


class BecomeGateway(_Control, tag="Serve"):
    """Become a gateway."""


class AuthUpdate(_Control, tag="Admit"):
    """Whom a gateway admits from now on. It comes before `BecomeGateway`.

    It is also the answer to a `AuthRevision` with a lower revision.
    """

    auth: AuthConfig = field(name="admission")
    revision: int


class CatalogChanged(_Control, tag="CatalogNews"):
    update: bytes


class OpenReplica(_Control, tag="Open"):
    assignment: Assignment
    peer: int
    fresh: bool
    usage_row: int = field(name="row")  # the actor's, in the tally that the node's streams share


class UpdateAssignment(_Control, tag="Assign"):
    assignment: Assignment


class CloseReplica(_Control, tag="Close"):
    """The replica is to be deleted."""

    group: str


class Stop(_Control, tag="Stop"):
    """End, having first handed over leaderships and clients if `gently`. Also for a node actor."""

    graceful: bool = field(name="gently", default=False)
    restart: bool = field(name="again", default=False)  # have Ray start the node actor anew


# From an actor to its node actor.


class HostedReplica(Struct):
    peer: int
    opened: bool = False
    ready: bool = False  # its identity is on disk


class Register(_Control, tag="Here"):
    """All that an actor is and has. It opens every link to a node actor."""

    record: ActorRecord
    replicas: dict[str, HostedReplica]
    usage_row: int | None = field(name="row")


class GatewayListening(_Control, tag="Listening"):
    url: str


class ReplicaOpened(_Control, tag="Opened"):
    group: str


class ReplicaReady(_Control, tag="Ready"):
    group: str
    peer: int


class ReplicaClosed(_Control, tag="Closed"):
    group: str


class HealthReport(_Control, tag="Troubles"):
    """All the actor's replicas that lack a leader or have a problem, whenever that changes."""

    groups: dict[str, UnhealthyReplica]


# Between node actors, beside the directory's `Update`.


class NodeList(_Control, tag="Known"):
    nodes: list[NodeRecord]


# From anyone.


class StatusRequest(_Control, tag="Ask"):
    """For the status of the receiver, or of the whole cluster."""

    id: int
    cluster: bool = False


class ReloadRequest(_Control, tag="Reload"):
    """Has a node actor take the logins of `config`. A trial only asks whether it would."""

    id: int
    config: Config  # with a hash in place of its link secret
    revision: int
    dry_run: bool = field(name="trial")


class ReloadResult(Struct, tag_field="type", tag="reload"):
    refusal: str  # empty if there is none
    revision: int  # of the logins that the node has
    unapplied: list[str]  # the other keys, where they differ from those that the node runs with


class AuthRevision(_Control, tag="HasLogins"):
    """The revision of the sender's logins. For a node actor or a gateway."""

    revision: int


class MetaRequest(_Control, tag="AskMeta"):
    """For a node actor, which answers with meta's JSON, or with an empty text."""

    id: int
    action: str
    body: bytes


class ControlResponse(_Control, tag="Answer"):
    id: int
    result: ActorStatus | NodeStatus | ClusterStatus | ReloadResult | str = field(name="status")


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
    | ReplicaReady
    | ReplicaClosed
    | HealthReport
    | NodeList
    | StatusRequest
    | MetaRequest
    | ControlResponse
    | AuthUpdate
    | ReloadRequest
    | AuthRevision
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
