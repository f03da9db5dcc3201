"""The config file's users, accounts and certificates that are in force now.

A reload that fails changes nothing.
"""

from collections.abc import Callable
from random import Random

from jetray.gateway.auth.account_tokens import SigningKey
from jetray.gateway.auth.authenticator import Identity, OnIdentity, TlsPeer
from jetray.gateway.auth.config import Account, AuthConfig
from jetray.gateway.auth.tls import server_context, trusted_cas
from jetray.gateway.auth.users import PasswordChecker, UserTable
from jetray.gateway.routing.domain import Domain
from jetray.protocol.handshake import ConnectOptions


class LiveAuth:
    """The `Authenticator` and `AccountResolver` of the config file, and its TLS context."""

    def __init__(self, config: AuthConfig, signing_key: SigningKey, random: Random) -> None:
        """`random` chooses among a subject mapping's weighted destinations."""
        self.listeners: list[Callable[[], None]] = []  # called after each reload
        self.passwords = PasswordChecker()
        self._signing_key, self._random = signing_key, random
        self.configure(config)

    def configure(self, config: AuthConfig) -> None:
        """Load new certificates and users. Raises `ValueError` if a TLS file cannot be used."""
        self.tls_context, self.trusted_cas = server_context(config.tls), trusted_cas(config.tls)
        self.tls = config.tls
        self.tls_required, self.tls_verify = self.tls_context is not None, config.tls.verify
        self.configure_users(config)

    def configure_users(self, config: AuthConfig) -> None:
        """Load all of `config` except its `tls`."""
        self.users = UserTable(config, self.passwords, self._signing_key, self._random)
        self.auth_required = config.auth_required
        self.domain = Domain(config.domain) if config.domain else None
        for listener in self.listeners:
            listener()

    def new_nonce(self) -> str:
        return self.users.new_nonce()

    def authenticate(
        self, options: ConnectOptions, nonce: str, tls: TlsPeer | None, done: OnIdentity
    ) -> None:
        claimed, proof = self.users.identify(options, nonce, tls.names if tls else [])
        if isinstance(proof, bool):
            done(claimed if proof else None)
        else:
            proof.add_done_callback(
                lambda check: done(claimed if not check.cancelled() and check.result() else None)
            )

    def revalidate(self, identity: Identity, tls: TlsPeer | None) -> Identity | None:
        certified = tls is not None and tls.has_certificate and tls.trusted_cas <= self.trusted_cas
        if self.tls_required and (self.tls_verify or identity.user.certificate) and not certified:
            return None
        return self.users.revalidate(identity)

    def resolve(self, name: str, done: Callable[[], None]) -> None:
        done()

    def find(self, name: str) -> Account:
        return self.users.account(name)
