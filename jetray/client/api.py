"""Requests about one stream: sending them, repeating them, and saying why one failed."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TypeVar

import nats.errors
from msgspec import DecodeError, Struct, json
from nats.aio.client import Client
from nats.aio.subscription import Subscription

from jetray.client.errors import ClientError, Refused, Unavailable
from jetray.nats_compat import receive_raw
from jetray.protocol import subjects
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.api.errors import ErrorBody, ErrorReply

T = TypeVar("T")

NAME_BYTES = 255
FIRST_WAIT_S = 2.0  # for a reply; it doubles after each that is missed
_FIRST_PAUSE_S = 0.005  # between tries; it doubles too
_LONGEST_PAUSE_S = 0.25
_DENIAL_POLL_S = 0.05
_UNSUBSCRIBE_S = 0.05
_SMALL_BUFFER_BYTES = 64 << 10  # below which nats-py does not wait, so a publish needs no timer

_TEMPORARY = {
    errors.OUTCOME_UNKNOWN.err_code,
    errors.CLUSTER_UNAVAILABLE.err_code,
    10009,  # nats-server: this server is not the leader
    10118,  # nats-server: the stream is offline
    10158,  # nats-server: a message with this id is being replicated
}
_FIXES = {
    errors.STREAM_NOT_FOUND.err_code: "Create it with `nats stream add {0}`, or check the account",
    errors.CONSUMER_NOT_FOUND.err_code: "Create it with `Stream.create_group`",
    errors.ATOMIC_DISABLED.err_code: "Set allow_atomic: `nats stream edit {0} --allow-batch`",
    errors.FAST_DISABLED.err_code: "Set allow_batched: `nats stream edit {0} --allow-fast`",
    errors.ATOMIC_TOO_LARGE.err_code: "Append fewer events at once, or use `Stream.ingest`",
    errors.MESSAGE_TOO_LARGE.err_code: "Raise the stream's max_msg_size, which counts headers",
    errors.WRONG_STREAM.err_code: "Another stream stores that subject",
}


class Interrupted(Exception):
    """One try failed for a reason that may pass."""


class NotTaken(Interrupted):
    """One try surely had no effect, and a later one may."""


class NoResponders(NotTaken):
    """The server says that nothing subscribes to the subject."""


class Denied(Refused):
    """The connection's user has no permission for a subject."""


class _Transform(Struct):
    src: str = ""  # empty for every subject


class Config(Struct):
    """The part of a stream's config that the client needs, from either server."""

    subjects: list[str] = []
    retention: str = "limits"
    max_msgs: int = -1
    max_bytes: int = -1
    max_age: int = 0
    max_msgs_per_subject: int = -1
    duplicate_window: int = 0
    no_ack: bool = False
    allow_rollup_hdrs: bool = False
    subject_transform: _Transform | None = None


class _State(Struct):
    last_seq: int
    last_ts: str


class Info(Struct):
    """The response to `STREAM.INFO`."""

    config: Config
    created: str
    state: _State


class Msg(Struct, gc=False):
    """A message to an inbox, as it came."""

    subject: bytes
    reply: bytes
    data: bytes
    header_block: bytes


class Tries:
    """Paces the tries of one call, until its time is up."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._deadline_s = time.monotonic() + timeout_s
        self._wait_s = min(FIRST_WAIT_S, timeout_s / 4)
        self._pause_s = _FIRST_PAUSE_S

    @property
    def wait_s(self) -> float:
        """How long to wait for the next reply."""
        return max(min(self._wait_s, self._deadline_s - time.monotonic()), _FIRST_PAUSE_S)

    def missed_reply(self) -> None:
        self._wait_s = min(self._wait_s * 2, self._timeout_s / 4)

    async def pause(self, reason: object) -> None:
        """Wait before the next try, or raise `Unavailable` if there is no time for one."""
        if time.monotonic() + self._pause_s >= self._deadline_s:
            raise Unavailable(f"gave up after {self._timeout_s:g} s: {reason}") from None
        await asyncio.sleep(self._pause_s * random.uniform(0.5, 1))
        self._pause_s = min(self._pause_s * 2, _LONGEST_PAUSE_S)


def check_name(name: str, kind: str) -> None:
    """Refuse what cannot be the name of a stream or a group."""
    if not (is_valid_name(name) and name.isprintable() and len(name.encode()) <= NAME_BYTES):
        raise ValueError(
            f"{name!r} is not a {kind} name: it must have 1 to {NAME_BYTES} bytes, no spaces,"
            " and none of . * > / \\"
        )


class Api:
    """Sends messages and API requests for one stream, on the user's connection."""

    def __init__(self, client: Client, stream: str, timeout_s: float) -> None:
        self.client = client
        self.stream = stream
        self.timeout_s = timeout_s

    def tries(self) -> Tries:
        return Tries(self.timeout_s)

    async def connected(self, tries: Tries) -> None:
        """Wait for the connection. nats-py would buffer a message, and send it much later."""
        while not self.client.is_connected or self.client.is_draining:
            if self.client.is_closed or self.client.is_draining:
                raise Unavailable("the connection is closed")
            await tries.pause("the connection is down")

    async def publish(
        self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        try:
            if self.client.pending_data_size + len(data) < _SMALL_BUFFER_BYTES:
                await self.client.publish(subject, data, reply, headers)
            else:
                async with _within(self.timeout_s):
                    await self.client.publish(subject, data, reply, headers)
        except TimeoutError:
            raise Unavailable(f"the connection took no data for {self.timeout_s:g} s") from None
        except nats.errors.Error as error:
            raise Interrupted(str(error)) from None

    async def request(
        self, subject: str, data: bytes, tries: Tries, headers: dict[str, str] | None = None
    ) -> bytes:
        """Send one request, and return its reply's payload."""
        try:
            async with self.sending([subject], self.timeout_s):
                return (await self.client.request(subject, data, tries.wait_s, False, headers)).data
        except nats.errors.NoRespondersError:
            raise NoResponders(f"nothing answers on {subject!r}") from None
        except TimeoutError:
            raise self.no_reply(subject, tries) from None
        except nats.errors.Error as error:
            raise Interrupted(str(error)) from None

    @asynccontextmanager
    async def sending(self, sent: list[str], limit_s: float | None = None) -> AsyncIterator[None]:
        """End a block with `Denied` if the user may not publish to one of these subjects.

        The server then sends no reply, and nats-py only keeps its error as `last_error`.
        """
        loop, earlier_error = asyncio.get_running_loop(), self.client.last_error
        denial: Denied | None = None
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal denial, timer
            if not (denial := self.denial(sent, earlier_error)):
                timer = loop.call_later(_DENIAL_POLL_S, look)
            elif not timeout.expired():
                timeout.reschedule(loop.time())

        timer = loop.call_later(_DENIAL_POLL_S, look)
        try:
            async with asyncio.timeout(limit_s) as timeout:
                with Cancellation():
                    yield
        except TimeoutError:
            if denial := denial or self.denial(sent, earlier_error):
                raise denial from None
            raise
        finally:
            timer.cancel()

    def denial(self, sent: list[str], earlier_error: Exception | None) -> Denied | None:
        """Return the permissions violation for one of these subjects, if there is a new one."""
        if (error := self.client.last_error) is not earlier_error:
            for subject in sent:
                if f'violation for publish to "{subject.lower()}"' in str(error):
                    return Denied(f"this user may not publish to {subject!r}: add that permission")
        return None

    def no_reply(self, subject: str, tries: Tries) -> Interrupted:
        """Note a missed reply. Its cause may be that the user may not subscribe to the inbox."""
        tries.missed_reply()
        text = str(self.client.last_error).removeprefix("nats: ")
        cause = f", and the server has reported a {text}" if "permissions violation" in text else ""
        return Interrupted(f"no reply on {subject!r}{cause}")

    def decode(self, reply: bytes, kind: type[T]) -> T:
        """Decode a JSON reply as `kind`, or raise its error."""
        try:
            if b'"error"' in reply and (error := json.decode(reply, type=ErrorReply).error):
                raise self.failure(error)
            return json.decode(reply, type=kind)
        except DecodeError:
            raise Interrupted(f"the reply {reply[:80]!r} is not JetStream's") from None

    def failure(self, error: ErrorBody) -> Exception:
        text = f"stream {self.stream}: {error.description}"
        if error.code == 429:
            return NotTaken(text)
        if error.err_code in _TEMPORARY or (error.code, error.err_code) == (503, 10051):
            return Interrupted(text)
        fix = _FIXES.get(error.err_code)
        return Refused(f"{text}. {fix.format(self.stream)}" if fix else text, error.err_code)

    async def call(
        self, subject: str, kind: type[T], body: object, tries: Tries, needs_responder: bool = False
    ) -> T:
        """Make an API request that is safe to repeat, until it gets an answer.

        If `needs_responder`, `NoResponders` is raised at once, and not taken for an election.
        """
        data = b"" if body is None else json.encode(body)
        while True:
            await self.connected(tries)
            try:
                return self.decode(await self.request(subject, data, tries), kind)
            except Interrupted as reason:
                if needs_responder and isinstance(reason, NoResponders):
                    raise
                await tries.pause(reason)

    async def info(self, tries: Tries) -> Info:
        return await self.call(f"$JS.API.STREAM.INFO.{self.stream}", Info, None, tries)

    def check_stores(self, config: Config, sent: list[str]) -> None:
        """Raise `Refused` if the config shows why messages on these subjects got no ack."""
        if config.no_ack:
            raise Refused(f"stream {self.stream} has no_ack, so it confirms nothing: turn that off")
        for subject in sent:
            if not any(subjects.matches(own.encode(), subject.encode()) for own in config.subjects):
                raise Refused(
                    f"stream {self.stream} does not store {subject!r}:"
                    f" its subjects are {config.subjects}"
                )

    @asynccontextmanager
    async def inbox(self, on_reply: Callable[[Msg], None], tail: str = "") -> AsyncIterator[str]:
        """Subscribe to a new inbox, followed by `tail`, for the length of a block."""
        inbox = self.client.new_inbox()
        try:
            async with AsyncExitStack() as stack:
                async with _within(self.timeout_s):
                    subscription = await self.client.subscribe(inbox + tail)
                    receive_raw(self.client, subscription, lambda *parts: on_reply(Msg(*parts)))
                    stack.push_async_callback(_unsubscribe, subscription)
                yield inbox
        except TimeoutError:
            raise Unavailable(f"the connection took no data for {self.timeout_s:g} s") from None
        except nats.errors.Error as error:
            raise Interrupted(str(error)) from None


async def _unsubscribe(subscription: Subscription) -> None:
    with suppress(TimeoutError, nats.errors.Error):
        async with _within(_UNSUBSCRIBE_S):  # it is in nats-py's buffer by then
            await subscription.unsubscribe()


@asynccontextmanager
async def _within(limit_s: float) -> AsyncIterator[None]:
    """Limit a write. Once its buffer is full, nats-py waits for the socket with no timeout."""
    async with asyncio.timeout(limit_s):
        with Cancellation():
            yield


class Cancellation:
    """Raises, at the end of a block, a cancellation that was swallowed inside it.

    nats-py swallows one that comes while its buffer is full, and so does Python 3.11's `wait_for`
    if the reply comes in the same loop turn.
    """

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._before = task, task.cancelling()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not asyncio.CancelledError and self._task.cancelling() > self._before:
            raise asyncio.CancelledError


class Replies:
    """Lets a task wait for the replies that a subscription's callback takes in."""

    def __init__(self) -> None:
        self._arrived = asyncio.Event()

    def notify(self) -> None:
        self._arrived.set()

    async def until(self, condition: Callable[[], bool], silence_s: float) -> bool:
        """Wait for a condition. Return False once no reply has come for `silence_s`."""
        while not condition():
            self._arrived.clear()
            try:
                async with asyncio.timeout(silence_s):
                    await self._arrived.wait()
            except TimeoutError:
                return condition()
        return True


def has_no_responders(reply: Msg) -> bool:
    return not reply.data and reply.header_block.startswith(b"NATS/1.0 503")


def has_code(error: ClientError, *kinds: errors.ErrorType) -> bool:
    return isinstance(error, Refused) and any(error.code == kind.err_code for kind in kinds)
