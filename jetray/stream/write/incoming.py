"""Write."""

from msgspec import Struct

from jetray.protocol import headers
from jetray.protocol.publish_headers import NatsHeaders


class Write(Struct, gc=False):
    """One message, or an atomic batch."""

    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    parsed: dict[int, NatsHeaders]  # by place, for at least the messages that admission must judge
    atomic: bool = False

    def set_header(self, offset: int, name: bytes, value: bytes) -> None:
        rest = headers.without(self.headers[offset], name.__eq__)
        self.headers[offset] = headers.extend(rest, [(name, value)])
        self.parsed[offset][name] = value
