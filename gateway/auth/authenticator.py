"""What a connection asks in order to let a client in: an authenticator, and an account resolver.

Either may take time to answer. Either revokes by calling its `listeners`, after which every
connection is checked again. `LiveAuth` is both, for the users and accounts of the config file.
"""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from jetray.gateway.auth.config import Account, User
from jetray.gateway.auth.permissions import PermissionSet
from jetray.gateway.routing.domain import Domain
from jetray.protocol.handshake import ConnectOptions
from jetray.protocol.mappings import Mappings


class Identity(Struct, frozen=True):
    """A logged-in user, with its account, compiled permissions and subject mappings."""

    account: str
    name: str  # empty for the default account's token, and where anyone may connect
    user: User
    permissions: PermissionSet | None = None  # None if the user may do anything
    mappings: Mappings | None = None
    by_account_token: bool = False

    def is_operator(self, account: Account | None) -> bool:
        """Whether the identity, given its account, may operate and monitor the whole cluster.

        Users of a system account may. So may a client that has no user name, since it holds the
        cluster's token or the cluster is open, and one with an account token.
        """
        return not self.name or self.by_account_token or (account is not None and account.system)


class TlsPeer(Struct, frozen=True):
    """What a client has shown in its TLS handshake."""

    has_certificate: bool
    names: list[str]  # in that certificate
    trusted_cas: frozenset[bytes]  # at the time, so one of these signed it


OnIdentity = Callable[[Identity | None], None]


class Authenticator(Protocol):
    """Turns a client's credentials into an `Identity`."""

    listeners: list[Callable[[], None]]  # called when any answer below may have changed
    auth_required: bool  # otherwise a client is logged in before its `CONNECT`
    tls_required: bool
    tls_verify: bool  # a client must show a certificate

    def new_nonce(self) -> str:
        """Return a nonce for a client to sign, or an empty string if none is needed."""

    def authenticate(
        self, options: ConnectOptions, nonce: str, tls: TlsPeer | None, done: OnIdentity
    ) -> None:
        """Call `done` once, now or later, with the identity that is proved, or with None."""

    def revalidate(self, identity: Identity, tls: TlsPeer | None) -> Identity | None:
        """Return the identity as it is now, or None if it has been revoked."""


class AccountResolver(Protocol):
    """Finds an account's settings by its name."""

    listeners: list[Callable[[], None]]  # called when any answer below may have changed
    domain: Domain | None  # the second prefix of every account's JetStream API

    def resolve(self, name: str, done: Callable[[], None]) -> None:
        """Call `done` once, now or later, when `find` has its answer for this account."""

    def find(self, name: str) -> Account | None:
        """Return an account that has been resolved, or None if it is unknown or revoked."""
