"""How jetray's own clients log in: the `nats` CLI's ways, as options for nats-py."""

import re
import ssl
from pathlib import Path
from typing import Any

from msgspec import Struct

_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")


class Login(Struct, frozen=True, kw_only=True):
    """Files are named by their paths."""

    token: str | None = None
    user: str | None = None  # without a password, it is a token
    password: str | None = None
    nkey: str | None = None  # the file of the seed
    tlsca: str | None = None
    tlscert: str | None = None
    tlskey: str | None = None
    tlsfirst: bool = False

    def __repr__(self) -> str:
        return "Login(...)"  # it holds secrets

    def connect_options(self) -> dict[str, Any]:
        """Raises `ValueError`, naming the file, for one that cannot be used."""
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


def _seed(file: str) -> str:
    try:
        seed = _SEED.search(Path(file).read_text(errors="replace"))
    except OSError as error:
        raise ValueError(f"cannot use {file}: {error.strerror}") from None
    if seed is None:
        raise ValueError(f"{file} holds no user's NKey seed, which starts with SU")
    return seed[0]
