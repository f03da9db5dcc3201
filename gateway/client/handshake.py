"""How one connection gets in: TLS, then a login. Each new configuration judges both again."""

import asyncio
import logging
import ssl
from typing import TYPE_CHECKING

from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.tls import certificate_names
from jetray.protocol.framing import UNAUTHORIZED
from jetray.protocol.handshake import ConnectOptions

if TYPE_CHECKING:
    from jetray.gateway.client.connection import Connection
    from jetray.gateway.client.registry import ClientRegistry

_log = logging.getLogger(__name__)

TLS_REQUIRED = "Secure Connection - TLS Required"


class Handshake:
    def __init__(self, connection: "Connection", clients: "ClientRegistry") -> None:
        self.nonce = clients.authenticator.new_nonce()
        self._connection = connection
        self._clients = clients
        self._authorities = clients.authorities  # one of which signed its certificate, if any
        self._securing: asyncio.Task[None] | None = None  # the loop would not keep it alive

    def begin(self) -> None:
        connection, clients = self._connection, self._clients
        if not clients.admit(connection):
            connection.send_info()
            connection.close("maximum connections exceeded")
        elif clients.tls is not None and not self.is_secure():
            self._securing = asyncio.create_task(self._secure(clients.tls))
        else:
            connection.send_info()
            self._await_login()

    def is_secure(self) -> bool:
        outbox = self._connection.writer
        return not outbox.open or outbox.transport.get_extra_info("sslcontext") is not None

    def connect(self, options: ConnectOptions) -> None:
        connection = self._connection
        certified = certificate_names(connection.writer.transport.get_extra_info("peercert"))
        claimed, proof = self._clients.authenticator.identify(options, self.nonce, certified)

        def conclude() -> None:
            proved = proof if isinstance(proof, bool) else not proof.cancelled() and proof.result()
            self._log_in(claimed if proved else None)
            if connection.open:
                connection.configure(options.without_secrets())

        if isinstance(proof, bool):
            conclude()
        else:
            connection.after(proof, conclude)

    def review(self) -> None:
        """The configuration has changed."""
        connection = self._connection
        if not connection.open or connection.identity is None:
            return
        identity = self._renewed(connection.identity)
        if identity is None:
            connection.close(UNAUTHORIZED)
        elif self._clients.tls is not None and not self.is_secure():
            connection.close(TLS_REQUIRED)
        else:
            connection.renew(identity)

    async def _secure(self, context: ssl.SSLContext) -> None:
        """The client starts its handshake on `INFO`, so nothing may come between the two."""
        connection, outbox = self._connection, self._connection.writer
        plain, timeout_s = outbox.transport, self._clients.tls_s
        if not connection.open:
            return
        try:
            connection.send_info()
            outbox.open = False
            connection.pause_reading()  # what comes with the handshake's end waits for the new transport
            secured = await asyncio.get_running_loop().start_tls(
                plain, connection, context, server_side=True, ssl_handshake_timeout=timeout_s
            )
        except OSError as error:
            client = connection.id, connection.ip
            _log.info("The TLS handshake of client %d at %s failed: %s", *client, error)
            secured = None
        if secured is None or not connection.open:
            plain.abort()
            return connection.connection_lost(None)
        outbox.transport, outbox.open = secured, True
        self._await_login()
        connection.resume_reading()

    def _await_login(self) -> None:
        connection, logins = self._connection, self._clients.authenticator
        connection.set_timer(self._clients.limits.auth_timeout_s, self._time_out)
        if not logins.auth_required:
            self._log_in(logins.identify(connection.options, "", [])[0])

    def _time_out(self) -> None:
        self._connection.close("Authentication Timeout")

    def _log_in(self, identity: Identity | None) -> None:
        """A later `CONNECT` must be of the same user as the first."""
        connection, before = self._connection, self._connection.identity
        identity = identity and self._renewed(identity)
        if identity is None or (before and before.name != identity.name):
            connection.close(UNAUTHORIZED)
        elif before is None and connection.open:
            if self._clients.join(identity):
                connection.welcome(identity)
            else:
                connection.close("maximum account active connections exceeded")

    def _renewed(self, identity: Identity) -> Identity | None:
        clients = self._clients
        if clients.tls is not None and (clients.info.tls_verify or identity.user.certificate):
            certified = self._connection.writer.transport.get_extra_info("peercert")
            if not certified or not self._authorities <= clients.authorities:
                return None
        return clients.authenticator.revalidate(identity)
