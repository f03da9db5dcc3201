"""The `INFO` that a gateway sends its clients.

Only this module changes the gateway's `ServerInfo`.
"""

import platform
from base64 import b32encode
from hashlib import shake_128

from msgspec.structs import replace

from jetray.gateway.auth.authenticator import AccountResolver, Authenticator
from jetray.gateway.settings import GatewaySettings
from jetray.protocol.api.api_json import API_LEVEL, NATS_VERSION
from jetray.protocol.handshake import ServerInfo
from jetray.wire.envelope import Address


class GatewayInfo:
    """Keeps `server` up to date with the gateway's address, peers and auth config."""

    def __init__(
        self,
        address: Address,
        settings: GatewaySettings,
        authenticator: Authenticator,
        resolver: AccountResolver,
    ) -> None:
        self.url = ""  # at which clients reach this gateway, as host:port
        self.server = ServerInfo(
            server_id="N" + b32encode(shake_128(repr(address).encode()).digest(35)).decode()[:55],
            server_name=settings.name,
            version=NATS_VERSION,
            proto=1,
            go=f"python{platform.python_version()}",
            host=settings.host,
            port=0,
            headers=True,
            max_payload=settings.limits.max_payload,
            jetstream=True,
            cluster=settings.cluster,
            api_lvl=API_LEVEL,
        )
        self._authenticator, self._resolver = authenticator, resolver
        self._on_auth_changed()
        authenticator.listeners.append(self._on_auth_changed)

    def set_address(self, host: str, port: int) -> None:
        self.server.host, self.server.port = host, port
        self.url = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def set_cluster(self, peer_urls: list[str], lame_duck: bool = False) -> None:
        """Set `connect_urls`, and `ldm` for good. As in NATS, a lone gateway names no URL."""
        self.server.ldm |= lame_duck
        own = [self.url] if peer_urls and not self.server.ldm else []
        self.server.connect_urls = tuple(dict.fromkeys(own + sorted(peer_urls)))

    def frame(self, client_id: int, ip: str, nonce: str, account: str = "") -> bytes:
        """Return one client's `INFO`. `account` is given only in the one that confirms a login."""
        settings = self._resolver.find(account) if account else None
        return replace(
            self.server,
            client_id=client_id,
            client_ip=ip,
            connect_info=bool(account),
            nonce=nonce,
            remote_account=account,
            acc_is_sys=settings is not None and settings.system,
        ).frame()

    def _on_auth_changed(self) -> None:
        server, auth = self.server, self._authenticator
        server.tls_required, server.tls_verify = auth.tls_required, auth.tls_verify
        server.auth_required = auth.auth_required
