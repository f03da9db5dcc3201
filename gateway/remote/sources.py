"""Serves the sources and mirrors whose origin stream is on another NATS server.

The gateway answers their fetches as a local origin would. Each source has a connection of its own,
which lasts as long as the source keeps fetching.
"""

import asyncio
import importlib
from dataclasses import dataclass
from functools import partial

from msgspec import Struct, msgpack

from jetray.gateway.auth.live import LiveAuth
from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import ForwardToStream
from jetray.wire.sources import EndSource, SourceFetch, decode_source_wire

IDLE_S = 5.0  # without a request, before a connection is closed

_Key = tuple[Address, str]  # the fetching replica, and the name of its consumer on the origin


@dataclass
class _LatestRequest:
    """The newest request of one source. An older one that is still unhandled is replaced."""

    request: SourceFetch | EndSource
    unread: asyncio.Event


class RemoteSources:
    """Runs one task, with one `RemoteSession`, for each source that is fetching."""

    def __init__(self, address: Address, transport: Transport, auth: LiveAuth) -> None:
        self._address, self._transport, self._auth = address, transport, auth
        self._requests: dict[_Key, _LatestRequest] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def on_request(self, sender: Address, forward: ForwardToStream) -> None:
        request = decode_source_wire(forward.data)
        assert isinstance(request, SourceFetch | EndSource)
        key = sender, request.consumer.name
        if key not in self._requests:
            self._requests[key] = _LatestRequest(request, asyncio.Event())
            task = asyncio.create_task(self._run(key, forward))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._requests[key].request = request
        self._requests[key].unread.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, key: _Key, origin: ForwardToStream) -> None:
        # The client library takes 0.3 s and 15 MB to load, and few gateways ever need it.
        await asyncio.to_thread(importlib.import_module, "jetray.gateway.remote.session")
        from jetray.gateway.remote.session import RemoteSession

        latest = self._requests[key]
        session = RemoteSession(origin.remote, origin.stream, partial(self._send, key[0]))
        try:
            while True:
                try:
                    async with asyncio.timeout(IDLE_S):
                        await latest.unread.wait()
                except TimeoutError:
                    return
                latest.unread.clear()
                remotes = self._auth.users.account(origin.account).remotes
                await session.handle(latest.request, remotes.get(origin.remote))
        finally:
            del self._requests[key]
            await session.disconnect()

    def _send(self, to: Address, message: Struct) -> None:
        self._transport.send(Envelope(to, self._address, Channel.MACHINE, msgpack.encode(message)))
