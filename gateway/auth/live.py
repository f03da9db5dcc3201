"""The users and certificates that are in force now.

A reload that fails changes nothing.
"""

from collections.abc import Callable

from jetray.gateway.auth.account_tokens import SigningKey
from jetray.gateway.auth.authenticator import Authenticator, PasswordChecker
from jetray.gateway.auth.config import AuthConfig
from jetray.gateway.auth.tls import server_context, trusted_cas


class LiveAuth:
    """Holds the current authenticator and TLS context, and replaces them on a reload."""

    def __init__(self, config: AuthConfig, signing_key: SigningKey) -> None:
        self.listeners: list[Callable[[], None]] = []  # called after each reload
        self.passwords = PasswordChecker()
        self._signing_key = signing_key
        self.configure(config)

    def configure(self, config: AuthConfig) -> None:
        """Load new certificates and users. Raises `ValueError` if a TLS file cannot be used."""
        self.tls_context, self.trusted_cas = server_context(config.tls), trusted_cas(config.tls)
        self.tls = config.tls
        self.configure_users(config)

    def configure_users(self, config: AuthConfig) -> None:
        """Load all of `config` except its `tls`."""
        self.authenticator = Authenticator(config, self.passwords, self._signing_key)
        for listener in self.listeners:
            listener()
