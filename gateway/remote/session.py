"""One source's connection to another server.

The connection is made when it is needed, and dropped on any fault or change of configuration.
"""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import MsgspecError, Struct
from nats.errors import Error as NatsError

from jetray.gateway.auth.config import RemoteServer
from jetray.gateway.remote.client import REQUEST_TIMEOUT_S, RawClient, RemoteError
from jetray.gateway.remote.reader import ConsumerOutOfSync, RemoteReader
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError
from jetray.wire.sources import EndSource, SourceEnded, SourceFetch, SourceRefused

RECONNECT_S = 1.0

_BAD_ANSWERS = (ApiError, MsgspecError, KeyError, TypeError, ValueError)  # of an unexpected shape
_FAULTS = (RemoteError, NatsError, OSError, TimeoutError, *_BAD_ANSWERS)


class RemoteSession:
    """Connects to the other server, and turns the reader's results and faults into answers."""

    def __init__(self, name: str, stream: str, send: Callable[[Struct], None]) -> None:
        self._name, self._stream, self._send = name, stream, send
        self._remote: RemoteServer | None = None
        self._reader: RemoteReader | None = None

    async def handle(self, request: SourceFetch | EndSource, remote: RemoteServer | None) -> None:
        """Answer one request. `remote` is the current configuration, or None if it was removed."""
        try:
            reader = await self._connected_reader(remote)
            if isinstance(request, EndSource):
                if await reader.remove_source(request) and request.key:
                    self._send(SourceEnded(request.key))
                return
            try:
                self._send(await reader.fetch(request))
            except ConsumerOutOfSync:
                await reader.close()
                self._send(SourceRefused(request.key, None))
        except _FAULTS as fault:
            if isinstance(request, SourceFetch):
                error = errors.STREAM_GENERAL(f"remote {self._name}: {str(fault) or 'timeout'}")
                self._send(SourceRefused(request.key, error.body))
            await self.disconnect()
            await asyncio.sleep(RECONNECT_S)

    async def disconnect(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and reader.client.is_connected:
            for close in (reader.close, reader.client.close):
                with suppress(*_FAULTS):
                    async with asyncio.timeout(RECONNECT_S):
                        await close()

    async def _connected_reader(self, remote: RemoteServer | None) -> RemoteReader:
        if remote is None:
            raise RemoteError("it is not among the account's remotes in the configuration")
        if remote != self._remote or not (self._reader and self._reader.client.is_connected):
            await self.disconnect()
        if self._reader is None:
            self._remote, self._reader = remote, RemoteReader(RawClient(), self._stream)
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                await self._reader.client.connect(list(remote.urls), **_options(remote))
        return self._reader


def _options(remote: RemoteServer) -> dict[str, Any]:
    async def ignore(error: Exception) -> None:
        """Ignore the error: it also fails a request, and reaches the stream's info that way."""

    tls = None
    if remote.ca_file or remote.cert_file:
        tls = ssl.create_default_context(cafile=remote.ca_file or None)
        if remote.cert_file:
            tls.load_cert_chain(remote.cert_file, remote.key_file)
    return {
        "name": "jetray source",
        "allow_reconnect": False,
        "max_reconnect_attempts": 1,
        "reconnect_time_wait": 0,
        "error_cb": ignore,
        "tls": tls,
        "token": remote.token or None,
        "user": remote.user or None,
        "password": remote.password or None,
        "user_credentials": remote.credentials_file or None,
    }
