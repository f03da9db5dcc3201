"""The unit that admission accepts or refuses as a whole: one message, or one atomic batch.

`Write.set_header` changes a header block and its parsed form together, so the two agree.
"""

from msgspec import Struct

from jetray.protocol import headers
from jetray.protocol.publish_headers import NatsHeaders, parse_nats_headers


class Write(Struct, gc=False):
    """One message, or one atomic batch, on its way through admission."""

    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    parsed: dict[int, NatsHeaders]  # by offset, for at least the messages that a rule applies to
    batch_id: bytes = b""  # empty unless it is an atomic batch

    @property
    def atomic(self) -> bool:
        return self.batch_id != b""

    def set_header(self, offset: int, name: bytes, value: bytes) -> None:
        """Set a header of the message at `offset`, both in its block and in its parsed form."""
        rest = headers.without(self.headers[offset], name.__eq__)
        self.headers[offset] = headers.extend(rest, [(name, value)])
        self.parsed[offset][name] = value


def single_write(subject: bytes, header: bytes, payload: bytes) -> Write:
    return Write([subject], [header], [payload], {0: parse_nats_headers(header)})
