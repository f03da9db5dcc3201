"""Runs one real member of a group on the caller's event loop, until the group is drained.

A group is drained when nothing more can happen in it without a new message, an operator, or time
passing. The member's watchdog runs in the broker's thread, so leases outlast a blocked loop.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from msgspec import Struct

from jetray.protocol.api.group_api import GroupInfo
from jetray.testing.loop import LoopThread
from jetray.workers.group_client import GroupClient, GroupConfig, connect
from jetray.workers.handler import make_runner
from jetray.workers.member import GroupMember
from jetray.workers.message import Handler
from jetray.workers.settings import Settings, WorkerError
from jetray.workers.watchdog import Watchdog
from jetray.workers.watchdog_process import WatchdogProcess

POLL_S = 0.002
MEMBER = "drain"

_AT_WORK = "the handler is still at work"


@dataclass(frozen=True, kw_only=True)
class DrainResult:
    """How many deliveries ended in each way, and how many messages the group has left."""

    handled: int  # the handler returned
    rejected: int  # it raised `Reject`
    postponed: int  # it raised `Retry`
    errors: int  # it raised anything else, or its commit was refused
    left: int  # messages that are parked or put off, or wait behind such a one


class _Delivered(Struct, frozen=True):
    consumer_seq: int


class _Unstored(Struct, frozen=True):
    dead_letter_error: str = ""
    outputs_waiting: int = 0
    output_error: str = "their stream has yet to answer"


class _Progress(Struct, frozen=True):
    """The part of a consumer's info that changes with each delivery and each answer."""

    config: GroupConfig
    delivered: _Delivered
    num_pending: int
    num_ack_pending: int
    paused: bool = False
    jetray: _Unstored = _Unstored()


async def drain(
    thread: LoopThread,
    handler: Handler | str,
    settings: Settings,
    raise_errors: bool,
    timeout_s: float | None,
) -> DrainResult:
    """Do as `Broker.drain` says."""
    stop, errors = asyncio.Event(), list[BaseException]()

    def fail(error: BaseException) -> None:
        errors.append(error)
        stop.set()

    def on_error(error: BaseException, during: str) -> None:
        if raise_errors or not isinstance(error, Exception):  # such as pytest's own outcomes
            error.add_note(during)
            fail(error)

    async with connect(settings, MEMBER) as group, AsyncExitStack() as stack:
        config, why = await group.config(), "the handler's set-up has not ended"
        watchdog = await stack.enter_async_context(_watchdog(thread, settings, config, fail))
        member = None
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                runner = await stack.enter_async_context(make_runner(handler, settings, str, fail))
                member = GroupMember(runner, group, config, watchdog, on_error)
                await _serve(member, asyncio.create_task(_wait(thread, group, member)), stop)
        except TimeoutError:
            if not timeout.expired():
                raise
            if member:
                stats, why = member.stats, await _obstacle(group, await _progress(group))
                failed = stats.errors + stats.commits_refused + stats.postponed
                why = f"{why or _AT_WORK}; {stats.handled} were handled, and {failed} retried"
            name = f"{settings.stream}.{settings.group}"
            errors.append(TimeoutError(f"{name} is not drained after {timeout_s:g} s: {why}"))
        finally:
            await group.evict(MEMBER)  # or its last pull could still be given a message
        progress = await _progress(group)
    if errors:
        raise errors[0]
    assert member is not None
    await thread.idle()
    return DrainResult(
        handled=member.stats.handled,
        rejected=member.stats.rejected,
        postponed=member.stats.postponed,
        errors=member.stats.errors + member.stats.commits_refused,
        left=progress.num_pending + progress.num_ack_pending,
    )


async def _serve(member: GroupMember, drained: asyncio.Task[None], stop: asyncio.Event) -> None:
    """Run the member until `drained` ends or `stop` is set. Raises what either raises."""
    drained.add_done_callback(lambda _: stop.set())
    try:
        await member.run(stop)
    finally:
        drained.cancel()
        await asyncio.wait([drained])
    if not drained.cancelled():
        drained.result()


async def _wait(thread: LoopThread, group: GroupClient, member: GroupMember) -> None:
    """Return once two looks, with an idle broker between them, find the same and no work."""
    before = None
    while True:
        if not member.is_idle:
            before = None
            await asyncio.sleep(POLL_S)
            continue
        await thread.idle()
        progress = await _progress(group)
        if progress.paused:
            raise WorkerError("the consumer is paused: resume it, or advance the broker's clock")
        if await _obstacle(group, progress):
            before = None
        elif progress == before and member.is_idle:
            return
        else:
            before = progress


async def _progress(group: GroupClient) -> _Progress:
    return await group.call("$JS.API.CONSUMER.INFO", _Progress)


async def _obstacle(group: GroupClient, progress: _Progress) -> str:
    """Say what work the server still sees, or return an empty string."""
    unstored, deliverable = progress.jetray, progress.num_pending
    if unstored.dead_letter_error:
        return f"a dead letter cannot be stored: {unstored.dead_letter_error}"
    if unstored.outputs_waiting:
        return f"{unstored.outputs_waiting} outputs are not stored: {unstored.output_error}"
    if progress.config.is_group:
        info = await group.call("$JETRAY.GROUP.INFO", GroupInfo)
        if others := sum(each.leases for each in info.members if each.name != MEMBER):
            return f"{others} of its keys are leased to another member"
        if info.leased_keys:
            return _AT_WORK
        deliverable = info.ready_keys
    is_full = 0 < progress.config.max_ack_pending <= progress.num_ack_pending
    return _AT_WORK if deliverable and not is_full else ""


@asynccontextmanager
async def _watchdog(
    thread: LoopThread, settings: Settings, config: GroupConfig, fail: Callable[[Exception], None]
) -> AsyncIterator[WatchdogProcess]:
    """Renew the member's leases from the broker's thread. In place of a kill, call `fail`."""

    async def watch() -> None:
        with open(reading, "rb"):
            async with connect(settings, f"{MEMBER}-watchdog") as group:
                watchdog = Watchdog(group, reading, config.lease_s, config.renew_s, config.is_group)
                if reason := await watchdog.run(lambda: not ended.is_set()):
                    loop.call_soon_threadsafe(fail, WorkerError(reason))

    loop, (reading, writing), ended = asyncio.get_running_loop(), os.pipe(), threading.Event()
    watching = asyncio.wrap_future(thread.submit(watch()))
    try:
        with suppress(BrokenPipeError), open(writing, "wb") as reports:
            yield WatchdogProcess(reports, asyncio.StreamReader())
    finally:
        ended.set()  # a process that the handler has forked keeps the pipe open
        await watching
