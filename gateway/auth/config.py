"""Who may connect and what they may do, as the configuration file gives it.

A struct that is not sound raises `ValueError` when it is made. None shows a secret in its `repr`.
"""

import re
from collections import Counter
from ipaddress import ip_address
from random import Random

from msgspec import Struct, field

from jetray.protocol.mappings import Mappings, SubjectMapping
from jetray.protocol.subjects import is_valid_filter
from jetray.wire.gateway import Quota

DEFAULT_ACCOUNT = "$G"
ALL_SUBJECTS = (">",)
BCRYPT = re.compile(r"\$2[abxy]\$(0[4-9]|1[0-6])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")

_ACCOUNT_NAME = re.compile(r"[\w$-]{1,64}", re.ASCII)
_REMOTE_URL = re.compile(r"(nats|tls)://[^@/\s]+")
_LIKE_BCRYPT = re.compile(r"\$2[abxy]\$\d")


class SubjectRules(Struct, frozen=True):
    """Filters. One for subscribing may be followed by a space and a filter for the queue group."""

    allow: tuple[str, ...] = field(name="allow", default=ALL_SUBJECTS)
    deny: tuple[str, ...] = field(name="deny", default=())

    def __post_init__(self) -> None:
        for rule in self.allow + self.deny:
            parts = rule.encode().split()
            if len(parts) not in (1, 2) or not all(map(is_valid_filter, parts)):
                raise ValueError(f"{rule!r} is not a valid subject")


class ResponsePermission(Struct, frozen=True):
    """Leave to publish on the reply subject of a message that was received."""

    max: int = field(name="max", default=0)  # times for each message
    expires_s: float = field(name="expires_s", default=120.0)


class Permissions(Struct, frozen=True):
    publish: SubjectRules = field(name="publish", default=SubjectRules())
    subscribe: SubjectRules = field(name="subscribe", default=SubjectRules())
    responses: ResponsePermission = field(name="responses", default=ResponsePermission())

    def __post_init__(self) -> None:
        if any(len(rule.split()) > 1 for rule in self.publish.allow + self.publish.deny):
            raise ValueError("a rule for publishing cannot name a queue group")
        if self.responses.max and self.publish == SubjectRules():
            raise ValueError("responses adds nothing unless publish is limited, as by `allow: []`")


class User(Struct, frozen=True):
    password: str = field(name="password", default="")  # plain, or a bcrypt hash
    token: str = field(name="token", default="")
    nkey: str = field(name="nkey", default="")  # public
    # An email address, DNS name or URI among a certificate's other names.
    certificate: str = field(name="certificate", default="")
    # Clients that present nothing are this user.
    anonymous: bool = field(name="anonymous", default=False)
    permissions: Permissions = field(name="permissions", default=Permissions())

    def __post_init__(self) -> None:
        if sum(map(bool, self.credentials)) > 1:
            raise ValueError("takes only one of password, token, nkey, certificate and anonymous")
        if _LIKE_BCRYPT.match(self.password) and not BCRYPT.fullmatch(self.password):
            raise ValueError("the password is not a whole bcrypt hash with a cost of 4 to 16")
        if _LIKE_BCRYPT.match(self.token):
            raise ValueError("a token cannot be a bcrypt hash; a password can")
        if self.nkey:
            # Every actor reads this module, and only a gateway needs the library behind that one.
            from jetray.protocol import nkeys

            nkeys.public_key(self.nkey)

    @property
    def credentials(self) -> tuple[str, str, str, str, bool]:
        return self.password, self.token, self.nkey, self.certificate, self.anonymous

    def __repr__(self) -> str:
        return "User(...)"


class RemoteServer(Struct, frozen=True):
    """Another server, whose streams the account's streams may source or mirror."""

    urls: tuple[str, ...] = field(name="urls", default=())
    token: str = field(name="token", default="")
    user: str = field(name="user", default="")
    password: str = field(name="password", default="")
    credentials_file: str = field(name="credentials_file", default="")
    ca_file: str = field(name="ca_file", default="")
    cert_file: str = field(name="cert_file", default="")
    key_file: str = field(name="key_file", default="")

    def __post_init__(self) -> None:
        if not all(map(_REMOTE_URL.fullmatch, self.urls)):
            raise ValueError(
                "needs urls such as nats://host:4222 or tls://host, with no login in them"
            )
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file go together")

    def __repr__(self) -> str:
        return "Remote(...)"


class Account(Struct, frozen=True):
    system: bool = field(name="system", default=False)  # its users may operate the cluster
    max_connections: int = field(name="max_connections", default=-1)  # to each gateway
    jetstream: Quota = field(name="jetstream", default=Quota())
    users: dict[str, User] = field(name="users", default_factory=dict)
    remotes: dict[str, RemoteServer] = field(name="remotes", default_factory=dict)
    mappings: tuple[SubjectMapping, ...] = field(name="mappings", default=())

    def __post_init__(self) -> None:
        Mappings(self.mappings, Random())
        for name, remote in self.remotes.items():
            if not remote.urls:
                raise ValueError(f"the remote {name} needs urls")
        if "" in self.users:
            raise ValueError("a user needs a name")
        for name, user in self.users.items():
            if not any(user.credentials):
                raise ValueError(f"{name} needs a password, token, nkey, certificate or anonymous")


class TlsConfig(Struct, frozen=True):
    """For clients. The files are PEM, and each node reads them for itself."""

    cert_file: str = field(name="cert_file", default="")
    key_file: str = field(name="key_file", default="")
    ca_file: str = field(name="ca_file", default="")  # of the client certificates to accept
    verify: bool = field(name="verify", default=False)  # every client must show a certificate
    handshake_first: bool = field(name="handshake_first", default=False)  # before `INFO`
    timeout_s: float = field(name="timeout_s", default=2.0)

    def __post_init__(self) -> None:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file go together")
        if not self.cert_file and (self.ca_file or self.handshake_first):
            raise ValueError("needs a cert_file and a key_file")
        if self.verify and not self.ca_file:
            raise ValueError("verify needs a ca_file")


class AuthConfig(Struct, frozen=True):
    """All that a running gateway can be given anew."""

    # For the default account; with neither this nor users, anyone may connect.
    token: str = field(name="token", default="")
    accounts: dict[str, Account] = field(name="accounts", default_factory=dict)
    # Of the default account.
    mappings: tuple[SubjectMapping, ...] = field(name="mappings", default=())
    tls: TlsConfig = field(name="tls", default=TlsConfig())
    domain: str = field(name="domain", default="")

    def __post_init__(self) -> None:
        Mappings(self.mappings_of(DEFAULT_ACCOUNT), Random())
        if self.domain and not _ACCOUNT_NAME.fullmatch(self.domain):
            raise ValueError("domain is not 1 to 64 letters, digits, _, - or $")
        for name in self.accounts:
            if not _ACCOUNT_NAME.fullmatch(name):
                raise ValueError(f"accounts: {name!r} is not 1 to 64 letters, digits, _, - or $")
        users = [entry for each in self.accounts.values() for entry in each.users.items()]
        for name, times in Counter(name for name, _ in users).items():
            if times > 1:
                raise ValueError(f"accounts: the user {name} is in more than one")
        owners = {User(token=self.token).credentials: "the cluster's token"} if self.token else {}
        for name, user in users:
            if not user.password and (other := owners.setdefault(user.credentials, name)) != name:
                raise ValueError(f"accounts: {name} cannot be told apart from {other}")
            if user.certificate and not self.tls.ca_file:
                raise ValueError(f"accounts: {name} has a certificate, which needs tls.ca_file")

    @property
    def auth_required(self) -> bool:
        return bool(self.token or any(account.users for account in self.accounts.values()))

    def mappings_of(self, account: str) -> tuple[SubjectMapping, ...]:
        own = self.accounts[account].mappings if account in self.accounts else ()
        return self.mappings + own if account == DEFAULT_ACCOUNT else own

    def __repr__(self) -> str:
        return "Admission(...)"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
