"""One member of a group: receives leases, and runs the handler on each one's messages in turn.

A handler starts only under a lease that is known to be live, and the watchdog then renews that
lease until the handler has ended or the process is gone. A lease ends at its first failure. Its
later messages are redelivered in order, so none of them is handled here.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import unquote_to_bytes

import nats.errors
from msgspec import Struct, json
from nats.aio.msg import Msg

from jetray.protocol.api.group_api import LeaseRenewal
from jetray.terminal import plain
from jetray.workers.gate import HandlerGate, wait_at_most
from jetray.workers.group_client import GroupClient, GroupConfig, connect
from jetray.workers.handler import HandlerRunner, UnusableHandler, being_cancelled
from jetray.workers.logs import escape_traceback
from jetray.workers.message import Handler, Message, Reject
from jetray.workers.puller import Puller
from jetray.workers.settings import Settings, WorkerError
from jetray.workers.watchdog import LeaseReport
from jetray.workers.watchdog_process import WatchdogProcess, WatchdogSettings, start_watchdog

FAILED_LEASES = 100_000  # remembered, in case more of their messages are still on the way
REASON_CHARACTERS = 1_000
GRACE_S = 5.0  # after its timeout, for a handler to end before its worker is replaced

_ACK = b"+ACK"
_UNCOUNTED_NAK = b'-NAK {"delay":1000000000,"jetray_spare":true}'

_log = logging.getLogger(__name__)
_log.addFilter(escape_traceback)


class _Lease(Struct):
    """The messages of one lease that are waiting for the handler."""

    name: str
    waiting: deque[Msg]
    renewed_s: float  # the server granted or renewed it at this time or later


class GroupMember:
    """Pulls a group's messages, runs the handler on each, and sends its ack, nak or term."""

    def __init__(
        self,
        runner: HandlerRunner,
        group: GroupClient,
        config: GroupConfig,
        watchdog: WatchdogProcess,
    ) -> None:
        self._runner = runner
        self._group = group
        self._config = config
        self._settings = group.settings
        self._watchdog = watchdog
        self._puller = Puller(group, config)
        self._gate = HandlerGate(self._puller.wake)
        self._slots = asyncio.Semaphore(group.settings.concurrency)
        self._leases: dict[str, _Lease] = {}
        self._failed: dict[str, None] = {}
        self._work = asyncio.TaskGroup()
        self._stop = asyncio.Event()
        self._closed = False  # once set, deliveries are ignored, and so will be redelivered
        self._unusable: UnusableHandler | None = None

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set and the work in hand is finished.

        A handler that proves unusable sets `stop`, and its error is raised at the end.
        """
        self._stop = stop
        try:
            async with asyncio.TaskGroup() as background:
                watching = background.create_task(self._watchdog.watch())
                async with self._work:
                    await self._pull_until_stopped(background)
                watching.cancel()
        except* WorkerError as errors:
            raise errors.exceptions[0] from None
        if self._unusable:
            raise self._unusable

    async def _pull_until_stopped(self, background: asyncio.TaskGroup) -> None:
        inbox = await self._group.client.subscribe(self._puller.inbox, cb=self._on_delivery)
        pulling = background.create_task(self._puller.run(lambda: self._gate.is_open))
        try:
            await self._stop.wait()
            pulling.cancel()
            with suppress(nats.errors.Error):
                await inbox.drain()  # type: ignore[no-untyped-call]
        finally:
            self._closed = True

    async def _on_delivery(self, delivery: Msg) -> None:
        if self._closed:
            return
        if not delivery.reply:
            self._puller.on_status(delivery)
            return
        pulled_s = self._puller.on_delivery(_is_suspect(delivery))
        number = str(delivery.metadata.sequence.consumer)
        name = (delivery.headers or {})["Jetray-Lease"] if self._settings.run > 1 else number
        if name == number:  # a new lease, though its number may have been used before a reset
            self._failed.pop(name, None)
        if name in self._failed:
            self._puller.on_finished(1)
        elif name in self._leases:
            self._leases[name].waiting.append(delivery)
        else:
            lease = self._leases[name] = _Lease(name, deque([delivery]), pulled_s)
            self._report(lease, delivery)
            self._work.create_task(self._serve(lease))

    async def _serve(self, lease: _Lease) -> None:
        name, taken = lease.name, 0
        async with asyncio.TaskGroup() as answers:
            async with self._slots:
                while lease.waiting and name not in self._failed:
                    taken += 1
                    if not await self._serve_next(lease, answers):
                        self._fail(name)
            del self._leases[name]
        if name not in self._leases:  # more of its run may have come meanwhile
            self._watchdog.report(LeaseReport(name))
        self._puller.on_finished(taken + len(lease.waiting))

    async def _serve_next(self, lease: _Lease, answers: asyncio.TaskGroup) -> bool:
        """Handle and answer the lease's next message. Returns whether the lease goes on."""
        delivery = lease.waiting.popleft()
        alone = _is_suspect(delivery)
        await self._gate.enter(alone)
        try:
            if alone:
                _warn(delivery, "message %d is handled alone, since a worker that held it was lost")
            fresh = not alone and self._is_fresh(lease)
            if not fresh and not await self._confirm(lease, delivery, blame=alone):
                return False
            answer = await self._handle(lease, delivery)
            answering = answers.create_task(self._answer(delivery, answer))
            if alone:  # or the next suspect's crash could still be blamed on this one
                await answering
            return answer == _ACK
        finally:
            self._gate.leave()

    def _is_fresh(self, lease: _Lease) -> bool:
        return time.monotonic() - lease.renewed_s < self._config.fresh_s

    async def _confirm(self, lease: _Lease, delivery: Msg, blame: bool) -> bool:
        """Renew a lease that may have ended while its message waited. True if it is live."""
        while (renewed_s := await self._renew(delivery, blame)) is not None:
            lease.renewed_s = renewed_s
            if self._is_fresh(lease):
                return True
        _warn(delivery, "message %d was not started, since its lease has ended")
        return False

    async def _renew(self, delivery: Msg, blame: bool) -> float | None:
        delay_s = self._settings.retry_delay_s(delivery.metadata.num_delivered) if blame else 0
        renewal = LeaseRenewal(blame, int(delay_s * 1e9))
        with suppress(TimeoutError):
            return await self._group.renew(delivery.reply, renewal, self._config.lease_s)
        return None

    async def _handle(self, lease: _Lease, delivery: Msg) -> bytes:
        """Run the handler, and return the ack, nak or term that its outcome calls for."""
        message = _message_of(delivery)
        try:
            await self._run_watched(lease, delivery, message)
        except Reject as reason:
            text = " ".join(str(reason).split())[:REASON_CHARACTERS]
            _log.warning("message %d was rejected: %s", message.sequence, plain(text))
            return f"+TERM {text}".rstrip().encode(errors="replace")
        except UnusableHandler as error:
            self._unusable = error
            self._stop.set()
            return _UNCOUNTED_NAK
        except BaseException:
            if being_cancelled():
                raise
            delay_s = self._settings.retry_delay_s(message.deliveries)
            _log.exception(
                "message %d on %r failed in delivery %d; its key waits %g s",
                *(message.sequence, message.subject, message.deliveries, delay_s),
            )
            return b"-NAK " + json.encode({"delay": int(delay_s * 1e9)})
        return _ACK

    async def _run_watched(self, lease: _Lease, delivery: Msg, message: Message) -> None:
        """Run the handler, and report its start and its end to the watchdog."""
        timeout_s, ended = self._settings.handler_timeout_s, asyncio.Event()
        timer = asyncio.get_running_loop().call_later(
            timeout_s, lambda: self._work.create_task(self._on_handler_timeout(delivery, ended))
        )
        self._report(lease, delivery, time.monotonic() + timeout_s + GRACE_S)
        self._watchdog.flush()
        try:
            await self._runner.run(message, timeout_s)
        finally:
            timer.cancel()
            ended.set()
            self._report(lease, delivery)  # it is flushed before the answer's task first runs

    async def _on_handler_timeout(self, delivery: Msg, ended: asyncio.Event) -> None:
        """Accept the blame, and start no other handler if this one goes on past `GRACE_S`.

        The watchdog kills this process once the others have ended.
        """
        _log.error("the handler of message %d has timed out", delivery.metadata.sequence.stream)
        blaming = self._work.create_task(self._renew(delivery, blame=True))
        await wait_at_most(ended, GRACE_S)
        self._gate.pause()
        await ended.wait()
        self._gate.resume()
        blaming.cancel()

    def _report(self, lease: _Lease, delivery: Msg, deadline_s: float = 0.0) -> None:
        sequence = delivery.metadata.sequence.stream
        report = LeaseReport(lease.name, delivery.reply, sequence, lease.renewed_s, deadline_s)
        self._watchdog.report(report)

    def _fail(self, lease: str) -> None:
        self._failed[lease] = None
        if len(self._failed) > FAILED_LEASES:
            del self._failed[next(iter(self._failed))]

    async def _answer(self, delivery: Msg, answer: bytes) -> None:
        try:
            await self._group.answer(delivery.reply, answer, self._config.lease_s)
        except TimeoutError:
            _warn(delivery, "the answer to message %d was not confirmed")


@asynccontextmanager
async def join(handler: Handler, settings: Settings, name: str) -> AsyncIterator[GroupMember]:
    """Make a member that is ready to run, with its handler, its connection and its watchdog."""
    try:
        runner = HandlerRunner(handler, settings.concurrency)
    except UnusableHandler:
        raise
    except Exception as error:
        _log.exception("the handler's class cannot be instantiated")
        raise WorkerError(f"the handler's class raised {error!r}") from None
    try:
        async with connect(settings, name) as group:
            config = await group.config()
            watched = WatchdogSettings(
                *(settings.stream, settings.group, list(settings.servers), settings.login),
                *(name, config.lease_s, config.renew_s),
            )
            async with start_watchdog(watched) as watchdog:
                yield GroupMember(runner, group, config, watchdog)
    finally:
        runner.close()


def _warn(delivery: Msg, text: str) -> None:
    """Log a warning whose `%d` is the message's stream sequence."""
    _log.warning(text, delivery.metadata.sequence.stream)


def _is_suspect(delivery: Msg) -> bool:
    return "Jetray-Suspect" in (delivery.headers or {})


def _message_of(delivery: Msg) -> Message:
    headers, meta = delivery.headers or {}, delivery.metadata
    key = unquote_to_bytes(headers["Jetray-Key"]) if "Jetray-Key" in headers else None
    return Message(
        delivery.subject,
        delivery.data,
        headers,
        key,
        meta.timestamp,
        meta.sequence.stream,
        meta.num_delivered,
        "Jetray-Replay" in headers,
    )
