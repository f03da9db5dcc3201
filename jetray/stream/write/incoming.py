"""Write."""

from msgspec import Struct

from jetray.protocol import headers
from jetray.protocol.publish_headers import NatsHeaders


class Write(Struct, gc=False):
    """One message, or one atomic batch, on its way through admission."""

    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    parsed: dict[int, NatsHeaders]  # by place, for at least the messages that admission must judge
    atomic: bool = False

    def set_header(self, offset: int, name: bytes, value: bytes) -> None:
        """Set a header of the message at `offset`, both in its block and in its parsed form."""
        rest = headers.without(self.headers[offset], name.__eq__)
        self.headers[offset] = headers.extend(rest, [(name, value)])
        self.parsed[offset][name] = value
