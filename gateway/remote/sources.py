"""Answers, as its origin would, the sources and mirrors whose origin is on another server.

Each has a connection of its own, which lasts as long as it keeps asking.
"""

import asyncio
import importlib
from collections.abc import Callable
from functools import partial

from msgspec import Struct, msgpack

from jetray.gateway.auth.config import RemoteServer
from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import ForwardToStream
from jetray.wire.sources import EndSource, SourceFetch, decode_source_wire

IDLE_S = 5.0  # without a question, before a connection is closed

_Key = tuple[Address, str]  # the copier, and its holder's name


class _LatestRequest:
    def __init__(self, envelope: SourceFetch | EndSource) -> None:
        self.envelope = envelope  # only the newest matters
        self.unread = asyncio.Event()


class RemoteSources:
    def __init__(
        self,
        address: Address,
        transport: Transport,
        find: Callable[[str, str], RemoteServer | None],
    ) -> None:
        """`find` takes an account and a remote's name."""
        self._address = address
        self._transport = transport
        self._find_remote = find
        self._requests: dict[_Key, _LatestRequest] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def on_request(self, sender: Address, forward: ForwardToStream) -> None:
        envelope = decode_source_wire(forward.data)
        assert isinstance(envelope, SourceFetch | EndSource)
        key = sender, envelope.consumer.name
        if key not in self._requests:
            self._requests[key] = _LatestRequest(envelope)
            task = asyncio.create_task(self._run(key, forward))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._requests[key].envelope = envelope
        self._requests[key].unread.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, key: _Key, origin: ForwardToStream) -> None:
        # The client library takes 0.3 s and 15 MB to load, and few gateways ever need it.
        await asyncio.to_thread(importlib.import_module, "jetray.gateway.remote.session")
        from jetray.gateway.remote.session import RemoteSession

        inbox = self._requests[key]
        session = RemoteSession(origin.remote, origin.stream, partial(self._send, key[0]))
        try:
            while True:
                try:
                    async with asyncio.timeout(IDLE_S):
                        await inbox.unread.wait()
                except TimeoutError:
                    return
                inbox.unread.clear()
                await session.handle(
                    inbox.envelope, self._find_remote(origin.account, origin.remote)
                )
        finally:
            del self._requests[key]
            await session.disconnect()

    def _send(self, copier: Address, message: Struct) -> None:
        self._transport.send(
            Envelope(copier, self._address, Channel.MACHINE, msgpack.encode(message))
        )
