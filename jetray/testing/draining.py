"""Runs one real member of a group on the caller's event loop, until the group is drained.

A group is drained when nothing more can happen in it without a new message, an operator, or time
passing. The member's watchdog runs in the broker's thread, so leases outlast a blocked loop.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from msgspec import Struct

from jetray.protocol.api.group_api import GroupInfo, KeysPage
from jetray.protocol.api.state_api import OutboxInfo
from jetray.testing.loop import LoopThread
from jetray.workers.group_client import GroupClient, GroupConfig, connect
from jetray.workers.handler import set_up
from jetray.workers.member import GroupMember
from jetray.workers.message import Handler, Message
from jetray.workers.settings import Settings, WorkerError
from jetray.workers.watchdog import Watchdog
from jetray.workers.watchdog_process import WatchdogProcess

POLL_S = 0.002
MEMBER = "drain"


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


class _Progress(Struct, frozen=True):
    """The part of a consumer's info that changes with each delivery and each answer."""

    config: GroupConfig
    delivered: _Delivered
    num_pending: int
    num_ack_pending: int
    paused: bool = False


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

    def on_error(message: Message, error: BaseException) -> None:
        if raise_errors or not isinstance(error, Exception):  # such as pytest's own outcomes
            error.add_note(f"while handling message {message.sequence} on {message.subject!r}")
            fail(error)

    async with set_up(handler, settings) as runner, connect(settings, MEMBER) as group:
        config = await group.config()
        async with _watchdog(thread, settings, config, fail) as watchdog:
            member = GroupMember(runner, group, config, watchdog, on_error)
            watch = _DrainWatch(thread, group, member)
            try:
                async with asyncio.timeout(timeout_s) as timeout:
                    await _serve(member, watch, stop)
            except TimeoutError:
                if not timeout.expired():
                    raise
                name = f"{settings.stream}.{settings.group}"
                why = f"{name} is not drained after {timeout_s:g} s: {watch.obstacle}"
                errors.append(TimeoutError(why))
            finally:
                await group.evict(MEMBER)  # or its last pull could still be given a message
        if errors:
            raise errors[0]
        progress = await watch.progress()
    await thread.idle()
    stats = member.stats
    return DrainResult(
        handled=stats.handled,
        rejected=stats.rejected,
        postponed=stats.postponed,
        errors=stats.errors + stats.commits_refused,
        left=progress.num_pending + progress.num_ack_pending,
    )


class _DrainWatch:
    """Tells when a group is drained, and until then what stands in the way."""

    def __init__(self, thread: LoopThread, group: GroupClient, member: GroupMember) -> None:
        self.obstacle = "the handler has not returned"
        self._thread = thread
        self._group = group
        self._member = member

    async def progress(self) -> _Progress:
        return await self._group.call("$JS.API.CONSUMER.INFO", _Progress)

    async def wait(self) -> None:
        """Return once two looks, with an idle broker between them, find the same and no work."""
        before = None
        while True:
            now = None
            if self._member.is_idle:
                await self._thread.idle()
                now = await self.progress()
                obstacle = await self._find_obstacle(now)
                if not obstacle and now == before and self._member.is_idle:
                    return
                self.obstacle = obstacle or self._activity()
                now = None if obstacle else now
            else:
                self.obstacle = self._activity()
                await asyncio.sleep(POLL_S)
            before = now

    def _activity(self) -> str:
        stats = self._member.stats
        failures = stats.errors + stats.commits_refused + stats.postponed
        return f"the handler is still at work, with {stats.handled} handled and {failures} retried"

    async def _find_obstacle(self, progress: _Progress) -> str:
        if progress.paused:
            raise WorkerError("the consumer is paused: resume it, or advance the broker's clock")
        has_room = not 0 < progress.config.max_ack_pending <= progress.num_ack_pending
        if not progress.config.is_group:
            return "it has messages to deliver" if has_room and progress.num_pending else ""
        info = await self._group.call("$JETRAY.GROUP.INFO", GroupInfo)
        if info.leased_keys:
            others = sum(each.leases for each in info.members if each.name != MEMBER)
            return (
                f"{others} of its keys are leased to another member" if others else self._activity()
            )
        if info.ready_keys and has_room:
            return "it has messages to deliver"
        if info.outputs:
            outbox = await self._group.call("$JETRAY.GROUP.OUTBOX.INFO", OutboxInfo)
            reasons = "; ".join(f"{each.stream}: {each.reason}" for each in outbox.targets)
            return f"{info.outputs} of its outputs are not stored ({reasons})"
        if info.delayed_keys:
            for key in (await self._group.call("$JETRAY.GROUP.KEYS", KeysPage)).keys:
                if key.state == "dead_letter":
                    return f"the dead letter of message {key.sequence} waits: {key.reason}"
        return ""


async def _serve(member: GroupMember, watch: _DrainWatch, stop: asyncio.Event) -> None:
    """Run the member until the group is drained or `stop` is set. Raises what either raises."""
    watching = asyncio.create_task(watch.wait())
    watching.add_done_callback(lambda _: stop.set())
    try:
        await member.run(stop)
    finally:
        watching.cancel()
        await asyncio.wait([watching])
    if not watching.cancelled():
        watching.result()


@asynccontextmanager
async def _watchdog(
    thread: LoopThread, settings: Settings, config: GroupConfig, fail: Callable[[Exception], None]
) -> AsyncIterator[WatchdogProcess]:
    """Renew the member's leases from the broker's thread. In place of a kill, call `fail`."""

    async def watch() -> None:
        with open(reading, "rb"):
            async with connect(settings, f"{MEMBER}-watchdog") as group:
                watchdog = Watchdog(group, reading, config.lease_s, config.renew_s, config.is_group)
                if reason := await watchdog.run(lambda: True):
                    loop.call_soon_threadsafe(fail, WorkerError(reason))

    loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
    watching = asyncio.wrap_future(thread.submit(watch()))
    try:
        with suppress(BrokenPipeError), open(writing, "wb") as reports:
            yield WatchdogProcess(reports, asyncio.StreamReader())
    finally:
        await watching  # which the closing of the pipe ends
