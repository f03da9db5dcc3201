"""The config file's users: finds the `Identity` that a client's credentials prove.

Secrets are compared in constant time, and bcrypt never runs on the event loop.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from random import Random

import bcrypt

from jetray.gateway.auth.account_tokens import SigningKey, is_account_token
from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.config import BCRYPT, DEFAULT_ACCOUNT, Account, AuthConfig, User
from jetray.gateway.auth.permissions import PermissionSet
from jetray.gateway.limits import PASSWORD_CHECKS
from jetray.protocol.handshake import ConnectOptions
from jetray.protocol.mappings import Mappings

_BCRYPT_BYTES = 72  # bcrypt reads no more of a password
_OWNER = "(cluster directory)"  # the user that an account token logs in as
_UNCONFIGURED, _UNRESTRICTED = Account(), User().permissions

# Whether credentials are right: known at once, or when a bcrypt check is done.
Proof = bool | asyncio.Future[bool]


class PasswordChecker:
    """Checks bcrypt hashes on a thread, and remembers the passwords that were right."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "bcrypt")
        self._key = secrets.token_bytes(32)
        self._verified: set[tuple[str, bytes]] = set()
        self._checking: dict[tuple[str, bytes], asyncio.Future[bool]] = {}

    def check(self, password: str, hashed: str) -> Proof:
        """Return whether the password fits the hash, or a future if bcrypt has to run.

        With `PASSWORD_CHECKS` checks already under way, the password is refused.
        """
        given = password.encode()[:_BCRYPT_BYTES]
        key = hashed, hmac.digest(self._key, given, "sha256")
        if key in self._verified:
            return True
        if key not in self._checking:
            if len(self._checking) >= PASSWORD_CHECKS:
                return False
            loop = asyncio.get_running_loop()
            checked = loop.run_in_executor(self._thread, bcrypt.checkpw, given, hashed.encode())
            checked.add_done_callback(lambda _: self._on_checked(key))
            self._checking[key] = checked
        return self._checking[key]

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _on_checked(self, key: tuple[str, bytes]) -> None:
        checked = self._checking.pop(key)
        if not checked.cancelled() and checked.result():
            self._verified.add(key)


class UserTable:
    """Checks credentials against one version of the configuration. A reload makes a new one."""

    def __init__(
        self, config: AuthConfig, passwords: PasswordChecker, key: SigningKey, random: Random
    ) -> None:
        self.auth_required, self.account_names = config.auth_required, list(config.accounts)
        self._accounts, self._passwords, self._key = config.accounts, passwords, key
        self._by_name = {each.name: each for each in _identities(config, random)}
        everyone = self._by_name.values()
        self._by_token = {_digest(each.user.token): each for each in everyone if each.user.token}
        self._by_nkey = {each.user.nkey: each for each in everyone if each.user.nkey}
        self._by_cert = {each.user.certificate: each for each in everyone if each.user.certificate}
        self._anonymous = next((each for each in everyone if each.user.anonymous), None)
        hashes = (each.user.password for each in everyone if BCRYPT.fullmatch(each.user.password))
        self._decoy_hash = next(hashes, "")

    def account(self, name: str) -> Account:
        """Return an account's configuration, or the defaults if it has none."""
        return self._accounts.get(name, _UNCONFIGURED)

    def new_nonce(self) -> str:
        """Return a nonce for `INFO`, or an empty string if no user has an NKey."""
        return secrets.token_urlsafe(11) if self._by_nkey else ""

    def identify(
        self, options: ConnectOptions, nonce: str, cert_names: list[str]
    ) -> tuple[Identity | None, Proof]:
        """Return the identity that the client claims, and whether its credentials prove the claim.

        `cert_names` are the names in its certificate. The proof is a future while a bcrypt hash
        is being checked.
        """
        if is_account_token(options.auth_token):
            account = self._key.account_of(options.auth_token, time.time())
            identity = Identity(account or "", _OWNER, User(), by_account_token=True)
            return identity if account else None, True
        if not self.auth_required:
            return self._by_name[""], True
        if options.nkey:
            from jetray.protocol import nkeys  # its library is large, and most clusters need none

            proved = bool(nonce) and nkeys.has_signed(options.nkey, nonce, options.sig)
            return self._by_nkey.get(options.nkey), proved
        if options.auth_token:
            return self._by_token.get(_digest(options.auth_token)), True
        if options.user:
            return self._identify_by_password(options.user, options.password)
        known = (self._by_cert[name] for name in cert_names if name in self._by_cert)
        return next(known, self._anonymous), True

    def revalidate(self, identity: Identity) -> Identity | None:
        """Return the identity as this configuration has it, or None if it must log in again.

        A user that was removed, moved to another account or given new credentials gets None.
        """
        if identity.by_account_token:
            return identity
        now = self._by_name.get(identity.name)
        if now is None or now.account != identity.account:
            return None
        return now if now.user.credentials == identity.user.credentials else None

    def _identify_by_password(self, name: str, password: str) -> tuple[Identity | None, Proof]:
        identity = self._by_name.get(name)
        if identity is None or not identity.user.password:
            # An unknown name takes as long to refuse as a wrong password.
            decoy = self._decoy_hash
            return None, bool(decoy) and self._passwords.check(password, decoy)
        if BCRYPT.fullmatch(identity.user.password):
            return identity, self._passwords.check(password, identity.user.password)
        return identity, hmac.compare_digest(_digest(password), _digest(identity.user.password))


def _identities(config: AuthConfig, random: Random) -> Iterator[Identity]:
    """Yield an identity for each user, and a nameless one for the token or an open cluster."""
    for name, account in {DEFAULT_ACCOUNT: _UNCONFIGURED, **config.accounts}.items():
        rules = config.mappings_of(name)
        mappings = Mappings(rules, random) if rules else None
        for user_name, user in account.users.items():
            restricted = user.permissions != _UNRESTRICTED
            permissions = PermissionSet(user.permissions) if restricted else None
            yield Identity(name, user_name, user, permissions, mappings)
        if name == DEFAULT_ACCOUNT and (config.token or not config.auth_required):
            yield Identity(name, "", User(token=config.token), None, mappings)


def _digest(secret: str) -> bytes:
    """Hash a secret, so that the time taken to compare or look it up reveals nothing."""
    return sha256(secret.encode()).digest()
