"""The unit that admission accepts or refuses as a whole: one message, or one atomic batch.

`Write.set_header` changes a header block and its parsed form together, so the two agree.
"""

from jetray.protocol import headers
from jetray.protocol.publish_headers import NatsHeaders, parse_nats_headers
from jetray.stream.state.contents import Columns


class Write(Columns):
    """One message, one atomic batch or a span of plain messages, on its way through admission."""

    def __init__(
        self,
        subjects: list[bytes],
        headers: list[bytes],
        payloads: list[bytes],
        parsed: dict[int, NatsHeaders],
        batch_id: bytes = b"",
    ) -> None:
        self.subjects, self.headers, self.payloads = subjects, headers, payloads
        self.parsed = parsed  # by offset, for at least the messages that a rule applies to
        self.batch_id = batch_id
        self.atomic = batch_id != b""

    def set_header(self, offset: int, name: bytes, value: bytes) -> None:
        """Set a header of the message at `offset`, both in its block and in its parsed form."""
        rest = headers.without(self.headers[offset], name.__eq__)
        self.headers[offset] = headers.extend(rest, [(name, value)])
        self.parsed[offset][name] = value


def single_write(subject: bytes, header: bytes, payload: bytes) -> Write:
    return Write([subject], [header], [payload], {0: parse_nats_headers(header)})
