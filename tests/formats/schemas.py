"""Every schema that jetray encodes, and a text form of them that no Python name affects."""

import functools
import operator
import pkgutil
import re
from inspect import getsource
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import inspect

from jetray.gateway.api import call_table as table
from jetray.wire.api_call import declared_in

SNAPSHOT = Path(__file__).with_name("schemas.txt")
API_SNAPSHOT = Path(__file__).with_name("api_schemas.txt")

# Each schema's label, and where it is declared. Kept fixtures use the labels of STORED.
STORED = {
    "node identity": "actors.data_dir.identity:NodeIdentity",
    "cluster identity": "actors.data_dir.bootstrap:ClusterIdentity",
    "cluster access": "actors.admin_client:ClusterAccess",
    "node endpoint": "link.directory:Endpoint",
    "catalog file record": "actors.data_dir.journal:_Start|JournalRecord",
    "catalog update": "meta.catalog.catalog:CatalogUpdate",
    "assignment": "replica.assignment:Assignment",
    "raft hard state": "raft.hard_state:HardState",
    "raft membership": "raft.members:Membership",
    "raft members": "raft.members:Members",
    "store manifest": "store.checkpoint.manifest:Manifest",
    "segment header": "store.log.segment:SegmentHeader",
    "segment index": "store.messages.table:_IndexFile",
    "message run header": "store.format.run:_Head",
    "stream config": "protocol.api.stream_api:StreamConfig",
    "stream spec": "wire.stream_spec:StreamSpec",
    "stream command": "stream.state.entries:Command",
    "stream write metadata": "stream.state.entries:WriteMeta",
    "stream checkpoint": "stream.state.state:_Checkpoint",
    "subject table part": "stream.state.subjects.saved:_Part",
    "subject table page": "stream.state.subjects.saved:_Page",
    "consumer registry command": "stream.state.entries:RegistryCommand",
    "consumer registry checkpoint": "stream.state.registry:_Checkpoint",
    "counter value": "stream.write.counters:_Value",
    "consumer config": "protocol.api.consumer_api:ConsumerConfig",
    "consumer spec": "wire.placement:ConsumerSpec",
    "consumer entry": "consumer.state.commands:CommandBatch",
    "consumer checkpoint": "consumer.state.delivery_state:DeliveryState",
    "backup stream state": "backup.format.archive:ArchivedStreamState",
    "backup consumer": "backup.format.archive:ArchivedConsumer",
    "backup summary": "backup.storage.directory:BackupSummary",
    "backup set": "backup.storage.sets:SetListing",
    "logins": "gateway.auth.config:AuthConfig",
    "logins file": "actors.data_dir.auth_record:AuthRecord",
    "node name": "actors.hosts.host_dir:_SavedName",
    "head identity": "actors.hosts.head_state:_Head",
    "launch": "actors.hosts.head_state:Launch",
    "last deployment": "actors.existing_ray.last_deployment:_Record",
    "backup group records": "backup.format.group_records:GroupRecords",
    "pool version": "workers.pools.deployed.directory:Version",
    "pool refusal": "workers.pools.deployed.directory:Refusal",
    "pool code": "workers.pools.code:Code",
    "local Ray access": "actors.ray.local_ray:RayAccess",
}
BETWEEN_ACTORS = {
    "link greeting": "link.handshake:Greeting",
    "envelope": "wire.envelope:Envelope",
    "address": "wire.envelope:Address",
    "raft message": "raft.messages:RaftMessage",
    "merged heartbeat": "replica.hosting.heartbeats:ActorHeartbeat",
    "snapshot transfer": "replica.transfer.wire:TransferMessage",
    "snapshot header": "store.checkpoint.snapshot:_Head",
    "report to meta": "replica.assignment:MembershipReport|FailureReport",
    "message to meta": "meta.wire:ToMeta",
    "meta recovery": "meta.api.meta_recovery:MetaRecoveryRequest",
    "gateway to replica": "wire.gateway:ToReplica",
    "replica to gateway": "wire.gateway:ToGateway",
    "gateway to gateway": "gateway.cluster.wire:PeerMessage",
    "server survey": "gateway.monitor.system:_StatsRequest|_StatsReply",
    "consumer to stream": "wire.consumer_feed:ToStream",
    "stream to consumer": "wire.consumer_feed:ToConsumer",
    "group to target": "wire.consumer_feed:StoreOutputs",
    "bound commit": "wire.gateway:BoundCommit",
    "source and origin": "wire.sources:SourceWire",
    "end of a restore": "wire.restore:RestoreEnd",
    "dead letter replay": (
        "wire.api_bodies:QueueReplaysRequest,QueueReplaysResponse,RepublishRequest"
    ),
    "commit of a restore": "wire.api_bodies:RestoreCommit",
    "node control": "actors.control:Control",
    "node spec": "actors.spec:NodeSpec",
    "name in a node spec": "actors.hosts.host_dir:_SavedSpec",
    "call to a host": "actors.hosts.host_calls:_Call,_Answer",
    "host probe": "actors.hosts.host_dir:HostProbe",
    "encrypted call": "actors.existing_ray.encryption:Message",
    "deployed settings": "actors.existing_ray.host_tasks:Settings,_Revision",
    "host inspection": "actors.existing_ray.host_tasks:Inspection",
    "supervisor goal": "actors.existing_ray.supervisor_actor:Goal",
    "supervisor report": "actors.existing_ray.supervisor:Report",
    "setup report": "actors.hosts.head_state:SetupReport",
    "reloaded logins": "actors.auth_reload:_SavedAuth",
    "page of a group's records": "wire.restore:RecordsPage",
    "pool to worker": "workers.pools.actor:Setup",
    "worker to pool": "workers.pools.actor:Placement,Report",
    "pool status": "workers.pools.deployed.directory:Status",
    "worker watchdog": "workers.watchdog:LeaseReport",
    "worker watchdog settings": "workers.watchdog_process:WatchdogSettings",
}
PUBLIC = {
    "config file": "config.schema:Config",
    "cluster status": "actors.status:ClusterStatus",
    "node status": "actors.status:NodeStatus",
    "actor status": "actors.status:ActorStatus",
    "replica group status": "actors.status:RaftGroupStatus",
    "INFO": "protocol.handshake:ServerInfo",
    "CONNECT": "protocol.handshake:ConnectOptions",
    "pull request": "consumer.delivery.pull_request:PullRequest",
    "lease renewal": "protocol.api.group_api:LeaseRenewal",
    "nak options": "consumer.acks.ack_format:_NakOptions",
    "delete request": "protocol.api.deletion:DeleteRequest",
    "commit": "protocol.api.commit_api:Commit,CommitReply",
    "monitoring options": "gateway.monitor.server_stats:MonitorOptions",
    "stream config request": "protocol.api.stream_api:_ConfigRequest",
    "stream requests": (
        "protocol.api.stream_api:"
        "InfoRequest,PurgeRequest,DeleteMessageRequest,GetMessageRequest,StepDownRequest"
    ),
    "consumer requests": (
        "protocol.api.consumer_api:"
        "CreateRequest,ConsumerPageRequest,PauseRequest,ResetRequest,UnpinRequest"
    ),
    "cluster requests": "protocol.api.cluster_api:PeerRequest,MoveRequest,StreamPageRequest",
    "backup requests": "protocol.api.backup_api:SnapshotRequest,RestoreRequest",
    "group requests": "protocol.api.group_api:KeysRequest,KeyRequest,EvictRequest,ReplayRequest",
    "group responses": "protocol.api.group_api:GroupInfo,KeysPage,ReplayResponse",
    "operator requests": (
        "protocol.api.operator_api:"
        "NodeRequest,RemoveNodeRequest,MoveMemoryRequest,RebalanceRequest,RecoverRequest"
    ),
    "operator responses": "protocol.api.operator_api:ClusterView,RebalanceResponse,RecoveryPlan",
}
SECTIONS = {"Stored": STORED, "Between actors": BETWEEN_ACTORS, "Public": PUBLIC}


def declared(location):
    """The type at `module:Name`. `A|B` is a union, and `A,B` a tuple of separate schemas."""
    module, names = location.split(":")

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
    """All schemas as text. The label of a positional field is a comment."""
    labels = {declared(at): label for each in SECTIONS.values() for label, at in each.items()}
    lines = []
    for title, section in SECTIONS.items():
        for label, location in section.items():
            kind = declared(location)
            start = f"[{title}] {label}: "
            lines += [*_lines(start, inspect.type_info(kind), labels, expanded=kind), ""]
    return "\n".join(lines)


def api_schemas():
    """The structs of declared API calls that `SECTIONS` does not reach, by label.

    They are those that a handler decodes with `decode_request` or is annotated to return, so a
    new call needs no entry in any list.
    """
    listed = {
        cls
        for each in SECTIONS.values()
        for at in each.values()
        for cls in structs_in(declared(at))
    }
    found = {}
    owners = *table.OF_STREAM, *table.OF_CONSUMER, *table.OF_META, *table.OF_GATEWAY
    for call in sorted(declared_in(*owners), key=lambda call: call.action):
        names = re.findall(r"decode_request\(\s*[\w.]+,\s*([\w.]+)", getsource(call.handler))
        result = call.handler.__annotations__.get("return")
        kinds = [("request", eval(name, call.handler.__globals__)) for name in names]
        kinds += [("response", each) for each in (result, *get_args(result))]
        for role, kind in kinds:
            is_struct = isinstance(kind, type(msgspec.Struct)) and kind is not msgspec.Struct
            if is_struct and kind not in {*listed, *found.values()}:
                found[f"{call.action} {role}"] = kind
    return found


def render_api():
    """The schemas of `api_schemas`, as text."""
    labels = {declared(at): label for each in SECTIONS.values() for label, at in each.items()}
    blocks = (
        _lines(f"{label}: ", inspect.type_info(kind), labels)
        for label, kind in api_schemas().items()
    )
    return "\n".join(line for block in blocks for line in (*block, ""))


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
            end += f"  # {field.encode_name}" if struct.array_like else ""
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
