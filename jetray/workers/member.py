"""One member of a group: receives leases, and has each one's messages handled in turn.

A plain consumer is served in the same way, with each message as a lease of its own.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import NoReturn

import nats.errors

from jetray.protocol.api.commit_api import decode_state
from jetray.workers.gate import HandlerGate
from jetray.workers.group_client import GroupClient, GroupConfig, connect
from jetray.workers.handler import HandlerRunner, Redact, set_up
from jetray.workers.leases.answers import AnswerSender
from jetray.workers.leases.batches import Batcher
from jetray.workers.leases.calls import HandlerCalls, OnError
from jetray.workers.leases.lease import Delivery, Lease, Outcome, read_delivery
from jetray.workers.message import Handler
from jetray.workers.puller import Puller
from jetray.workers.settings import Settings, WorkerError
from jetray.workers.watchdog_process import WatchdogProcess, WatchdogSettings, start_watchdog

GRACE_S = 5.0  # after its timeout, for a handler to end before its worker is replaced
SURPLUS_S = 1.0  # that a lease waits for a handler which was quick, before it is handed back

_log = logging.getLogger(__name__)


class GroupMember:
    """Pulls a consumer's messages, runs the handler on them, and answers for each."""

    def __init__(
        self,
        runner: HandlerRunner,
        group: GroupClient,
        config: GroupConfig,
        watchdog: WatchdogProcess,
        on_error: OnError = lambda error, during: None,
    ) -> None:
        settings = group.settings
        self._group = group
        self._in_group = config.is_group
        self._watchdog = watchdog
        self._adapts_run = config.has_state and settings.run is None and not settings.batch
        self._puller = Puller(group, config, self._run_length)
        self._gate = HandlerGate(self._puller.wake)
        self._calls = HandlerCalls(
            runner, group, config, watchdog, self._gate, self._spawn, GRACE_S
        )
        self._answers = AnswerSender(
            group, config, self._calls, lambda: self._stop.is_set(), self._stop_with, on_error
        )
        self._batcher = (
            Batcher(self._calls, settings, self._spawn, on_error) if settings.batch else None
        )
        self._slots = asyncio.Semaphore(settings.leases_per_worker)
        self._queued_s: dict[Lease, float] = {}  # since when each has waited for a slot
        self._names = map(str, count(1))
        self._latest: Lease | None = None  # a run comes in one piece, so only this one can grow
        self._work = asyncio.TaskGroup()
        self._stop = asyncio.Event()
        self._closed = False  # once set, deliveries are ignored, and so will be redelivered
        self._fatal: WorkerError | None = None
        self.stats = self._calls.stats

    @property
    def is_idle(self) -> bool:
        """Whether it holds no message, and is waiting for one."""
        return self._puller.is_idle

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set and the work in hand is finished.

        A handler that proves unusable, or a consumer that has become another kind, sets `stop`.
        The error is raised at the end.
        """
        self._stop = stop
        try:
            async with asyncio.TaskGroup() as background:
                tasks = [background.create_task(self._watchdog.watch())]
                if self._batcher:
                    tasks.append(background.create_task(self._batcher.run()))
                if self._adapts_run:
                    tasks.append(background.create_task(self._hand_back_surplus()))
                async with self._work:
                    await self._pull_until_stopped(background)
                for task in tasks:
                    task.cancel()
        except* WorkerError as errors:
            raise errors.exceptions[0] from None
        if self._fatal:
            raise self._fatal

    async def _pull_until_stopped(self, background: asyncio.TaskGroup) -> None:
        inbox = await self._group.client.subscribe_directly(self._puller.inbox, self._on_delivery)
        pulling = background.create_task(self._puller.run(lambda: self._gate.is_open))
        try:
            await self._stop.wait()
            pulling.cancel()
            with suppress(nats.errors.Error):
                await inbox.drain()  # type: ignore[no-untyped-call]
        finally:
            self._closed = True

    def _on_delivery(self, subject: str, reply: str, data: bytes, headers: dict[str, str]) -> None:
        if self._closed:
            return
        if not reply:
            self._puller.on_status(headers)
            return
        max_payload = self._group.client.max_payload
        delivery = read_delivery(subject, reply, data, headers, self._in_group, max_payload)
        if not self._in_group:
            if delivery.effects:
                self._spawn(self._answers.hand_back(delivery))
                self._stop_with(WorkerError("its consumer is now a group with state"))
                return
            headers = {}
        suspect = "Jetray-Suspect" in headers
        pulled_s = self._puller.on_delivery(suspect)
        first_seq = int(headers.get("Jetray-Lease") or delivery.consumer_seq)
        if first_seq != delivery.consumer_seq:
            self._add_to_run(first_seq, delivery)
            return
        text = headers.pop("Jetray-State", None) if delivery.effects else None
        value = None if text is None else decode_state(text)
        lease = Lease(next(self._names), first_seq, delivery, [delivery], pulled_s, suspect, value)
        self._latest = lease
        self._start(lease)

    def _add_to_run(self, first_seq: int, delivery: Delivery) -> None:
        """Add a later message to its lease, unless that has ended or has lost a message."""
        lease = self._latest
        follows = lease and (lease.first_seq, lease.last.consumer_seq + 1)
        if not lease or lease.ended or follows != (first_seq, delivery.consumer_seq):
            self._puller.on_finished(1)
            return
        lease.last = delivery
        lease.waiting.append(delivery)
        lease.held += 1
        if lease.held == 1:  # the others were finished before this one came
            self._start(lease)

    def _start(self, lease: Lease) -> None:
        self._calls.report(lease)
        self._work.create_task(self._serve(lease))

    async def _serve(self, lease: Lease) -> None:
        """Handle and answer a lease's messages, until they run out or the lease ends.

        The next message does not wait for an ack. It does wait for a commit, which may be refused.
        """
        answering: list[asyncio.Task[object]] = []

        def answer_soon(lease: Lease, outcome: Outcome) -> None:
            answering.append(self._spawn(self._answers.send(lease, outcome)))

        while answering or (lease.waiting and not lease.ended):
            if not lease.waiting or lease.ended:
                await answering.pop()
                continue
            self._queued_s[lease] = time.monotonic()
            async with self._slots:
                self._queued_s.pop(lease, None)
                outcome = await self._handle_next(lease, answer_soon)
            if not lease.last.effects and (lease.waiting or answering):
                answer_soon(lease, outcome)
            elif not answering or await answering.pop():
                await self._answers.send(lease, outcome)
                if lease.waiting and not lease.ended:
                    self._calls.report(lease)
        self._calls.report_end(lease)
        self._puller.on_finished(lease.held)
        lease.held = 0

    async def _handle_next(
        self, lease: Lease, answer_early: Callable[[Lease, Outcome], None]
    ) -> Outcome:
        """Handle the lease's next messages, and return what is left to answer."""
        if lease.ended:
            return Outcome([])
        await self._gate.enter(lease.suspect)
        try:
            if lease.suspect:
                text = "message %d is handled alone, since a worker that held it was lost"
                _log.warning(text, lease.last.message.sequence)
            if self._batcher:
                outcome = await self._batcher.add(lease)
            elif self._calls.may_start(lease) or await self._calls.confirm(lease):
                outcome = await self._calls.call_series(lease, answer_early)
            else:
                return Outcome([])
            if outcome.failure:
                lease.ended = True
            if lease.suspect:  # or the next suspect's crash could still be blamed on this one
                await self._answers.send(lease, outcome)
                return Outcome([])
            return outcome
        finally:
            self._gate.leave()

    def _run_length(self) -> int:
        if self._adapts_run:
            return self._calls.run_length.messages
        return (self._group.settings.run or 1) if self._in_group else 1

    async def _hand_back_surplus(self) -> NoReturn:
        """Give other workers the leases that were pulled for a quick handler which is now slow."""
        while True:
            await asyncio.sleep(SURPLUS_S / 2)
            now_s = time.monotonic()
            for lease, queued_s in self._queued_s.items():
                if now_s - queued_s > SURPLUS_S and not (lease.suspect or lease.ended):
                    lease.ended = True
                    self._calls.run_length.measure(now_s - queued_s)
                    self._spawn(self._answers.hand_back(lease.waiting[0]))

    def _spawn(self, work: Coroutine[None, None, object]) -> asyncio.Task[object]:
        return self._work.create_task(work)

    def _stop_with(self, error: WorkerError) -> None:
        self._fatal = error
        self._stop.set()


@asynccontextmanager
async def join(
    handler: Handler | str, settings: Settings, name: str, redact: Redact = str
) -> AsyncIterator[GroupMember]:
    """Make a member that is ready to run, with its handler, its connection and its watchdog.

    A handler that is given as `module:name` is imported here. It is torn down at the end.
    `redact` is applied to the text of its errors, before the server is told of them.
    """
    async with set_up(handler, settings, redact) as runner, connect(settings, name) as group:
        config = await group.config()
        watched = WatchdogSettings(
            *(settings.stream, settings.group, list(settings.servers), settings.login),
            *(name, config.lease_s, config.renew_s, config.is_group),
        )
        async with start_watchdog(watched) as watchdog:
            yield GroupMember(runner, group, config, watchdog)
