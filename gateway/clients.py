"""All of a gateway's connections, what they share, and the `INFO` that they are sent."""

import asyncio
import platform
from base64 import b32encode
from hashlib import shake_128
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from jetray.gateway.accounts import Accounts, Logins
from jetray.gateway.connection import Connection
from jetray.gateway.leaders import Leaders
from jetray.gateway.limits import TICK_S, TURN_CONNECTIONS
from jetray.gateway.peers import Peers
from jetray.gateway.settings import Settings
from jetray.protocol.api_json import API_LEVEL, NATS_VERSION
from jetray.protocol.handshake import Info
from jetray.protocol.letters import Address


class Totals(Struct):
    total_connections: int = 0
    slow_consumers: int = 0
    in_msgs: int = 0
    in_bytes: int = 0
    out_msgs: int = 0
    out_bytes: int = 0


class Clients:
    def __init__(
        self,
        address: Address,
        settings: Settings,
        accounts: Accounts,
        leaders: Leaders,
        peers: Peers,
    ) -> None:
        self.limits = settings.limits
        self.logins = Logins(settings.token)
        self.accounts = accounts
        self.leaders = leaders
        self.peers = peers
        self.full = peers.full
        self.totals = Totals()
        self.connections: dict[int, Connection] = {}
        self.backlogged: set[Connection] = set()  # those with much waiting to be read
        self.subscription_ids = count(1)
        self._ids = count(1)
        self._url = ""
        self._untold: list[Connection] = []
        self._info = Info(
            server_id="N" + b32encode(shake_128(repr(address).encode()).digest(35)).decode()[:55],
            server_name=settings.name,
            version=NATS_VERSION,
            proto=1,
            go=f"python{platform.python_version()}",
            host=settings.host,
            port=settings.port,
            headers=True,
            auth_required=self.logins.required,
            max_payload=self.limits.max_payload,
            jetstream=True,
            cluster=settings.cluster,
            api_lvl=API_LEVEL,
        )

    @property
    def lame_duck(self) -> bool:
        return self._info.ldm

    def listening(self, host: str, port: int, url: str) -> None:
        self._info.host, self._info.port, self._url = host, port, url

    def connect(self) -> Connection:
        return Connection(self, next(self._ids))

    def admit(self, connection: Connection) -> bool:
        if len(self.connections) >= self.limits.max_connections:
            return False
        self.connections[connection.id] = connection
        self.totals.total_connections += 1
        return True

    def gone(self, connection: Connection) -> None:
        self.connections.pop(connection.id, None)
        self.backlogged.discard(connection)

    def info_for(self, connection: Connection, connect_info: bool) -> bytes:
        return replace(
            self._info,
            client_id=connection.id,
            client_ip=connection.ip,
            connect_info=connect_info,
            remote_account=connection.account if connect_info else "",
        ).frame()

    def urls_changed(self) -> None:
        """Like a lone nats-server, a lone gateway names no URL."""
        others = sorted(self.peers.urls())
        own = [self._url] if others and not self.lame_duck else []
        self._info.connect_urls = tuple(dict.fromkeys(own + others))
        self._untold = list(self.connections.values())
        self._tell_some(self._untold)

    def tick(self) -> None:
        for connection in list(self.backlogged):
            connection.check_progress()

    async def send_away(self, grace_s: float, spread_s: float) -> None:
        """Give notice, wait for clients to leave, and then close the rest a few at a time."""
        self._info.ldm = True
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

    def _tell_some(self, untold: list[Connection]) -> None:
        if untold is not self._untold:
            return
        for connection in untold[-TURN_CONNECTIONS:]:
            if connection.wants_info:
                connection.send_info()
        del untold[-TURN_CONNECTIONS:]
        if untold:
            asyncio.get_running_loop().call_soon(self._tell_some, untold)
