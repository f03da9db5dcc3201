"""The stream S on `s.>`, and connections to it that are direct or go through a proxy."""

import nats

from jetray.client import Event, Stream
from tests.cluster import Cluster


def events(*texts, order=1):
    """Events of one order, each named as its data."""
    return [Event(f"s.{order}.{text}", text.encode()) for text in texts]


def numbered(count, start=0):
    return [Event(f"s.{n % 7}.x", b"%d" % n) for n in range(start, start + count)]


class Rig:
    def __init__(self, broker, proxy):
        self.broker, self.proxy = broker, proxy
        self.is_jetray = isinstance(broker, Cluster)
        self._clients = []

    async def __aenter__(self):
        self.client = await self.connect(self.broker.urls[0])
        self.js = self.client.jetstream(timeout=30)
        return self

    async def __aexit__(self, *_):
        self.proxy.is_reading.set()
        for info in await self.js.streams_info():
            await self.js.delete_stream(info.config.name)
        for client in self._clients:
            await client.close()

    async def connect(self, url, user="all"):
        async def ignore(error):
            pass

        options = {"reconnect_time_wait": 0.005, "max_reconnect_attempts": -1, "error_cb": ignore}
        self._clients.append(await nats.connect(url, user=user, password=user, **options))
        return self._clients[-1]

    async def create(self, name="S", storage="memory", **config):
        """Creates a stream, and returns it on a direct connection."""
        config = {"subjects": ["s.>"], "allow_atomic": True, "allow_batched": True, **config}
        await self.js.add_stream(name=name, storage=storage, **config)
        return Stream(self.client, name)

    async def proxied(self, **options):
        self.proxied_client = await self.connect(self.proxy.url)
        return Stream(self.proxied_client, "S", **options)

    async def limited(self):
        """S for a user who may neither publish to `s.secret.>` nor use consumers."""
        return Stream(await self.connect(self.broker.urls[0], "limited"), "S")

    async def stored(self):
        return [event.data.decode() async for event in Stream(self.client, "S").read()]

    async def state(self):
        return (await self.js.stream_info("S")).state
