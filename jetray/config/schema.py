"""The settings of a cluster, as structs, and the keys by which a configuration file names them.

A key is a field's encoded name, so it stays the same when the field is renamed. A field that ends
in `_s` is a duration, and its key drops that suffix. A `Config` checks itself when it is built.
"""

from hashlib import sha256
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, inspect, structs

from jetray.config import actor_limits, resource_limits
from jetray.consumer import limits as consumer_limits
from jetray.gateway import limits as gateway_limits
from jetray.gateway.auth.config import Account, AuthConfig, TlsConfig
from jetray.link import limits as link_limits
from jetray.meta import limits as meta_limits
from jetray.protocol.mappings import SubjectMapping
from jetray.replica import limits as replica_limits
from jetray.stream import limits as stream_limits

MAX_PAYLOAD_BYTES = 64 << 20
LINK_SECRET_CHARACTERS = 16  # at least; guesses can be tried offline against a link's proof


class NodeConfig(Struct, frozen=True):
    """The settings of one node."""

    name: str = ""
    """The name that the node shows to clients and operators. By default it is the node's key under
    `nodes`.
    """
    tags: tuple[str, ...] = ()
    """The tags that a stream's placement can require of a node."""
    zone: str = ""
    """The node's failure zone. The replicas of a stream are spread over zones."""
    advertise: str = ""
    """The host, or `host:port`, at which clients are told to reach the node. By default it is the
    node's own address.
    """


class HostsConfig(Struct, frozen=True):
    """The addresses and ports of the nodes under `ray up` and `jetray deploy`."""

    listen: str = "0.0.0.0"
    """The address on which each host listens for clients."""
    port: Annotated[int, Meta(ge=1, le=65535)] = 4222
    """The port on which each host listens for clients."""
    link_port: Annotated[int, Meta(ge=1, le=65535)] = 6222
    """The port on which each node actor listens for the other nodes."""
    link_tls: bool = True
    """Whether the links between hosts use mutual TLS, with a certificate that is made for the
    cluster. To change it, stop the whole cluster first.
    """


class LogConfig(Struct, frozen=True):
    """What each node writes to its log file."""

    level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe level that is logged."""
    format: Literal["text", "json"] = "text"
    """Whether each record is a line of text or a JSON object."""


class Config(Struct, frozen=True):
    """All the settings of a cluster."""

    token: str = ""
    """The owner's token: clients that present it log in to the default account, with all
    permissions. Under `ray up`, one is generated if none is given. So it is under
    `jetray up` beyond loopback, unless there are users.
    """
    accounts: dict[str, Account] = {}
    """The accounts, by name, each with its users, limits and mappings."""
    mappings: tuple[SubjectMapping, ...] = ()
    """The subject mappings of the default account."""
    tls: TlsConfig = TlsConfig()
    """TLS for client connections."""
    domain: str = ""
    """A JetStream domain name. `$JS.<domain>.API.>` becomes another name for `$JS.API.>`, before
    permissions are checked.
    """
    link_secret: str = ""
    """The secret with which actors prove that they belong to the cluster, of at least 16
    characters. By default one is generated and kept in the data directory. To change it, stop the
    whole cluster first.
    """
    monitor_port_offset: Annotated[int, Meta(ge=0, le=65535)] = 4000
    """Each node serves monitoring on its client port plus this number. 0 turns monitoring off."""
    nodes: dict[str, NodeConfig] = {}
    """The settings of individual nodes. A node's key is `n1`, `n2` and so on under `jetray up` and
    `jetray deploy`. Under `ray up` it is the address at which the node was created.
    """
    hosts: HostsConfig = HostsConfig()
    """The addresses and ports of the nodes under `ray up` and `jetray deploy`."""
    log: LogConfig = LogConfig()
    """What each node writes to its log file."""
    actors: actor_limits.Limits = actor_limits.Limits()
    """How many actors each node runs. When every node of a `ray up` cluster is at capacity, the
    autoscaler adds a node.
    """
    resources: resource_limits.Limits = resource_limits.Limits()
    """How much memory and storage the streams of each node may use."""
    gateway: gateway_limits.Limits = gateway_limits.Limits()
    """The limits on client connections. Where nats-server has the same setting, the name is the
    same.
    """
    meta: meta_limits.Limits = meta_limits.Limits()
    """The limits and timings of the meta layer, which places streams and consumers on nodes."""
    stream: stream_limits.Limits = stream_limits.Limits()
    """The limits and timings of every stream."""
    consumer: consumer_limits.Limits = consumer_limits.Limits()
    """The limits and timings of every consumer."""
    replica: replica_limits.Limits = replica_limits.Limits()
    """The limits and timings of replication and storage."""
    link: link_limits.Limits = link_limits.Limits()
    """The limits and timings of the links between actors."""

    def __post_init__(self) -> None:
        _ = self.auth  # which checks itself
        if 0 < len(self.link_secret) < LINK_SECRET_CHARACTERS:
            raise ValueError(f"link_secret needs at least {LINK_SECRET_CHARACTERS} characters")
        if self.gateway.max_payload > min(MAX_PAYLOAD_BYTES, self.gateway.max_pending):
            raise ValueError("gateway.max_payload may not be over 64MB or gateway.max_pending")
        if self.replica.heartbeat_interval_s * 2 > self.replica.raft.election_timeout_s:
            raise ValueError("replica.raft.silence must be at least twice replica.pulse")
        if self.link.queue_bytes < 2 * self.gateway.max_payload + 2 * self.gateway.window_bytes:
            raise ValueError(
                "link.queue_bytes must be at least twice gateway.max_payload and"
                " gateway.window_bytes together"
            )

    @property
    def auth(self) -> AuthConfig:
        """The settings that a reload can change in a running cluster."""
        return AuthConfig(self.token, self.accounts, self.mappings, self.tls, self.domain)

    def with_auth(self, auth: AuthConfig) -> "Config":
        return structs.replace(self, **structs.asdict(auth))

    def with_hashed_link_secret(self) -> "Config":
        """Return a copy that can be compared over a link, which the secret itself never crosses."""
        return structs.replace(self, link_secret=sha256(self.link_secret.encode()).hexdigest())

    def __repr__(self) -> str:
        return "Config(...)"  # it holds secrets


def changed_keys(old: Any, new: Any, key: str = "") -> list[str]:
    """List the keys at which two configurations differ, such as `gateway.max_payload`."""
    if old == new:
        return []
    if isinstance(old, Struct) and isinstance(new, Struct):
        old, new = by_key(old), by_key(new)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [key]
    return [
        changed
        for name in old | new
        for changed in changed_keys(old.get(name), new.get(name), f"{key}.{name}".removeprefix("."))
    ]


def non_defaults(value: Any) -> Any:
    """Convert part of a configuration to plain data, without the keys that have their defaults."""
    match value:
        case Struct():
            given = ((each, getattr(value, each.name)) for each in structs.fields(value))
            return {f.encode_name: non_defaults(v) for f, v in given if v not in (f.default, {})}
        case dict():
            return {name: non_defaults(each) for name, each in value.items()}
        case tuple():
            return [non_defaults(each) for each in value]
    return value


def by_key(section: Struct) -> dict[str, Any]:
    """Return the values of one section of a configuration, by their keys."""
    return {key_of(field): getattr(section, field.name) for field in structs.fields(section)}


def key_of(field: structs.FieldInfo | inspect.Field) -> str:
    """Return the key by which a configuration file names a field."""
    name = field.encode_name
    return name if name.endswith("_per_s") else name.removesuffix("_s")
