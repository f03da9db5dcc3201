"""Encrypts what crosses Ray, which has no TLS unless its operator has set that up.

Each message is encrypted to its receiver's public key with HPKE (RFC 9180). That keeps secrets out
of packet captures and Ray's own stores. The keys are not authenticated, so it does not stop anyone
who can alter Ray's traffic, or run a task.
"""

import os
import tempfile
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Struct, field, msgpack

from jetray.actors.hosts import host_calls
from jetray.actors.hosts.host_calls import HostError
from jetray.actors.hosts.host_dir import run_root
from jetray.files import make_private_directory

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_KEY_FILE = "host.key"
_KEY_BYTES = 32


class Message(Struct):
    """A request or an answer, with the public key of its sender."""

    key: bytes = field(name="key")
    data: bytes = field(name="data")
    encrypted: bool = field(name="encrypted")


class KeyPair:
    """One end of an exchange of messages."""

    def __init__(self, private: bytes | None = None) -> None:
        self._private = X25519PrivateKey.from_private_bytes(private or os.urandom(_KEY_BYTES))
        self.public = self._private.public_key().public_bytes_raw()

    def encode(self, data: bytes, receiver: bytes | None) -> bytes:
        """Encode a message, encrypted unless `receiver`, a public key, is None."""
        if receiver is not None:
            data = _SUITE.encrypt(data, X25519PublicKey.from_public_bytes(receiver))
        return msgpack.encode(Message(self.public, data, receiver is not None))

    def decode(self, encoded: bytes) -> tuple[bytes, bytes]:
        """Return a message's data and its sender's key."""
        message = msgpack.decode(encoded, type=Message)
        if not message.encrypted:
            return message.data, message.key
        try:
            return _SUITE.decrypt(message.data, self._private), message.key
        except InvalidTag:
            raise HostError("a message was encrypted to a key that has changed since") from None


def answer(request: bytes) -> bytes:
    """Carry out a call on this host, as `host_calls.answer` does, and encrypt the answer."""
    caller, keys = msgpack.decode(request, type=Message).key, KeyPair()
    try:
        keys = _host_keys()
        call, _ = keys.decode(request)
    except HostError as error:
        return keys.encode(host_calls.encode_error(str(error)), caller)
    return keys.encode(host_calls.answer(call), caller)


def _host_keys() -> KeyPair:
    """Read this host's key, or make one. It is in a file, since each task is a new process."""
    path = run_root() / _KEY_FILE
    try:
        with suppress(FileNotFoundError):
            if len(private := path.read_bytes()) == _KEY_BYTES:
                return KeyPair(private)
            path.unlink()  # a power cut has emptied it
        make_private_directory(path.parent)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as staged:
            staged.write(os.urandom(_KEY_BYTES))
            with suppress(FileExistsError):  # another task was first
                os.link(staged.name, path)
        return KeyPair(path.read_bytes())
    except OSError as error:
        raise HostError(
            f"cannot write to {path.parent}: {error.strerror}. jetray keeps its sockets there, so"
            " start Ray with a HOME that its user can write to"
        ) from None
