"""Every use of a private API of nats-py.

`tests/test_nats_compat.py` names each symbol, so a release of nats-py that drops one fails there.
"""

from abc import ABC, abstractmethod

from nats.aio.client import Client
from nats.aio.msg import Msg


class LenientClient(Client, ABC):
    """A nats-py client that accepts any bytes in a subject, and decodes headers its own way.

    nats-py stops reading at a subject or a status line that is not UTF-8, and loses repeated header
    names. Here a subject keeps such bytes as `surrogateescape` does.
    """

    @abstractmethod
    def decode_headers(self, block: bytes) -> dict[str, str]:
        """Turn a header block into `Msg.headers`. `request` looks for a `Status` of 503 there."""

    async def _process_headers(self, headers: bytes | None) -> dict[str, str] | None:
        return self.decode_headers(bytes(headers)) if headers else None

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        text = subject.decode(errors="surrogateescape")
        return Msg(self, text, reply.decode(), data, headers, _sid=sid)
