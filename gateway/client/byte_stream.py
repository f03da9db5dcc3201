"""What a listener gives the gateway for each client that it accepts.

The listener calls `Gateway.accept` with a `ByteStream`, and then tells the `Connection` that it
gets back of all that happens to the stream.
"""

from typing import Protocol

from jetray.gateway.auth.authenticator import TlsPeer


class ByteStream(Protocol):
    """One client's bytes, in both directions.

    Within these methods, a stream calls nothing of its connection but `on_backlog`.
    """

    ip: str  # the client's
    port: int
    tls: TlsPeer | None  # None while it is not encrypted

    def write(self, data: bytes | bytearray) -> int:
        """Send the data, which nobody may change, and return `pending_bytes`."""

    def pending_bytes(self) -> int:
        """Return how much has been written that the client has not taken yet."""

    def pause_reading(self) -> None:
        """Hold back what the client sends. Calls are not counted: one resume ends them all."""

    def resume_reading(self) -> None: ...

    def start_tls(self, greeting: bytes) -> None:
        """Send the greeting in plain text, then encrypt. Ends in `on_secured` or `on_closed`."""

    def shut_down(self) -> None:
        """End the stream once all that was written has been sent."""

    def abort(self) -> None:
        """End the stream now. `on_closed` follows."""
