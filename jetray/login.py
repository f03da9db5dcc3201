"""Connects jetray's own nats-py clients, with the login options of the `nats` CLI.

No error or `repr` from here holds a secret.
"""

import os
import re
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import nats.errors
from msgspec import Struct
from nats.aio.client import Client

DEFAULT_URL = "nats://127.0.0.1:4222"
# It does not repeat the URL, since any part of that may be a password.
MALFORMED_URL = (
    "a server's URL is malformed: it needs a number for its port, and a login in it may have none"
    " of , / ? # [ ]"
)

_TRIES_PER_URL = 4  # in all, with those at the servers that a URL's server names
_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")


class CannotConnect(Exception):
    """No server accepted the connection. The message names the hosts and the reason."""


class Login(Struct, frozen=True, kw_only=True):
    """The credentials and TLS settings of a client. Files are named by their paths."""

    token: str | None = None
    user: str | None = None  # without a password, it is a token
    password: str | None = None
    nkey: str | None = None  # the file that holds the seed
    tlsca: str | None = None
    tlscert: str | None = None
    tlskey: str | None = None
    tlsfirst: bool = False

    @classmethod
    def from_environment(cls) -> "Login":
        """Return the login in the `NATS_*` variables that the `jetray` command reads."""
        get = os.environ.get
        return cls(
            token=get("NATS_TOKEN") or None,
            user=get("NATS_USER") or None,
            password=get("NATS_PASSWORD") or None,
            nkey=get("NATS_NKEY") or None,
            tlsca=get("NATS_CA") or None,
            tlscert=get("NATS_CERT") or None,
            tlskey=get("NATS_KEY") or None,
            tlsfirst=get("NATS_TLSFIRST", "").lower() in ("1", "true", "t", "yes", "y", "on"),
        )

    def __repr__(self) -> str:
        return "Login(...)"  # it holds secrets

    async def connect(
        self,
        client: Client,
        urls: Sequence[str],
        name: str,
        on_error: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        """Connect `client` to one of the servers, or raise `CannotConnect` at once."""
        errors: list[Exception] = []
        is_connecting = True
        if not all(map(is_well_formed, urls)):
            raise CannotConnect(MALFORMED_URL)

        async def remember(error: Exception) -> None:
            on_error(error)
            if is_connecting:
                errors.append(error)
                # Each server that refuses names the others again, so nats-py would never stop.
                if len(errors) >= _TRIES_PER_URL * len(urls):
                    await client.close()
                    raise nats.errors.NoServersError

        try:
            await client.connect(
                list(urls),
                **self._options(),
                name=name,
                error_cb=remember,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
            )
        except (OSError, ValueError, nats.errors.Error) as error:
            cause = _most_telling(errors or [error])
            # asyncio's own text would repeat the address. OpenSSL's numbers are not the system's.
            is_system = isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError)
            number = getattr(cause, "errno", None) if is_system else None
            why = os.strerror(number) if number and number > 0 else str(cause) or "no answer"
            hosts = ", ".join(url.rpartition("@")[2] for url in urls)
            raise CannotConnect(f"cannot connect to {hosts}: {why}") from None
        finally:
            is_connecting = False

    def _options(self) -> dict[str, Any]:
        """Return nats-py's options. Raises `ValueError`, naming the file, if one cannot be used."""
        options: dict[str, Any] = {"tls": self._context(), "tls_handshake_first": self.tlsfirst}
        if self.nkey:
            return options | {"nkeys_seed_str": _seed(self.nkey)}
        if self.user and self.password:
            return options | {"user": self.user, "password": self.password}
        return options | {"token": self.user or self.token}

    def _context(self) -> ssl.SSLContext | None:
        if not (self.tlsca or self.tlscert or self.tlsfirst):
            return None
        file = self.tlsca
        try:
            context = ssl.create_default_context(cafile=self.tlsca)
            if file := self.tlscert:
                context.load_cert_chain(file, self.tlskey)
        except OSError as error:
            raise ValueError(f"cannot use {file}: {error.strerror}") from None
        return context


def _most_telling(errors: list[Exception]) -> Exception:
    """Return the last refusal by a server that was reached, or else the last error."""
    refusals = [each for each in errors if isinstance(each, nats.errors.Error | ssl.SSLError)]
    return (refusals or errors)[-1]


def is_well_formed(url: str) -> bool:
    """Return whether a URL splits into a login, a host and a port, so its host is no secret."""
    try:
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        _ = parts.port  # which checks it
    except ValueError:
        return False
    return "@" not in parts.path + parts.query + parts.fragment


def _seed(file: str) -> str:
    try:
        seed = _SEED.search(Path(file).read_text(errors="replace"))
    except OSError as error:
        raise ValueError(f"cannot use {file}: {error.strerror}") from None
    if seed is None:
        raise ValueError(f"{file} holds no user's NKey seed, which starts with SU")
    return seed[0]
