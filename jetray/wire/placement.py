"""How a stream tells meta which consumers to place, on `Channel.MACHINE`.

The stream's log decides which consumers exist. Its leader repeats a `PlacementUpdate` to every meta replica
until meta's leader answers with a `PlacementAck` of that version. Versions are `(epoch, count)`,
compared as tuples, and meta keeps one for each stream, starting from `(0, 0)`.
"""

from msgspec import Struct, field

PlacementVersion = tuple[int, int]


class ConsumerSpec(Struct, frozen=True):
    """A consumer's `Assignment.spec`. It never changes: the config comes from the stream."""

    account: str = field(name="account")
    stream: str = field(name="stream")
    stream_group: str = field(name="stream_group")
    name: str = field(name="name")


class DesiredConsumer(Struct, frozen=True):
    raft_group: str = field(name="group")  # never reused
    spec: ConsumerSpec
    replicas: int  # 0 for one beside each replica of the stream
    in_memory: bool = field(name="volatile")


class PlacementUpdate(Struct, frozen=True, tag="Roster"):
    """From a stream's leader. Meta acts on it if `version` is above the one it holds, and that one
    is at least `since`. With no `since` it is complete, and the stream has no other consumers.
    """

    since: PlacementVersion | None
    version: PlacementVersion
    desired: list[DesiredConsumer] = field(name="wanted")  # new or changed
    removed: list[str]  # groups


class PlacementAck(Struct, frozen=True, tag="RosterHeld", array_like=True):
    """Meta's answer to every `PlacementUpdate`, acted on or not: the version that it has committed."""

    version: PlacementVersion
