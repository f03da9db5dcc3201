"""The image's health check: exits with 0 if this container's `/healthz` answers 200.

It takes the monitoring port as its argument, if that is not 8222. The port speaks TLS once the
gateway has a certificate, so both schemes are tried.
"""

import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

HOST = "127.0.0.1"
TIMEOUT_S = 2


def main(port: int) -> str | None:
    """Return what is wrong, if anything."""
    # The certificate names the host that clients use, and this request carries no secret.
    any_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    any_certificate.check_hostname = False
    any_certificate.verify_mode = ssl.CERT_NONE
    errors = []
    for connection in (
        HTTPConnection(HOST, port, TIMEOUT_S),
        HTTPSConnection(HOST, port, timeout=TIMEOUT_S, context=any_certificate),
    ):
        try:
            connection.request("GET", "/healthz")
            response = connection.getresponse()
            return None if response.status == 200 else response.read().decode()
        except (OSError, HTTPException) as error:
            errors.append(error)
    return f"port {port} does not answer: {errors[0]}"


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 8222))
