"""The settings that a gateway starts with, and the status that it reports."""

from msgspec import Struct

from jetray.gateway.auth.account_tokens import SigningKey
from jetray.gateway.auth.config import AuthConfig
from jetray.gateway.limits import Limits


class GatewaySettings(Struct, frozen=True, kw_only=True):
    """A gateway's host, how it names itself, and its first auth config and limits."""

    name: str  # the node's, as users see it
    host: str = "127.0.0.1"
    advertise: str = ""  # the host, or host:port, that clients are told of; by default, `host`
    cluster: str = "jetray"
    auth: AuthConfig = AuthConfig()
    limits: Limits = Limits()
    account_tokens: SigningKey = SigningKey()


class GatewayStatus(Struct, frozen=True, kw_only=True):
    """A gateway's part of `jetray status`. Totals count from the gateway's start."""

    url: str
    connections: int
    total_connections: int
    subscriptions: int
    slow_consumers: int
    paused_connections: int  # not read, because a leader, a gateway or a subscriber is behind
    in_msgs: int
    in_bytes: int
    out_msgs: int
    out_bytes: int
    peers: int  # other gateways whose subscriptions are known
    routes: int  # streams, consumers and meta, as far as they have a known leader
    lame_duck: bool
    compiled: bool  # whether the hot path runs compiled
