"""How a stream tells meta which consumers to place, on `Channel.MACHINE`.

The stream's log decides which consumers exist. Its leader repeats a `PlacementUpdate` to every meta
replica until meta's leader answers with a `PlacementAck` of that version. Versions are `(epoch,
count)`, compared as tuples, and meta keeps one for each stream, starting from `(0, 0)`.
"""

from msgspec import Struct, field

PlacementVersion = tuple[int, int]


class ConsumerSpec(Struct, frozen=True):
    """A consumer's `Assignment.spec`. It never changes: the config comes from the stream."""

    account: str = field(name="account")
    stream: str = field(name="stream")
    stream_group: str = field(name="stream_group")
    name: str = field(name="name")
    has_state: bool = field(name="has_state", default=False)  # it is a group with state


class DesiredConsumer(Struct, frozen=True):
    """A consumer that its stream wants placed on nodes."""

    raft_group: str = field(name="group")  # never reused
    spec: ConsumerSpec
    replicas: int  # 0 for one beside each replica of the stream
    in_memory: bool = field(name="volatile")


class PlacementUpdate(Struct, frozen=True, tag="Roster"):
    """Changes to a stream's set of consumers, from its leader.

    Meta acts on an update if `version` is above the version it holds, and that one is at least
    `since`. An update with no `since` is complete: the stream has no other consumers.
    """

    since: PlacementVersion | None
    version: PlacementVersion
    desired: list[DesiredConsumer] = field(name="wanted")  # new or changed
    removed: list[str]  # groups


class PlacementAck(Struct, frozen=True, tag="RosterHeld", array_like=True):
    """Meta's answer to every `PlacementUpdate`, acted on or not: the version it has committed."""

    version: PlacementVersion
