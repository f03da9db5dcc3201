"""Real members and a real supervisor on the in-process cluster. Tasks or processes replace Ray."""

import asyncio
import os
import sys
from base64 import b64decode
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import psutil
from msgspec import json

from jetray.workers import Settings, group_client
from jetray.workers.handler import UnusableHandler, set_up
from jetray.workers.member import GroupMember
from jetray.workers.pools.supervisor import PoolSupervisor, WorkerExit
from jetray.workers.watchdog import Watchdog
from jetray.workers.watchdog_process import WatchdogProcess
from tests.support.waiting import eventually


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class TaskWorker:
    """Its watchdog is a task too, which cancels it in place of a kill."""

    waiting_for = None

    def __init__(self, handler, settings, name):
        self.started = False
        self._stop = asyncio.Event()
        self.task = asyncio.create_task(self._serve(handler, settings, name))

    def stop(self):
        self._stop.set()

    async def ended(self):
        await asyncio.wait([self.task])
        error = "killed" if self.task.cancelled() else self.task.exception()
        return WorkerExit(True, error, fatal=isinstance(error, UnusableHandler))

    async def _serve(self, handler, settings, name):
        reading, writing = os.pipe()
        with open(reading, "rb"), open(writing, "wb") as reports:
            async with (
                set_up(handler, settings) as runner,
                group_client.connect(settings, name) as connected,
            ):
                group_config = await connected.config()
                times_s = group_config.lease_s, group_config.renew_s
                watchdog = Watchdog(connected, reading, *times_s, group_config.is_group)
                watching = asyncio.create_task(watchdog.run(lambda: True))
                watching.add_done_callback(lambda _: watching.cancelled() or self.task.cancel())
                link = WatchdogProcess(reports, asyncio.StreamReader())
                self.started = True
                try:
                    member = GroupMember(runner, connected, group_config, link)
                    self.stats = member.stats
                    await member.run(self._stop)
                finally:
                    watching.cancel()
                    await asyncio.wait([watching])


class ProcessWorker:
    """`tests/workers/process.py`, with its real watchdog. `handler` names one of its functions."""

    started = True
    waiting_for = None

    def __init__(self, handler, settings, name):
        self.process = None
        self._stop = asyncio.Event()
        self.task = asyncio.create_task(self._serve(handler, json.encode(settings), name))

    def stop(self):
        self._stop.set()

    async def ended(self):
        return WorkerExit(True, f"exit code {await self.task}")

    async def _serve(self, *arguments):
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.workers.process", *arguments),
            cwd=Path(__file__).parents[2],
            stdin=asyncio.subprocess.PIPE,
        )
        stopping = asyncio.create_task(self._stop.wait())
        stopping.add_done_callback(lambda _: self.process.stdin.close())
        try:
            return await self.process.wait()
        finally:
            stopping.cancel()


class Rig:
    def __init__(self, server, client):
        self.server = server
        self.client = client
        self.js = client.jetstream()
        self.workers = []

    @classmethod
    async def create(cls, server, kind="group", replicas=None, **config):
        """`kind` is `group`, `state` for a group with state, or `plain` for a plain consumer."""
        rig = cls(server, await server.connect())
        await rig.js.add_stream(name="S", subjects=["s", "s.*"], num_replicas=replicas)
        await rig.js.add_stream(name="DEAD", subjects=["dead"])
        metadata = {"jetray.dead_letter": "dead"}
        if kind != "plain":
            metadata["jetray.group.key"] = "tokens:2"
        if kind == "state":
            metadata["jetray.group.state"] = "true"
            await rig.js.add_stream(name="OUT", subjects=["totals.*"], num_replicas=replicas)
        await rig.js.add_consumer("S", durable_name="G", metadata=metadata, **config)
        return rig

    @property
    def alive(self):
        return [worker for worker in self.workers if not worker.task.done()]

    async def publish(self, keys, count=1):
        for number in range(count):
            for key in keys:
                await self.js.publish(f"s.{key}", json.encode(number))

    async def ask(self, call, **fields):
        reply = await self.client.request(f"$JETRAY.GROUP.{call}.S.G", json.encode(fields), 15)
        return json.decode(reply.data)

    async def values(self):
        page = await self.ask("STATE.LIST")
        return {each["key"]: b64decode(each["value"]) for each in page["values"]}

    async def stored(self, stream):
        last = (await self.js.stream_info(stream)).state.last_seq
        return await asyncio.gather(*(self.js.get_msg(stream, n + 1) for n in range(last)))

    async def outputs(self):
        """Each key's outputs, once the outbox is empty."""

        async def is_empty():
            return not (await self.ask("INFO"))["outputs"]

        await eventually(is_empty)
        by_key = {}
        for each in await self.stored("OUT"):
            by_key.setdefault(each.subject.partition(".")[2], []).append(each.data or b"")
        return by_key

    async def is_drained(self):
        info = await self.js.consumer_info("S", "G")
        return info.ack_floor.stream_seq == (await self.js.stream_info("S")).state.last_seq

    @asynccontextmanager
    async def pool(self, handler, first=(), **fields):
        """`first` has settings for the first worker alone."""
        defaults = {"stream": "S", "group": "G", "servers": self.server.urls, "retry_s": 0}
        settings, stop = Settings(**(defaults | fields)), asyncio.Event()

        def launch(name):
            kind = ProcessWorker if isinstance(handler, str) else TaskWorker
            own = settings if self.workers else replace(settings, **dict(first))
            self.workers.append(kind(handler, own, name))
            return self.workers[-1]

        async with group_client.connect(settings, "pool") as connected:
            running = asyncio.create_task(PoolSupervisor(connected, launch).run(stop))
            try:
                yield stop, running
            finally:
                stop.set()
                await running
