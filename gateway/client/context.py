"""The parts of a gateway that all of its connections and sessions share."""

from dataclasses import dataclass

from jetray.gateway.auth.api_permissions import EffectsOf
from jetray.gateway.auth.authenticator import AccountResolver, Authenticator
from jetray.gateway.client.info import GatewayInfo
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.limits import Limits
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.flow_window import FlowWindows
from jetray.gateway.routing.flush_queue import FlushQueue
from jetray.gateway.runtime import Runtime


@dataclass
class TrafficTotals:
    """Counters over all of a gateway's clients, named as in nats-server's `varz`."""

    total_connections: int = 0
    slow_consumers: int = 0
    in_msgs: int = 0
    in_bytes: int = 0
    out_msgs: int = 0
    out_bytes: int = 0


@dataclass(eq=False)
class ClientContext:
    """What a `Connection` and its `Session` are given."""

    runtime: Runtime
    limits: Limits
    authenticator: Authenticator
    resolver: AccountResolver
    effects_of: EffectsOf
    info: GatewayInfo
    totals: TrafficTotals
    accounts: Accounts
    windows: FlowWindows
    leaders: LeaderSinks
    peers: PeerGateways
    writers: FlushQueue  # those that have been written to in this loop turn
