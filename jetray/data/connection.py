"""A connection that sends whole buffers of frames, and collects the replies in columns.

Each exchange has a subscription of its own, so a late reply is never taken for a later exchange's.
"""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from msgspec import json

from jetray.data import limits
from jetray.data.errors import Interrupted, StreamError
from jetray.login import Login
from jetray.nats_compat import BulkClient
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError, ErrorReply
from jetray.protocol.framing import MessageBatch

T = TypeVar("T")
TakeRun = Callable[[bytes, int], int]  # takes whole frames from an offset on, and returns their end

TEMPORARY_ERRORS = frozenset(
    each.err_code
    for each in (errors.CLUSTER_UNAVAILABLE, errors.OUTCOME_UNKNOWN, errors.TOO_MANY_REQUESTS)
)

_MESSAGE = re.compile(rb"(H)?MSG ([^ ]++) (\d++) ++(?:([^ \r]++) )?(?(1)(\d++) )(\d++)\r\n")
# What a server sends in place of a reply, and would send again.
_FINAL_ERROR = re.compile("permissions violation|maximum (control line|payload)")


def _take_nothing(data: bytes, at: int) -> int:
    return at


class Connection:
    """Runs one exchange at a time with a server. `connect` makes one."""

    def __init__(self) -> None:
        self._prefix = b"_INBOX.%b" % secrets.token_hex(8).encode()
        self._exchanges = 0
        self._sid = b""
        self._received = MessageBatch([], [], [], [])
        self._is_complete: Callable[[MessageBatch], bool] = bool
        self._take_run: TakeRun = _take_nothing
        self._reads = 0  # that have brought a reply
        self._ended = asyncio.Event()
        self._refusal = ""
        self.client = BulkClient(self._take_messages, self._ended.set)

    async def exchange(
        self,
        frames_for: Callable[[bytes], bytes | Iterator[bytes]],
        is_complete: Callable[[MessageBatch], bool],
        take_run: TakeRun = _take_nothing,
    ) -> MessageBatch:
        """Send the frames, and return the replies to subjects under the inbox that they were given.

        Frames that come in parts are sent as they are made, so the server need not wait for all.
        `take_run` may take the frames at the start of each read, if it can parse them faster.
        The replies are incomplete if the connection broke or fell silent. Raises `Interrupted` if
        nothing was sent, and `StreamError` if the server forbids what was.
        """
        client = self.client
        self._raise_refusal()
        if client.is_closed:
            raise StreamError(f"the server closed the connection: {client.last_error}")
        if not client.is_connected:
            raise Interrupted("no server accepts a connection")
        self._exchanges += 1
        self._sid = sid = b"%d" % self._exchanges
        self._received = received = MessageBatch([], [], [], [])
        self._is_complete, self._take_run = is_complete, take_run
        self._ended.clear()
        inbox = b"%b%b." % (self._prefix, sid)
        frames = frames_for(inbox)
        parts = iter([frames]) if isinstance(frames, bytes) else frames
        client.write_frames(b"SUB %b* %b\r\n%b" % (inbox, sid, next(parts)))
        try:
            for part in parts:
                if self._ended.is_set() or not client.is_connected:
                    break  # or the rest could go to the next connection
                client.write_frames(part)
                await asyncio.sleep(0)
            await self._wait_until_ended_or_silent()
        finally:
            self._sid, self._received = b"", MessageBatch([], [], [], [])
            self._take_run = _take_nothing
            if client.is_connected:
                client.write_frames(b"UNSUB %b\r\n" % sid)
        self._raise_refusal()
        return received

    async def request(self, action: str, kind: type[T], body: Any = None) -> T:
        """Make one JetStream API request. Raises `ApiError` for a refusal, or `Interrupted`."""
        received = await self.exchange(
            lambda inbox: api_frame(action, inbox + b"0", body), lambda got: bool(got.payloads)
        )
        if not received.payloads:
            raise Interrupted(f"no answer to {action}")
        return decode_reply(received.payloads[0], kind)

    def on_error(self, error: Exception) -> None:
        if _FINAL_ERROR.search(str(error)):
            self._refusal = str(error)
            self._ended.set()

    async def on_closed(self) -> None:
        self._ended.set()

    def _raise_refusal(self) -> None:
        if refusal := self._refusal:
            self._refusal = ""
            raise StreamError(refusal)

    async def _wait_until_ended_or_silent(self) -> None:
        reads = -1
        while reads < self._reads:
            reads = self._reads
            try:
                async with asyncio.timeout(limits.SILENCE_S):
                    await self._ended.wait()
                    return
            except TimeoutError:
                continue
        await self.client.force_reconnect()  # the server may be gone without having closed

    def _take_messages(self, data: bytes, at: int) -> tuple[int, int]:
        received, wanted_sid, match = self._received, self._sid, _MESSAGE.match
        subjects, replies = received.subjects, received.replies
        headers, payloads = received.headers, received.payloads
        size_bytes, frame_end, start = len(data), 0, at
        at = self._take_run(data, at)
        while line := match(data, at):
            headed, subject, sid, reply, head_size, size = line.groups(b"")
            body = line.end()
            end = body + int(size)
            if end + 2 > size_bytes:
                frame_end = end + 2
                break
            at = end + 2
            if sid == wanted_sid:
                split = body + int(head_size) if headed else body
                subjects.append(subject)
                replies.append(reply)
                headers.append(data[body:split])
                payloads.append(data[split:end])
        if wanted_sid and (at > start or frame_end):
            self._reads += 1
            if (payloads or self._take_run is not _take_nothing) and self._is_complete(received):
                self._ended.set()
        return at, frame_end


@asynccontextmanager
async def connect(urls: Sequence[str], login: Login) -> AsyncIterator[Connection]:
    """Connect at once, or raise `CannotConnect`. After that, reconnect whenever needed."""
    connection = Connection()
    client = connection.client
    await login.connect(client, urls, "jetray.data", connection.on_error)
    client.options.update(max_reconnect_attempts=-1, reconnect_time_wait=limits.RETRY_PAUSE_S)
    client.when_closed(connection.on_closed)
    try:
        yield connection
    finally:
        await client.close()


def api_frame(action: str, reply: bytes, body: Any) -> bytes:
    data = b"" if body is None else json.encode(body)
    return b"PUB $JS.API.%b %b %d\r\n%b\r\n" % (action.encode(), reply, len(data), data)


def decode_reply(payload: bytes, kind: type[T]) -> T:
    """Decode an API reply. Raises `ApiError` for a refusal, or `Interrupted` if that may pass."""
    if not payload:
        raise Interrupted("JetStream does not answer")
    if error := json.decode(payload, type=ErrorReply).error:
        if error.err_code in TEMPORARY_ERRORS:
            raise Interrupted(error.description)
        raise ApiError(error)
    return json.decode(payload, type=kind)


async def retrying(stream: str, step: Callable[[], Awaitable[T]]) -> T:
    """Run a step until it is not interrupted. Raises `StreamError` for any other failure."""
    deadline_s = time.monotonic() + limits.PATIENCE_S
    while True:
        try:
            return await step()
        except ApiError as error:
            raise StreamError(f"stream {stream}: {error}") from None
        except Interrupted as error:
            if time.monotonic() > deadline_s:
                raise StreamError(
                    f"stream {stream} has been unavailable for {limits.PATIENCE_S:g} s: {error}"
                ) from None
        await asyncio.sleep(limits.RETRY_PAUSE_S)
