"""NodeConfig, HostsConfig, LogConfig, Config, MAX_PAYLOAD_BYTES, LINK_SECRET_CHARACTERS, key_of, changed_keys, non_defaults."""

from hashlib import sha256
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from jetray.config.actor_limits import Limits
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
    name: str = ""
    tags: tuple[str, ...] = ()
    zone: str = ""
    advertise: str = ""  # the host, or host:port, that clients are told of


class HostsConfig(Struct, frozen=True):
    """Under `ray up`."""

    listen: str = "0.0.0.0"  # for clients
    port: Annotated[int, Meta(ge=1, le=65535)] = 4222
    link_port: Annotated[int, Meta(ge=1, le=65535)] = 6222  # each node actor's
    link_tls: bool = True


class LogConfig(Struct, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"


class Config(Struct, frozen=True):
    token: str = ""  # what clients must present
    accounts: dict[str, Account] = {}
    mappings: tuple[SubjectMapping, ...] = ()  # of the default account
    tls: TlsConfig = TlsConfig()
    domain: str = ""  # the JetStream domain that clients may name
    link_secret: str = ""  # by default, generated and kept in the data directory
    monitor_port_offset: Annotated[int, Meta(ge=0, le=65535)] = 4000  # from the client port
    nodes: dict[str, NodeConfig] = {}  # by name under `jetray up`, by address under `ray up`
    hosts: HostsConfig = HostsConfig()
    log: LogConfig = LogConfig()
    actors: Limits = Limits()
    gateway: gateway_limits.Limits = gateway_limits.Limits()
    meta: meta_limits.Limits = meta_limits.Limits()
    stream: stream_limits.Limits = stream_limits.Limits()
    consumer: consumer_limits.Limits = consumer_limits.Limits()
    replica: replica_limits.Limits = replica_limits.Limits()
    link: link_limits.Limits = link_limits.Limits()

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
        return AuthConfig(self.token, self.accounts, self.mappings, self.tls, self.domain)

    def with_auth(self, auth: AuthConfig) -> "Config":
        return structs.replace(self, **structs.asdict(auth))

    def with_hashed_link_secret(self) -> "Config":
        """For comparing over a link, which the secret itself never crosses."""
        return structs.replace(self, link_secret=sha256(self.link_secret.encode()).hexdigest())

    def __repr__(self) -> str:
        return "Config(...)"  # it holds secrets


def changed_keys(old: Any, new: Any, key: str = "") -> list[str]:
    """The keys at which two configurations differ, such as `gateway.max_payload`."""
    if old == new:
        return []
    if isinstance(old, Struct) and isinstance(new, Struct):
        old, new = ({key_of(k): v for k, v in structs.asdict(x).items()} for x in (old, new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [key]
    return [
        changed
        for name in old | new
        for changed in changed_keys(old.get(name), new.get(name), f"{key}.{name}".removeprefix("."))
    ]


def non_defaults(value: Any) -> Any:
    """Part of a configuration as plain data, without the keys that have their default values."""
    match value:
        case Struct():
            given = ((each, getattr(value, each.name)) for each in structs.fields(value))
            return {each.name: non_defaults(v) for each, v in given if v not in (each.default, {})}
        case dict():
            return {name: non_defaults(each) for name, each in value.items()}
        case tuple():
            return [non_defaults(each) for each in value]
    return value


def key_of(field: str) -> str:
    return field.removesuffix("_s") if not field.endswith("_per_s") else field
