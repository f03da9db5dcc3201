"""The checks that let one connection in: its credentials, and then its account.

Both are checked again whenever the authenticator or the account resolver reports a change.
"""

from functools import partial

from jetray.gateway.auth.authenticator import Identity, OnIdentity
from jetray.gateway.client.byte_stream import ByteStream
from jetray.gateway.client.context import ClientContext
from jetray.protocol.handshake import ConnectOptions


class Login:
    """Asks the authenticator and the account resolver about one connection."""

    def __init__(self, context: ClientContext, stream: ByteStream) -> None:
        self.nonce = context.authenticator.new_nonce()
        self._authenticator = context.authenticator
        self._resolver = context.resolver
        self._stream = stream

    def lacks_tls(self) -> bool:
        """Whether TLS is required, and the connection is without it."""
        return self._authenticator.tls_required and self._stream.tls is None

    def check(self, options: ConnectOptions, done: OnIdentity) -> None:
        """Call `done`, now or later, with the identity that a `CONNECT` proves, or with None."""
        resolve = partial(self._resolve_account, done)
        self._authenticator.authenticate(options, self.nonce, self._stream.tls, resolve)

    def revalidate(self, identity: Identity) -> Identity | None:
        """Return the identity as it is now, or None if it or its account has been revoked."""
        if self._resolver.find(identity.account) is None:
            return None
        return self._authenticator.revalidate(identity, self._stream.tls)

    def _resolve_account(self, done: OnIdentity, identity: Identity | None) -> None:
        """Resolve the account, and check again: the user may have been revoked during the wait."""
        if identity is None:
            done(None)
        else:
            self._resolver.resolve(identity.account, lambda: done(self.revalidate(identity)))
