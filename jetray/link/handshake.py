"""How two actors prove to each other that they belong to one cluster.

The dialler greets; the listener greets back with its proof; the dialler gives its own. A proof is
an HMAC, keyed by the secret, of both greetings, each of which holds a fresh nonce. So the secret
never travels, and a recorded proof is of no use on another connection or in the other direction.
"""

import hmac
from typing import Literal

from msgspec import DecodeError, Struct, field, msgpack

from jetray.link.limits import VERSION
from jetray.wire.envelope import Address

_MAGIC = b"jetray"
_PREFIX = _MAGIC + VERSION.to_bytes(2)
PROOF_BYTES = 32
_Role = Literal["dialler", "listener"]


class LinkError(ConnectionError):
    """The other side is not an actor of this cluster, or has broken the link protocol."""


class GreetingRefused(ConnectionResetError):
    """The listener hung up on the dialler's greeting, as one of another link version does."""


class Credentials(Struct, frozen=True):
    """What an actor needs to link to the others of its cluster."""

    cluster: str = field(name="cluster")
    secret: str = field(name="secret")
    # If given, links over TCP use TLS; see `tls`.
    certificate: str = field(name="certificate", default="")

    def __repr__(self) -> str:
        return f"Credentials(cluster={self.cluster!r})"


class Greeting(Struct, frozen=True):
    """The first frame that each side of a connection sends."""

    cluster: str
    actor: Address
    urgent: bool  # which lane this is
    generation: int = field(name="breaks")  # rises when the sender breaks a link; see `peer_link`
    nonce: bytes


def encode(greeting: Greeting) -> bytes:
    return _PREFIX + msgpack.encode(greeting)


def decode(data: bytes, credentials: Credentials) -> Greeting:
    if not data.startswith(_MAGIC):
        raise LinkError("it is not a jetray link")
    if not data.startswith(_PREFIX):
        version = int.from_bytes(data[len(_MAGIC) : len(_PREFIX)])
        raise LinkError(f"it speaks link version {version}, and this is version {VERSION}")
    try:
        greeting = msgpack.decode(data[len(_PREFIX) :], type=Greeting)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LinkError("its greeting is malformed") from error
    if greeting.cluster != credentials.cluster:
        raise LinkError("it belongs to another cluster")
    return greeting


def proof(credentials: Credentials, role: _Role, transcript: bytes) -> bytes:
    return hmac.digest(credentials.secret.encode(), role.encode() + transcript, "sha256")


def check(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise LinkError("it has a different link secret")
