"""A running broker as tests see it: the same for jetray and for nats-server."""

import json
from contextlib import AsyncExitStack

import nats

from tests.support import schemas
from tests.support.raw import RawClient


class CheckedClient(nats.NATS):
    """nats-py, with each API reply held to NATS's JSON schemas."""

    async def request(self, subject, *arguments, **options):
        reply = await super().request(subject, *arguments, **options)
        if subject.startswith("$JS.API.") and reply.data.startswith(b'{"type":"io.nats.'):
            schemas.check(json.loads(reply.data))
        return reply


class Server:
    """Hands out clients, and closes them on exit. `broker` is whatever runs the nodes."""

    def __init__(self, broker, *, is_jetray):
        self.broker = broker
        self.is_jetray = is_jetray
        self._clients = AsyncExitStack()

    @property
    def ports(self):
        return list(self.broker.ports)

    @property
    def port(self):
        return self.ports[0]

    @property
    def urls(self):
        return [f"nats://127.0.0.1:{port}" for port in self.ports]

    @property
    def url(self):
        return self.urls[0]

    async def connect(self, node=0, **options):
        """A nats-py client."""
        client = CheckedClient() if self.is_jetray else nats.NATS()
        await client.connect(self.urls[node], **options)
        self._clients.push_async_callback(client.close)
        return client

    async def raw(self, node=0, **options):
        """A `RawClient`; `options` are those of `RawClient.open`."""
        client = await RawClient.open(self.ports[node], **options)
        client.checks_schemas = self.is_jetray
        self._clients.push_async_callback(client.close)
        return client

    async def delete_streams(self):
        client = await self.raw()
        for name in (await client.api("STREAM.NAMES"))["streams"] or []:
            await client.api(f"STREAM.DELETE.{name}")

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._clients.aclose()
