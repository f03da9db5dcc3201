"""Real members and a real supervisor on the in-process cluster, with tasks in place of actors."""

import asyncio
from contextlib import asynccontextmanager

from msgspec import json

from jetray.workers import Settings, group
from jetray.workers.member import Member
from jetray.workers.supervisor import Ending, Supervisor


class TaskWorker:
    def __init__(self, handler, settings, name):
        self.started = False
        self._stop = asyncio.Event()
        self.task = asyncio.create_task(self._serve(handler, settings, name))

    def stop(self):
        self._stop.set()

    async def ended(self):
        await asyncio.wait([self.task])
        return Ending(True, "killed" if self.task.cancelled() else self.task.exception())

    async def _serve(self, handler, settings, name):
        async with group.connect(settings, name) as connected:
            member = Member(handler, connected, await connected.terms(), settings, name)
            self.started = True
            await member.run(self._stop)


class Rig:
    def __init__(self, server, client):
        self.server = server
        self.client = client
        self.js = client.jetstream()
        self.workers = []

    @classmethod
    async def create(cls, server, **config):
        rig = cls(server, await server.connect())
        await rig.js.add_stream(name="S", subjects=["s.*"])
        await rig.js.add_stream(name="DEAD", subjects=["dead"])
        metadata = {"jetray.group.key": "tokens:2", "jetray.dead_letter": "dead"}
        await rig.js.add_consumer("S", durable_name="G", metadata=metadata, **config)
        return rig

    @property
    def alive(self):
        return [worker for worker in self.workers if not worker.task.done()]

    async def publish(self, keys, count=1):
        for number in range(count):
            for key in keys:
                await self.js.publish(f"s.{key}", json.encode(number))

    async def is_drained(self):
        info = await self.js.consumer_info("S", "G")
        return info.ack_floor.stream_seq == (await self.js.stream_info("S")).state.last_seq

    @asynccontextmanager
    async def pool(self, handler, **fields):
        defaults = {"stream": "S", "group": "G", "servers": self.server.urls, "retry_s": 0}
        settings, stop = Settings(**(defaults | fields)), asyncio.Event()

        def launch(name):
            self.workers.append(TaskWorker(handler, settings, name))
            return self.workers[-1]

        async with group.connect(settings, "pool") as connected:
            running = asyncio.create_task(Supervisor(connected, settings, launch).run(stop))
            try:
                yield stop, running
            finally:
                stop.set()
                await running
