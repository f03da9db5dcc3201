"""Gathers messages into lists, for a handler that takes a batch.

A batch has at most one message of each lease, and so of each key. No message in it depends on
another, so any of them can fail without changing a key's order or a value that another has read.
"""

import asyncio
import logging
import time
from collections import deque
from typing import NoReturn

from msgspec import Struct

from jetray.terminal import plain
from jetray.workers.effects import NoState
from jetray.workers.gate import wait_at_most
from jetray.workers.handler import UnusableHandler, being_cancelled, describe
from jetray.workers.leases.calls import HandlerCalls, OnError, Spawn
from jetray.workers.leases.lease import Lease, Outcome
from jetray.workers.message import Reject, Retry
from jetray.workers.settings import Settings

_OF_THE_WHOLE_BATCH = (Retry, NoState, UnusableHandler)  # no one message is their cause

_log = logging.getLogger(__name__)


class _Entry(Struct):
    lease: Lease
    due_s: float  # by when its batch starts, if the handler is free
    outcome: asyncio.Future[Outcome]


class Batcher:
    """Starts a batch when the handler is free, and the batch is full or has waited long enough."""

    def __init__(
        self, calls: HandlerCalls, settings: Settings, spawn: Spawn, on_error: OnError
    ) -> None:
        self._calls = calls
        self._size = settings.batch
        self._wait_s = settings.batch_wait_s
        self._spawn = spawn
        self._on_error = on_error
        self._slots = asyncio.Semaphore(settings.calls_per_worker)
        self._queue: deque[_Entry] = deque()  # bounded by what the member pulls
        self._changed = asyncio.Event()

    def add(self, lease: Lease) -> asyncio.Future[Outcome]:
        """Queue a lease's next message. A suspect does not wait, since nothing may join it."""
        due_s = 0.0 if lease.suspect else time.monotonic() + self._wait_s
        entry = _Entry(lease, due_s, asyncio.get_running_loop().create_future())
        self._queue.append(entry)
        if len(self._queue) in (1, self._size):
            self._changed.set()
        return entry.outcome

    async def run(self) -> NoReturn:
        queue = self._queue
        while True:
            await self._slots.acquire()
            while not queue or (len(queue) < self._size and time.monotonic() < queue[0].due_s):
                self._changed.clear()
                if queue:
                    await wait_at_most(self._changed, queue[0].due_s - time.monotonic())
                else:
                    await self._changed.wait()
            batch = [queue.popleft() for _ in range(min(len(queue), self._size))]
            self._spawn(self._handle(batch)).add_done_callback(lambda _: self._slots.release())

    async def _handle(self, batch: list[_Entry], is_part: bool = False) -> None:
        """Call the handler. If it raises, call it on each half, until a bad message is alone."""
        if not (batch := await self._still_leased(batch)):
            return
        try:
            result = await self._calls.call_batch([entry.lease for entry in batch])
            errors = _errors_in(result, len(batch))
        except BaseException as error:
            if being_cancelled() or isinstance(error, GeneratorExit):
                raise
            errors = [error] * len(batch)
            if len(batch) > 1 and not isinstance(error, _OF_THE_WHOLE_BATCH):
                errors = []
                if not isinstance(error, Reject):
                    self._on_error(error, f"while handling a batch of {len(batch)} messages")
                if not is_part:
                    text = "a batch of %d failed, so its halves are tried apart: %s"
                    _log.warning(text, len(batch), plain(describe(error, self._calls.redact)))
        if errors:
            for entry, failure in zip(batch, errors, strict=True):
                _finish(entry, failure)
        else:
            for entry in batch:
                entry.lease.waiting[0].renew_effects()
            await self._handle(batch[: len(batch) // 2], is_part=True)
            await self._handle(batch[len(batch) // 2 :], is_part=True)

    async def _still_leased(self, batch: list[_Entry]) -> list[_Entry]:
        if doubtful := [entry for entry in batch if not self._calls.may_start(entry.lease)]:
            await asyncio.gather(*(self._calls.confirm(entry.lease) for entry in doubtful))
            for entry in doubtful:
                if entry.lease.ended and not entry.outcome.done():
                    entry.outcome.set_result(Outcome([]))
        return [entry for entry in batch if not entry.outcome.done()]


def _errors_in(result: object, count: int) -> list[BaseException | None]:
    """Return each message's failure or None, from what the handler returned for `count` of them."""
    if isinstance(result, BaseException):
        raise result
    if not isinstance(result, list | tuple):
        return [None] * count
    errors = [item if isinstance(item, BaseException) else None for item in result]
    if len(errors) == count:
        return errors
    if any(error is not None for error in errors):
        raise UnusableHandler(
            f"the handler returned a list of {len(errors)} for a batch of {count}, "
            "so the exceptions in it cannot be matched to their messages"
        )
    return [None] * count


def _finish(entry: _Entry, error: BaseException | None) -> None:
    delivery = entry.lease.waiting.pop(0)
    if error is None and delivery.effects:
        entry.lease.value = delivery.effects.value
    if not entry.outcome.done():
        outcome = Outcome([delivery]) if error is None else Outcome([], (delivery, error))
        entry.outcome.set_result(outcome)
