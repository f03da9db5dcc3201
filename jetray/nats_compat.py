"""Every use of a private API of nats-py.

`tests/test_nats_compat.py` names each symbol, so a release of nats-py that drops one fails there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

OnMessage = Callable[[str, str, bytes, dict[str, str]], None]  # subject, reply, data and headers


class LenientClient(Client, ABC):
    """A nats-py client that accepts any bytes in a subject, and decodes headers its own way.

    nats-py stops reading at a subject or a status line that is not UTF-8, and loses repeated header
    names. Here a subject keeps such bytes as `surrogateescape` does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._direct: dict[int, OnMessage] = {}  # by subscription id

    async def subscribe_directly(self, subject: str, on_message: OnMessage) -> Subscription:
        """Subscribe, and have each message passed on as it is read.

        This avoids the `Msg`, the queue and the task that nats-py puts between.
        """
        self._direct[self._sid + 1] = on_message
        return await self.subscribe(subject)

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        on_message = self._direct.get(sid)
        if on_message is None:
            await super()._process_msg(sid, subject, reply, data, headers)
            return
        fields = self.decode_headers(headers) if headers else {}
        try:
            on_message(subject.decode(errors="surrogateescape"), reply.decode(), data, fields)
        except Exception as error:
            await self._error_cb(error)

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
