"""One member of a group: it takes leases, and runs the handler on each lease's messages in turn.

A lease ends at its first failure. Its later messages come back in order, so none is handled here.
"""

import asyncio
import inspect
import logging
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn
from urllib.parse import unquote_to_bytes

import nats.errors
from msgspec import json
from nats.aio.msg import Msg

from jetray.workers.group import Group, Terms
from jetray.workers.intake import PAUSE_S, Intake
from jetray.workers.message import Handler, Message, Reject
from jetray.workers.settings import Settings

FAILED_LEASES = 100_000  # remembered, in case more of their messages are still on the way
REASON_CHARACTERS = 1_000
ANSWER_S = 1.0

_log = logging.getLogger(__name__)


class _Lease:
    def __init__(self, first: Msg) -> None:
        self.waiting = deque([first])
        self.extended: Msg | None = first  # the delivery that in-progress is sent for


class Member:
    def __init__(
        self, handler: Handler, group: Group, terms: Terms, settings: Settings, name: str
    ) -> None:
        self._handler = handler
        self._is_async = any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))
        self._group = group
        self._terms = terms
        self._settings = settings
        self._intake = Intake(group, terms, settings, name)
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._threads = ThreadPoolExecutor(settings.concurrency, "jetray-handler")
        self._leases: dict[str, _Lease] = {}
        self._failed: dict[str, None] = {}
        self._work = asyncio.TaskGroup()
        self._closed = False  # to deliveries, which are left to come again

    async def run(self, stop: asyncio.Event) -> None:
        """Returns once `stop` is set and the work in hand is finished."""
        async with asyncio.TaskGroup() as chores:
            extending = chores.create_task(self._extend())
            async with self._work:
                inbox = await self._group.client.subscribe(self._intake.inbox, cb=self._receive)
                pulling = chores.create_task(self._intake.run())
                try:
                    await stop.wait()
                    pulling.cancel()
                    with suppress(nats.errors.Error):
                        await inbox.drain()  # type: ignore[no-untyped-call]
                finally:
                    self._closed = True
            extending.cancel()
        self._threads.shutdown()

    async def _receive(self, delivery: Msg) -> None:
        if self._closed:
            return
        if not delivery.reply:
            self._intake.status(delivery)
            return
        self._intake.took()
        number = str(delivery.metadata.sequence.consumer)
        name = (delivery.headers or {})["Jetray-Lease"] if self._settings.run > 1 else number
        if name == number:  # a new lease, though its number may have been used before a reset
            self._failed.pop(name, None)
        if name in self._failed:
            self._intake.finished(1)
        elif name in self._leases:
            self._leases[name].waiting.append(delivery)
        else:
            self._leases[name] = _Lease(delivery)
            self._work.create_task(self._serve(name))

    async def _serve(self, name: str) -> None:
        lease, taken = self._leases[name], 0
        async with asyncio.TaskGroup() as answers:
            async with self._slots:
                while lease.waiting and name not in self._failed:
                    delivery = lease.extended = lease.waiting.popleft()
                    taken += 1
                    answer = await self._handle(delivery, name)
                    if answer != b"+ACK":
                        self._fail(name)
                    answers.create_task(self._answer(delivery, answer))
            del self._leases[name]
        self._intake.finished(taken + len(lease.waiting))

    async def _handle(self, delivery: Msg, lease: str) -> bytes:
        message = _message_of(delivery)
        try:
            if self._is_async:
                async with asyncio.timeout(self._settings.handler_timeout_s):
                    await self._handler(message)  # type: ignore[misc]
            else:
                await self._in_thread(message, lease)
        except Reject as reason:
            text = " ".join(str(reason).split())[:REASON_CHARACTERS]
            _log.warning("message %d was rejected: %s", message.sequence, text)
            return f"+TERM {text}".rstrip().encode(errors="replace")
        except (Exception, SystemExit, asyncio.CancelledError):
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # it is the member that is cancelled, not something within the handler
            delay_s = self._settings.retry_delay_s(message.deliveries)
            _log.exception(
                "message %d on %r failed in delivery %d; its key waits %g s",
                *(message.sequence, message.subject, message.deliveries, delay_s),
            )
            return b"-NAK " + json.encode({"delay": int(delay_s * 1e9)})
        return b"+ACK"

    async def _in_thread(self, message: Message, lease: str) -> None:
        """A thread cannot be stopped, so past the timeout its lease is left to run out."""
        call = asyncio.get_running_loop().run_in_executor(self._threads, self._call, message)
        _, late = await asyncio.wait([call], timeout=self._settings.handler_timeout_s)
        if late:
            _log.error("the handler of message %d has timed out", message.sequence)
            self._leases[lease].extended = None
            self._fail(lease)
        if inspect.isawaitable(result := await call):  # an async function behind a plain one
            async with asyncio.timeout(self._settings.handler_timeout_s):
                await result

    def _call(self, message: Message) -> object:
        try:
            return self._handler(message)
        except StopIteration as error:  # which no future can carry
            raise RuntimeError("the handler raised StopIteration") from error

    def _fail(self, lease: str) -> None:
        self._failed[lease] = None
        if len(self._failed) > FAILED_LEASES:
            del self._failed[next(iter(self._failed))]

    async def _answer(self, delivery: Msg, answer: bytes) -> None:
        """Repeat it until it is confirmed, or until the lease has run out anyway."""
        with suppress(TimeoutError):
            async with asyncio.timeout(max(self._terms.ack_wait_s, ANSWER_S)):
                while True:
                    try:
                        await self._group.client.request(delivery.reply, answer, ANSWER_S)
                    except nats.errors.Error:
                        await asyncio.sleep(PAUSE_S)
                    else:
                        return
        _log.warning(
            "the answer to message %d was not confirmed", delivery.metadata.sequence.stream
        )

    async def _extend(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._terms.ack_wait_s / 3)
            for lease in list(self._leases.values()):
                if lease.extended is not None:
                    with suppress(nats.errors.Error):
                        await self._group.client.publish(lease.extended.reply, b"+WPI")


def _message_of(delivery: Msg) -> Message:
    headers, facts = delivery.headers or {}, delivery.metadata
    key = unquote_to_bytes(headers["Jetray-Key"]) if "Jetray-Key" in headers else None
    return Message(
        delivery.subject,
        delivery.data,
        headers,
        key,
        facts.timestamp,
        facts.sequence.stream,
        facts.num_delivered,
    )
