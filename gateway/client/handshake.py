"""The checks that let one connection in: TLS, and then its credentials.

Both are checked again after every config reload.
"""

import asyncio
import ssl

from jetray.gateway.auth.authenticator import Identity, Proof
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.auth.tls import certificate_names
from jetray.gateway.client.writer import ClientWriter
from jetray.protocol.handshake import ConnectOptions


class Handshake:
    """Upgrades one connection to TLS, and checks its certificate and credentials."""

    def __init__(self, auth: LiveAuth, writer: ClientWriter) -> None:
        self.nonce = auth.authenticator.new_nonce()
        self._auth = auth
        self._writer = writer
        self._trusted_cas = auth.trusted_cas  # one of these signed the client's certificate, if any

    def lacks_tls(self) -> bool:
        """Whether the connection is open without TLS. One that is being upgraded is not open."""
        return self._writer.open and self._writer.transport.get_extra_info("sslcontext") is None

    async def start_tls(
        self, protocol: asyncio.Protocol, context: ssl.SSLContext
    ) -> asyncio.Transport | None:
        """Return the TLS transport. Nothing is written meanwhile. Raises `OSError`."""
        plain, timeout_s = self._writer.detach(), self._auth.tls.timeout_s
        return await asyncio.get_running_loop().start_tls(
            plain, protocol, context, server_side=True, ssl_handshake_timeout=timeout_s
        )

    def identify(self, options: ConnectOptions) -> tuple[Identity | None, Proof]:
        """Return the identity that a `CONNECT` claims, and whether it proves the claim."""
        names = certificate_names(self._writer.transport.get_extra_info("peercert"))
        return self._auth.authenticator.identify(options, self.nonce, names)

    def revalidate(self, identity: Identity) -> Identity | None:
        """Return the identity as the current config has it, or None if it is no longer valid."""
        auth = self._auth
        if auth.tls_context is not None and (auth.tls.verify or identity.user.certificate):
            certificate = self._writer.transport.get_extra_info("peercert")
            if not certificate or not self._trusted_cas <= auth.trusted_cas:
                return None
        return auth.authenticator.revalidate(identity)
