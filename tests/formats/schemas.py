"""Every schema that jetray encodes, and a text form of them that no Python name affects."""

import functools
import operator
import pkgutil
from pathlib import Path

import msgspec
from msgspec import inspect

SNAPSHOT = Path(__file__).with_name("schemas.txt")

# Each schema's label, and where it is declared. Kept fixtures use the labels of STORED.
STORED = {
    "node identity": "actors.identity:Identity",
    "cluster identity": "actors.layout:Charter",
    "cluster access": "actors.console:Access",
    "node endpoint": "link.directory:Endpoint",
    "catalog file record": "actors.journal:_Start|Record",
    "catalog update": "meta.catalog:Update",
    "assignment": "replica.assignment:Assignment",
    "raft hard state": "raft.ballot:Ballot",
    "raft membership": "raft.members:Membership",
    "raft members": "raft.members:Members",
    "store manifest": "store.manifest:Manifest",
    "segment header": "store.segment:Header",
    "segment index": "store.table:_Stored",
    "message run header": "store.run:_Head",
    "stream config": "protocol.stream_api:StreamConfig",
    "stream spec": "protocol.stream_api:StreamSpec",
    "stream command": "stream.entries:Command",
    "stream write metadata": "stream.entries:Note",
    "stream checkpoint": "stream.state:_Saved",
    "consumer registry command": "stream.feed_registry:Change",
    "consumer registry checkpoint": "stream.feed_registry:_Saved",
    "counter value": "stream.counters:_Value",
    "consumer config": "protocol.consumer_api:ConsumerConfig",
    "consumer spec": "protocol.roster:ConsumerSpec",
    "consumer entry": "consumer.steps:Turn",
    "consumer checkpoint": "consumer.state:State",
    "backup stream state": "backup.archive:StreamState",
    "backup consumer": "backup.archive:Consumer",
    "backup summary": "backup.directory:Summary",
    "backup set": "backup.sets:Listing",
    "logins": "gateway.access:Admission",
    "logins file": "actors.logins_record:LoginsRecord",
}
BETWEEN_ACTORS = {
    "link greeting": "link.handshake:Greeting",
    "envelope": "protocol.letters:Letter",
    "address": "protocol.letters:Address",
    "raft message": "raft.messages:Message",
    "merged heartbeat": "replica.pulses:Pulse",
    "snapshot transfer": "replica.transfer:Transfer",
    "snapshot header": "store.snapshot:_Head",
    "report to meta": "replica.assignment:Report|Broken",
    "message to meta": "meta.letters:ToMeta",
    "meta recovery": "meta.rescue:Rescue",
    "gateway to replica": "protocol.traffic:ToReplica",
    "replica to gateway": "protocol.traffic:ToGateway",
    "gateway to gateway": "gateway.peer_letters:PeerLetter",
    "server survey": "gateway.monitor.system:_Survey|_Finding",
    "consumer to stream": "stream.feed_letters:ToStream",
    "stream to consumer": "stream.feed_letters:ToConsumer",
    "source and origin": "stream.copy_letters:CopyLetter",
    "direct gets": "protocol.stream_api:LastGets",
    "end of a restore": "stream.backup:Ending",
    "dead letter replay": "protocol.dead_letters:QueueRequest,Queued,Republication",
    "commit of a restore": "protocol.backup_api:Commit",
    "node control": "actors.control:Control",
    "node spec": "actors.spec:NodeSpec",
    "reloaded logins": "actors.reloading:_Reloaded",
    "worker watchdog": "workers.watchdog:LeaseReport",
    "worker watchdog settings": "workers.watchdog_process:WatchdogSettings",
}
PUBLIC = {
    "config file": "config:Config",
    "cluster status": "actors.status:ClusterStatus",
    "node status": "actors.status:NodeStatus",
    "actor status": "actors.status:ActorStatus",
    "replica group status": "actors.status:GroupStatus",
    "INFO": "protocol.handshake:Info",
    "CONNECT": "protocol.handshake:Options",
    "pull request": "consumer.wishes:Wish",
    "lease renewal": "protocol.group_api:Renewal",
    "nak options": "consumer.acks:_NakOptions",
    "monitoring options": "gateway.monitor.readings:Options",
    "stream config request": "protocol.stream_api:_ConfigRequest",
    "stream requests": "protocol.stream_api:InfoRequest,PurgeRequest,DeleteMessageRequest,"
    "GetMessageRequest,StepDownRequest",
    "consumer requests": "protocol.consumer_api:CreateRequest,PageRequest,PauseRequest,"
    "ResetRequest,UnpinRequest",
    "cluster requests": "protocol.cluster_api:PeerRequest,MoveRequest,PageRequest",
    "backup requests": "protocol.backup_api:SnapshotRequest,RestoreRequest",
    "group requests": "protocol.group_api:KeysRequest,KeyRequest,EvictRequest,ReplayRequest",
    "group responses": "protocol.group_api:GroupInfo,KeysPage,Replayed",
    "operator requests": "protocol.operator_api:NodeRequest,RemoveNodeRequest,"
    "MoveMemoryRequest,RebalanceRequest,RecoverRequest",
    "operator responses": "protocol.operator_api:ClusterView,Rebalanced,RecoveryPlan",
}
SECTIONS = {"Stored": STORED, "Between actors": BETWEEN_ACTORS, "Public": PUBLIC}


def declared(place):
    """The type at `module:Name`. `A|B` is a union, and `A,B` a tuple of separate schemas."""
    module, names = place.split(":")

    def find(name):
        return pkgutil.resolve_name(f"jetray.{module}:{name}")

    if "," in names:
        return tuple[*map(find, names.split(","))]
    return functools.reduce(operator.or_, map(find, names.split("|")))


def structs_in(kind):
    """The `inspect.StructType` of each struct that a type holds, however deep, by its class."""
    found, waiting = {}, [inspect.type_info(kind)]
    while waiting:
        info = waiting.pop()
        if not isinstance(info, inspect.StructType):
            waiting += _parts(info)
        elif info.cls not in found:
            found[info.cls] = info
            waiting += [field.type for field in info.fields]
    return found


def default_of(field):
    """A field's default, or `msgspec.NODEFAULT`."""
    has_factory = field.default_factory is not msgspec.NODEFAULT
    return field.default_factory() if has_factory else field.default


def render():
    """All schemas as text. The Python name of a positional field is a comment."""
    labels = {declared(at): label for each in SECTIONS.values() for label, at in each.items()}
    lines = []
    for title, section in SECTIONS.items():
        for label, place in section.items():
            kind = declared(place)
            start = f"[{title}] {label}: "
            lines += [*_lines(start, inspect.type_info(kind), labels, expanded=kind), ""]
    return "\n".join(lines)


def _parts(info):
    values = msgspec.structs.astuple(info)
    flat = [each for value in values for each in (value if isinstance(value, tuple) else [value])]
    return [each for each in flat if isinstance(each, inspect.Type)]


def _lines(start, info, labels, end="", expanded=None):
    """One line for a type, and indented ones for its structs that are `expanded` or unlabelled."""
    structs = []
    others = {kind: label for kind, label in labels.items() if kind != expanded}
    yield start + _name(info, others, structs) + end
    for struct in structs:
        if len(structs) > 1:
            yield f"  {_shape(struct)}"
        for position, field in enumerate(struct.fields):
            default = default_of(field)
            end = "" if default is msgspec.NODEFAULT else f" = {_value(default)}"
            end += f"  # {field.name}" if struct.array_like else ""
            key = position if struct.array_like else field.encode_name
            for line in _lines(f"{key}: ", field.type, labels, end):
                yield ("    " if len(structs) > 1 else "  ") + line


def _name(info, labels, structs):
    match info:
        case inspect.Metadata():
            return _name(info.type, labels, structs)
        case inspect.StructType(cls=cls) if cls in labels:
            return f"<{labels[cls]}>"
        case inspect.StructType():
            structs.append(info)
            return _shape(info)
        case inspect.UnionType():
            return " | ".join(_name(each, labels, structs) for each in info.types)
        case inspect.LiteralType():
            return " | ".join(map(repr, info.values))
        case inspect.EnumType():
            return " | ".join(repr(each.value) for each in info.cls)
        case inspect.CustomType():
            return info.cls.__name__
        case inspect.CollectionType():
            return f"list[{_name(info.item_type, labels, structs)}]"
    name = type(info).__name__.removesuffix("Type").lower()
    parts = ", ".join(_name(each, labels, structs) for each in _parts(info))
    return f"{name}[{parts}]" if parts else name


def _shape(struct):
    tag = "" if struct.tag is None else f"({struct.tag!r})"
    return ("array" if struct.array_like else "map") + tag


def _value(default):
    if isinstance(default, msgspec.Struct):
        return "its defaults" if default == type(default)() else repr(msgspec.to_builtins(default))
    return repr(default)
