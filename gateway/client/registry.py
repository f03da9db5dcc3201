"""All of a gateway's connections, what they share, and the `INFO` that they are sent."""

import asyncio
import platform
from base64 import b32encode
from collections import Counter
from collections.abc import Callable
from hashlib import shake_128
from itertools import count
from operator import attrgetter

from msgspec.structs import replace

from jetray.gateway.auth.authenticator import Authenticator, Identity, PasswordChecker
from jetray.gateway.auth.config import AuthConfig
from jetray.gateway.auth.tls import server_context, trusted_cas
from jetray.gateway.client.connection import Connection
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.limits import TICK_S, TURN_CONNECTIONS
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.settings import GatewaySettings, TrafficTotals
from jetray.protocol.api.api_json import API_LEVEL, NATS_VERSION
from jetray.protocol.handshake import ServerInfo
from jetray.wire.envelope import Address


class ClientRegistry:
    def __init__(
        self,
        address: Address,
        settings: GatewaySettings,
        accounts: Accounts,
        leaders: LeaderSinks,
        peers: PeerGateways,
    ) -> None:
        self.limits = settings.limits
        self.passwords = PasswordChecker()
        self._account_tokens = settings.account_tokens
        self.account_connections: Counter[str] = Counter()  # connections, by account
        self.accounts = accounts
        self.leaders = leaders
        self.peers = peers
        self.full = peers.full
        self.totals = TrafficTotals()
        self.connections: dict[int, Connection] = {}
        self.backlogged: set[ClientWriter] = set()  # those with much waiting to be read
        self.listeners: list[Callable[[], None]] = []  # told of each new configuration
        self._ids = count(1)
        self._url = ""
        self._untold: list[Connection] = []
        self.info = ServerInfo(
            server_id="N" + b32encode(shake_128(repr(address).encode()).digest(35)).decode()[:55],
            server_name=settings.name,
            version=NATS_VERSION,
            proto=1,
            go=f"python{platform.python_version()}",
            host=settings.host,
            port=settings.port,
            headers=True,
            max_payload=self.limits.max_payload,
            jetstream=True,
            cluster=settings.cluster,
            api_lvl=API_LEVEL,
        )
        self.configure(settings.auth)

    def configure(self, auth_config: AuthConfig) -> None:
        """Take on who may connect and how. On `ValueError`, nothing has changed."""
        context, trusted = server_context(auth_config.tls), trusted_cas(auth_config.tls)
        self.tls, self.authorities = context, trusted
        self.tls_s = auth_config.tls.timeout_s
        self.info.tls_required, self.info.tls_verify = self.tls is not None, auth_config.tls.verify
        self.configure_users(auth_config)

    def configure_users(self, auth_config: AuthConfig) -> None:
        """Take on all of `admission` but its `tls`."""
        self.authenticator = Authenticator(auth_config, self.passwords, self._account_tokens)
        self.info.auth_required = self.authenticator.auth_required
        _in_slices(list(self.connections.values()), lambda each: each.entrance.review())
        for listener in self.listeners:
            listener()

    @property
    def lame_duck(self) -> bool:
        return self.info.ldm

    def listening(self, host: str, port: int, url: str) -> None:
        self.info.host, self.info.port, self._url = host, port, url

    def connect(self) -> Connection:
        return Connection(self, next(self._ids))

    def admit(self, connection: Connection) -> bool:
        if len(self.connections) >= self.limits.max_connections:
            return False
        self.connections[connection.id] = connection
        self.totals.total_connections += 1
        return True

    def join(self, identity: Identity) -> bool:
        """An account that has used up its connections can still be backed up."""
        account = identity.account
        is_full = (
            0
            <= self.authenticator.account(account).max_connections
            <= self.account_connections[account]
        )
        if is_full and not identity.by_account_token:
            return False
        self.account_connections[account] += 1
        return True

    def gone(self, connection: Connection) -> None:
        self.connections.pop(connection.id, None)
        self.backlogged.discard(connection.writer)

    def info_for(self, connection: Connection, connect_info: bool) -> bytes:
        account = connection.identity.account if connect_info and connection.identity else ""
        return replace(
            self.info,
            client_id=connection.id,
            client_ip=connection.ip,
            connect_info=connect_info,
            nonce=connection.entrance.nonce,
            remote_account=account,
            acc_is_sys=self.authenticator.account(account).system,
        ).frame()

    def urls_changed(self) -> None:
        """Like a lone nats-server, a lone gateway names no URL."""
        others = sorted(self.peers.urls())
        own = [self._url] if others and not self.lame_duck else []
        self.info.connect_urls = tuple(dict.fromkeys(own + others))
        self._untold.clear()
        self._untold = [each for each in self.connections.values() if each.wants_info]
        _in_slices(self._untold, Connection.send_info)

    def tick(self) -> None:
        total_bytes, most = 0, self.limits.max_total_pending
        share_bytes = min(self.limits.max_pending, most // max(len(self.backlogged), 1))
        for outbox in sorted(self.backlogged, key=attrgetter("pending_bytes")):
            outbox.stall_bytes = share_bytes // 2
            total_bytes += outbox.pending_bytes
            if total_bytes > most:
                outbox.on_slow_consumer(
                    f"over {most:,} bytes were waiting for all clients together"
                )
            else:
                outbox.check_deadline()

    async def drain(self, grace_s: float, spread_s: float) -> None:
        """Give notice, wait for clients to leave, and then close the rest a few at a time."""
        self.info.ldm = True
        self.urls_changed()
        loop = asyncio.get_running_loop()
        end_s = loop.time() + grace_s
        while self.connections and loop.time() < end_s:
            await asyncio.sleep(min(TICK_S, end_s - loop.time()))
        staying = list(self.connections.values())
        steps = max(1, min(len(staying), int(spread_s / TICK_S)))
        for step in range(steps):
            await asyncio.sleep(TICK_S if step else 0)
            for connection in staying[step::steps]:
                connection.close()


def _in_slices(connections: list[Connection], action: Callable[[Connection], None]) -> None:
    """Uses the list up."""
    for _ in range(min(len(connections), TURN_CONNECTIONS)):
        action(connections.pop())
    if connections:
        asyncio.get_running_loop().call_soon(_in_slices, connections, action)
