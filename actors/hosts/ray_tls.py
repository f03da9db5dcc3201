"""Mutual TLS for Ray's own connections, which carry its token, nodes' settings and pools' logins.

`ray up` copies one secret to every host over ssh: Ray's token. Each host derives the key of the
same certificate authority from it and from the head's id, and signs a certificate for its own
addresses. So no key crosses the network, and a host that is added or rebuilt needs nothing from the
others.
"""

import os
import shlex
import socket
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

import psutil

from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.hosts.host_dir import run_root
from jetray.actors.hosts.limits import RAY_TOKEN_CHARACTERS
from jetray.actors.ray import compat
from jetray.files import make_private_directory, replace_file

_FILES = {
    "RAY_TLS_CA_CERT": "ca.pem",
    "RAY_TLS_SERVER_CERT": "host.pem",
    "RAY_TLS_SERVER_KEY": "host.key",
}
_SHELL_FILE = "env"  # cluster.yaml has ~/.bashrc read it


def directory() -> Path:
    """Named after the host, since hosts may share their home directories."""
    return run_root() / f"tls-{os.uname().nodename}"


def is_on(environment: Mapping[str, str]) -> bool:
    return environment.get("RAY_USE_TLS", "").lower() in ("1", "true")


def set_up(address: str | None, head_id: str) -> dict[str, str]:
    """Write this host's certificates, and return the variables that make Ray use them.

    A host whose environment already gives Ray certificates of the operator's keeps those.
    """
    variables = _variables()
    if is_on(os.environ) and os.environ.get("RAY_TLS_CA_CERT") != variables["RAY_TLS_CA_CERT"]:
        return {}
    contents = issue(ray_token() + head_id, _own_names(address))
    make_private_directory(run_root())
    make_private_directory(directory())
    for name, content in zip(_FILES.values(), contents, strict=True):
        replace_file(directory() / name, content)
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    replace_file(directory() / _SHELL_FILE, os.fsencode(exports))
    return variables


def for_driver() -> dict[str, str]:
    """The variables with which a program joins the Ray that jetray runs on this host, if any."""
    return _variables() if (directory() / _SHELL_FILE).exists() and not is_on(os.environ) else {}


def remove() -> None:
    for name in [_SHELL_FILE, *_FILES.values()]:
        (directory() / name).unlink(missing_ok=True)


def issue(secret: str, names: Iterable[str]) -> tuple[bytes, bytes, bytes]:
    """The authority's certificate, one for these addresses and names, and its key, as PEM.

    No clock can make them invalid.
    """
    # Imported here, since every command would otherwise load it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    def named(name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])

    def alternative(name: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ip_address(name))
        except ValueError:
            return x509.DNSName(name.encode("idna").decode())

    def certify(name: str, key: ec.EllipticCurvePrivateKey, use: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=named(issuer),
            subject_name=named(name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
            not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
        ).add_extension(use, critical=name == issuer)
        return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)

    # 31 bytes, plus one, are always a valid key on this curve, whose order is just under 2**256.
    seed = HKDF(hashes.SHA256(), 31, None, b"jetray: Ray's authority").derive(secret.encode())
    authority = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
    issuer, own = "jetray authority for Ray", ec.generate_private_key(ec.SECP256R1())
    return (
        certify(issuer, authority, x509.BasicConstraints(ca=True, path_length=0)),
        certify("jetray host", own, x509.SubjectAlternativeName(map(alternative, names))),
        own.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _variables() -> dict[str, str]:
    return {"RAY_USE_TLS": "1"} | {name: str(directory() / file) for name, file in _FILES.items()}


def _own_names(address: str | None) -> list[str]:
    """All by which Ray may dial this host."""
    addresses = {
        each.address.partition("%")[0]
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family in (socket.AF_INET, socket.AF_INET6)
    }
    return sorted(addresses | {"localhost", socket.gethostname(), address or "localhost"})


def ray_token() -> str:
    """Return the token that Ray would use in this process, if it is long enough."""
    from ray.exceptions import AuthenticationError

    advice = "`ray get-auth-token --generate` makes one, and `ray up` copies it to the hosts"
    try:
        token = compat.load_auth_token()
    except AuthenticationError as error:
        raise DataDirError(f"Ray's TLS needs Ray's token: {error.args[0]}; {advice}") from None
    if len(token) < RAY_TOKEN_CHARACTERS:
        raise DataDirError(
            f"Ray's token needs at least {RAY_TOKEN_CHARACTERS} characters, since the keys of its"
            f" TLS derive from it; {advice}"
        )
    return token
