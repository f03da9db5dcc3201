"""Loads the TLS certificates for client connections, and reads names from a client's.

Every error names the config key at fault.
"""

import re
import ssl
from pathlib import Path

from jetray.gateway.auth.config import TlsConfig

_CERTIFICATE = re.compile(rb"CERTIFICATE-----([^-]+)-----END")


def server_context(tls: TlsConfig) -> ssl.SSLContext | None:
    """Return the server's TLS context, or None if TLS is off. Raises `ValueError`."""
    if not tls.cert_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        # Given no password, OpenSSL would ask for an encrypted key's at the terminal.
        context.load_cert_chain(tls.cert_file, tls.key_file, password=b"")
    except OSError as error:
        raise ValueError(
            f"cannot use the cert_file {tls.cert_file} with the key_file {tls.key_file} as a PEM"
            f" certificate and its unencrypted key: {error.strerror}"
        ) from None
    if tls.ca_file:
        try:
            context.load_verify_locations(tls.ca_file)
        except OSError as error:
            raise ValueError(f"cannot use the ca_file {tls.ca_file}: {error.strerror}") from None
        context.verify_mode = ssl.CERT_REQUIRED if tls.verify else ssl.CERT_OPTIONAL
    return context


def trusted_cas(tls: TlsConfig) -> frozenset[bytes]:
    """Return the certificates in `ca_file`, as base 64 text. Raises `ValueError`."""
    try:
        text = Path(tls.ca_file).read_bytes() if tls.ca_file else b""
    except OSError as error:
        raise ValueError(f"cannot use the ca_file {tls.ca_file}: {error.strerror}") from None
    return frozenset(b"".join(body.split()) for body in _CERTIFICATE.findall(text))


def certificate_names(certificate: object) -> list[str]:
    """Return the subject alternative names of a verified certificate from `getpeercert`."""
    names = certificate.get("subjectAltName", ()) if isinstance(certificate, dict) else ()
    return [name for kind, name in names if kind in ("email", "DNS", "URI")]
