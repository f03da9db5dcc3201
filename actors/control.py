"""The letters of `Channel.CONTROL`: between node actors, and between one and its other actors."""

from msgspec import Struct, msgpack

from jetray.actors.status import ActorStatus, ClusterStatus, NodeStatus
from jetray.config import Config
from jetray.gateway.access import Admission
from jetray.link.directory import ActorRecord, NodeRecord, Update
from jetray.link.post import LinkPost
from jetray.meta.letters import Trouble
from jetray.protocol.letters import Address, Channel, Letter
from jetray.replica.assignment import Assignment


class _Control(Struct):
    pass


# From a node actor to its actors, beside the directory's `Update`.


class Forget(_Control, tag="Forget"):
    node: str


class Serve(_Control, tag="Serve"):
    """Become a gateway."""


class Admit(_Control, tag="Admit"):
    """Whom a gateway admits from now on. It comes before `Serve`.

    It is also the answer to a `HasLogins` with a lower revision.
    """

    admission: Admission
    revision: int


class CatalogNews(_Control, tag="CatalogNews"):
    update: bytes


class Open(_Control, tag="Open"):
    assignment: Assignment
    peer: int
    fresh: bool
    row: int  # the actor's, in the tally that the node's streams share


class Assign(_Control, tag="Assign"):
    assignment: Assignment


class Close(_Control, tag="Close"):
    """The replica is to be deleted."""

    group: str


class Stop(_Control, tag="Stop"):
    """End, having first handed over leaderships and clients if `gently`. Also for a node actor."""

    gently: bool = False
    again: bool = False  # have Ray start the node actor anew


# From an actor to its node actor.


class Holding(Struct):
    peer: int
    opened: bool = False
    ready: bool = False  # its identity is on disk


class Here(_Control, tag="Here"):
    """All that an actor is and has. It opens every link to a node actor."""

    record: ActorRecord
    replicas: dict[str, Holding]
    row: int | None


class Listening(_Control, tag="Listening"):
    url: str


class Opened(_Control, tag="Opened"):
    group: str


class Ready(_Control, tag="Ready"):
    group: str
    peer: int


class Closed(_Control, tag="Closed"):
    group: str


class Troubles(_Control, tag="Troubles"):
    """All the actor's replicas that lack a leader or have a problem, whenever that changes."""

    groups: dict[str, Trouble]


# Between node actors, beside the directory's `Update`.


class Known(_Control, tag="Known"):
    nodes: list[NodeRecord]


# From anyone.


class Ask(_Control, tag="Ask"):
    """For the status of the receiver, or of the whole cluster."""

    id: int
    cluster: bool = False


class Reload(_Control, tag="Reload"):
    """Has a node actor take the logins of `config`. A trial only asks whether it would."""

    id: int
    config: Config  # with a hash in place of its link secret
    revision: int
    trial: bool


class ReloadAnswer(Struct, tag_field="type", tag="reload"):
    refusal: str  # empty if there is none
    revision: int  # of the logins that the node has
    unapplied: list[str]  # the other keys, where they differ from those that the node runs with


class HasLogins(_Control, tag="HasLogins"):
    """The revision of the sender's logins. For a node actor or a gateway."""

    revision: int


class AskMeta(_Control, tag="AskMeta"):
    """For a node actor, which answers with meta's JSON, or with an empty text."""

    id: int
    action: str
    body: bytes


class Answer(_Control, tag="Answer"):
    id: int
    status: ActorStatus | NodeStatus | ClusterStatus | ReloadAnswer | str


Control = (
    Update
    | Forget
    | Serve
    | CatalogNews
    | Open
    | Assign
    | Close
    | Stop
    | Here
    | Listening
    | Opened
    | Ready
    | Closed
    | Troubles
    | Known
    | Ask
    | AskMeta
    | Answer
    | Admit
    | Reload
    | HasLogins
)

_decode = msgpack.Decoder(Control).decode
_encode = msgpack.Encoder().encode


def read(letter: Letter) -> Control:
    message: Control = _decode(letter.data)
    return message


def tell(post: LinkPost, message: Control, *receivers: Address) -> None:
    data = _encode(message)
    for receiver in receivers:
        post.send(Letter(receiver, post.actor, Channel.CONTROL, data))
