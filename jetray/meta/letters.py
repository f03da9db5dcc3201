"""What nodes tell meta, and what it tells them, on `Channel.MACHINE`.

Whatever is for meta goes to each of its replicas, and is repeated until it has had its effect.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct, msgpack

from jetray.meta.catalog import NodeInfo, Update
from jetray.protocol.roster import Roster
from jetray.replica.replica import ReplicaStatus

HELLO_S = 1.0


class Trouble(Struct, frozen=True):
    """A replica that knows of no leader, or has a problem."""

    last_index: int
    problem: str = ""
    last_term: int = 0  # of the entry at `last_index`
    whole: bool = True  # it has lost nothing that it once acknowledged


def troubles_of(statuses: Iterable[ReplicaStatus]) -> dict[str, Trouble]:
    return {
        each.group: Trouble(each.last_index, each.problem or "", each.last_term, each.whole)
        for each in statuses
        if each.leader is None or each.problem
    }


class Load(Struct, frozen=True):
    full: bool = False  # its disk has no room for new replicas
    spent: bool = False  # it has started as many actors as it may
    troubles: dict[str, Trouble] = {}  # by group


class Hello(Struct, frozen=True, tag="Hello"):
    """From a node: every `HELLO_S`, when it finds a meta replica, and after a gap or a deletion."""

    node: NodeInfo
    revision: int  # of its catalog
    cleared: int  # its catalog is on disk up to this revision, and those orders are carried out
    load: Load = Load()


ToMeta = Hello | Roster
ToNode = Update

decode_to_meta: Callable[[bytes], ToMeta] = msgpack.Decoder(ToMeta).decode
decode_to_node: Callable[[bytes], ToNode] = msgpack.Decoder(ToNode).decode
