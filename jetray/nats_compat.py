"""Every use of a private API of nats-py.

`tests/test_nats_compat.py` names each symbol, so a release of nats-py that drops one fails there.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.protocol.parser import Parser

OnMessage = Callable[[str, str, bytes, dict[str, str]], None]  # subject, reply, data and headers
# Takes the whole messages from an offset on. Returns the offset after them, and where the next
# message will end if only its first line has come, or else 0.
TakeMessages = Callable[[bytes, int], tuple[int, int]]
OnRawMessage = Callable[[bytes, bytes, bytes, bytes], None]  # as `OnMessage`, with a header block


def receive_raw(client: Client, subscription: Subscription, on_message: OnRawMessage) -> None:
    """Have one subscription's messages passed on undecoded, on a client that someone else made.

    nats-py stops reading for good at a subject or a header block that it cannot decode. The
    client's other subscriptions work as before.
    """

    async def process(sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if (raw := getattr(client._subs.get(sid), "_on_raw_message", None)) is None:
            await type(client)._process_msg(client, sid, subject, reply, data, headers)
            return
        client.stats["in_msgs"] += 1
        client.stats["in_bytes"] += len(data)
        try:
            raw(subject, reply, data, bytes(headers or b""))
        except Exception as error:
            await client._error_cb(error)

    subscription._on_raw_message = on_message  # type: ignore[attr-defined]
    client._process_msg = process  # type: ignore[method-assign]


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


class BulkClient(Client):
    """A nats-py client whose caller writes whole buffers of frames, and parses the messages.

    nats-py still connects, logs in, reconnects and answers pings. It must have no subscription.
    """

    def __init__(self, take_messages: TakeMessages, on_lost: Callable[[], None]) -> None:
        super().__init__()
        self._ps = _BulkParser(self, take_messages, on_lost)

    def when_closed(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Set the `closed_cb` of a client that has connected."""
        self._closed_cb = callback

    def write_frames(self, frames: bytes) -> None:
        """Write to the present socket. Unlike a publish, nothing is kept for the next one."""
        assert self.is_connected and self._transport is not None
        self._transport.write(frames)


class _BulkParser(Parser):
    """Passes runs of `MSG` and `HMSG` frames to a function, and all other lines to nats-py."""

    def __init__(self, client: Client, take: TakeMessages, on_lost: Callable[[], None]) -> None:
        self._take, self._on_lost = take, on_lost
        super().__init__(client)

    def reset(self) -> None:
        super().reset()
        self._unread: list[bytes] = []
        self._missing_bytes = 0  # of the frame that `_unread` begins
        self._on_lost()

    async def parse(self, data: bytes = b"") -> None:
        self._unread.append(data)
        self._missing_bytes -= len(data)
        if self._missing_bytes > 0:
            return
        data, at = b"".join(self._unread), 0
        while True:
            at, frame_end = self._take(data, at)
            if frame_end or not (line_end := data.find(b"\n", at) + 1):
                break
            await super().parse(data[at:line_end])
            at = line_end
        self._unread, self._missing_bytes = [data[at:]], frame_end - len(data)
