"""The configuration of accounts, users, permissions and TLS.

Each struct validates itself, and raises `ValueError` when it is constructed from bad values. No
`repr` shows a secret.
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
    """Subject filters to allow and to deny. A deny rule wins."""

    allow: tuple[str, ...] = field(name="allow", default=ALL_SUBJECTS)
    """The subject filters that the user may use. A filter for subscribing may be followed by a
    space and a filter for the queue group.
    """
    deny: tuple[str, ...] = field(name="deny", default=())
    """The subject filters that the user may not use, even if `allow` covers them."""

    def __post_init__(self) -> None:
        for rule in self.allow + self.deny:
            parts = rule.encode().split()
            if len(parts) not in (1, 2) or not all(map(is_valid_filter, parts)):
                raise ValueError(f"{rule!r} is not a valid subject")


class ResponsePermission(Struct, frozen=True):
    """Permission to publish on the reply subject of a received message."""

    max: int = field(name="max", default=0)
    """How many times the user may publish on the reply subject of each message that it receives,
    whatever its publish rules say. 0 turns this off.
    """
    expires_s: float = field(name="expires_s", default=120.0)
    """How long after receiving a message the user may still respond to it."""


class Permissions(Struct, frozen=True):
    """What one user may publish and subscribe to."""

    publish: SubjectRules = field(name="publish", default=SubjectRules())
    """The subjects that the user may publish to."""
    subscribe: SubjectRules = field(name="subscribe", default=SubjectRules())
    """The subjects that the user may subscribe to."""
    responses: ResponsePermission = field(name="responses", default=ResponsePermission())
    """Lets the user answer requests on reply subjects that `publish` does not allow."""

    def __post_init__(self) -> None:
        if any(len(rule.split()) > 1 for rule in self.publish.allow + self.publish.deny):
            raise ValueError("a rule for publishing cannot name a queue group")
        if self.responses.max and self.publish == SubjectRules():
            raise ValueError("responses adds nothing unless publish is limited, as by `allow: []`")


class User(Struct, frozen=True):
    """One user: exactly one kind of credential, and its permissions."""

    password: str = field(name="password", default="")
    """The user's password, in plain text or as a bcrypt hash."""
    token: str = field(name="token", default="")
    """A token that logs in as this user."""
    nkey: str = field(name="nkey", default="")
    """The user's public NKey."""
    certificate: str = field(name="certificate", default="")
    """An email address, DNS name or URI. A client whose certificate has it as a subject alternative
    name logs in as this user.
    """
    anonymous: bool = field(name="anonymous", default=False)
    """Whether clients that present no credentials log in as this user."""
    permissions: Permissions = field(name="permissions", default=Permissions())
    """What the user may publish and subscribe to. By default, everything."""

    def __post_init__(self) -> None:
        if sum(map(bool, self.credentials)) > 1:
            raise ValueError("takes only one of password, token, nkey, certificate and anonymous")
        if _LIKE_BCRYPT.match(self.password) and not BCRYPT.fullmatch(self.password):
            raise ValueError("the password is not a whole bcrypt hash with a cost of 4 to 16")
        if _LIKE_BCRYPT.match(self.token):
            raise ValueError("a token cannot be a bcrypt hash; a password can")
        if self.nkey:
            # Imported late: every actor loads this module, and `cryptography` is large.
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
    """The addresses of the other server, such as `nats://host:4222` or `tls://host`, without
    credentials.
    """
    token: str = field(name="token", default="")
    """The token with which to log in to the other server."""
    user: str = field(name="user", default="")
    """The user name with which to log in to the other server."""
    password: str = field(name="password", default="")
    """The password of `user`."""
    credentials_file: str = field(name="credentials_file", default="")
    """A NATS credentials file, holding a JWT and an NKey seed, with which to log in to the other
    server.
    """
    ca_file: str = field(name="ca_file", default="")
    """A PEM file of the authorities that may sign the other server's certificate. By default, the
    system's.
    """
    cert_file: str = field(name="cert_file", default="")
    """A PEM client certificate to present to the other server."""
    key_file: str = field(name="key_file", default="")
    """The PEM private key of `cert_file`."""

    def __post_init__(self) -> None:
        if not all(map(_REMOTE_URL.fullmatch, self.urls)):
            examples = "nats://host:4222 or tls://host"
            raise ValueError(f"needs urls such as {examples}, with no login in them")
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file go together")

    def __repr__(self) -> str:
        return "RemoteServer(...)"


class Account(Struct, frozen=True):
    """One account: a separate subject space, with its users and limits."""

    system: bool = field(name="system", default=False)
    """Whether the account's users may operate and monitor the whole cluster."""
    max_connections: int = field(name="max_connections", default=-1)
    """The most connections that the account may have to each gateway. -1 is no limit."""
    jetstream: Quota = field(name="jetstream", default=Quota())
    """The account's limits on streams, consumers and storage."""
    users: dict[str, User] = field(name="users", default_factory=dict)
    """The account's users, by name. A name may appear in only one account."""
    remotes: dict[str, RemoteServer] = field(name="remotes", default_factory=dict)
    """Other NATS servers, by name, whose streams the account's streams may source or mirror."""
    mappings: tuple[SubjectMapping, ...] = field(name="mappings", default=())
    """Subject mappings, which rename what the account's clients publish before it is routed."""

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
    """TLS for client connections. The files are PEM, and each node reads its own copies."""

    cert_file: str = field(name="cert_file", default="")
    """The PEM certificate chain that clients are shown. Setting it makes TLS required."""
    key_file: str = field(name="key_file", default="")
    """The unencrypted PEM private key of `cert_file`."""
    ca_file: str = field(name="ca_file", default="")
    """A PEM file of the authorities whose client certificates are accepted."""
    verify: bool = field(name="verify", default=False)
    """Whether every client must present a certificate that `ca_file` vouches for."""
    handshake_first: bool = field(name="handshake_first", default=False)
    """Whether the TLS handshake comes before the server's `INFO`, and not after it."""
    timeout_s: float = field(name="timeout_s", default=2.0)
    """How long a client has to finish the TLS handshake."""

    def __post_init__(self) -> None:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file go together")
        if not self.cert_file and (self.ca_file or self.handshake_first):
            raise ValueError("needs a cert_file and a key_file")
        if self.verify and not self.ca_file:
            raise ValueError("verify needs a ca_file")


class AuthConfig(Struct, frozen=True):
    """The part of the configuration that a running gateway can reload."""

    token: str = field(name="token", default="")
    """A token that logs in to the default account. With neither a token nor users, anyone may
    connect.
    """
    accounts: dict[str, Account] = field(name="accounts", default_factory=dict)
    """The accounts, by name."""
    mappings: tuple[SubjectMapping, ...] = field(name="mappings", default=())
    """The subject mappings of the default account."""
    tls: TlsConfig = field(name="tls", default=TlsConfig())
    """TLS for client connections."""
    domain: str = field(name="domain", default="")
    """The cluster's JetStream domain. With one, the API also answers under `$JS.<domain>.API`."""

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
        """Return an account's mappings. The default account also gets the top-level ones."""
        own = self.accounts[account].mappings if account in self.accounts else ()
        return self.mappings + own if account == DEFAULT_ACCOUNT else own

    def __repr__(self) -> str:
        return "AuthConfig(...)"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
