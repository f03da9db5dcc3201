"""One source's connection to another server: made when it is needed, and dropped on any fault."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import MsgspecError, Struct
from nats.errors import Error as NatsError

from jetray.gateway.access import Remote
from jetray.gateway.remote_client import REQUEST_S, RawClient, RemoteError
from jetray.gateway.remote_reader import Disrupted, RemoteReader
from jetray.protocol import errors
from jetray.protocol.errors import ApiError
from jetray.stream.copy_letters import CopyAsk, CopyEnd, CopyEnded, CopyRefused

RECONNECT_S = 1.0

# The last five are what an answer of an unexpected shape raises.
_FAULTS = (
    RemoteError,
    NatsError,
    OSError,
    TimeoutError,
    ApiError,
    MsgspecError,
    KeyError,
    TypeError,
    ValueError,
)


class RemoteSession:
    def __init__(self, name: str, stream: str, send: Callable[[Struct], None]) -> None:
        self._name = name
        self._stream = stream
        self._send = send
        self._remote: Remote | None = None
        self._reader: RemoteReader | None = None

    async def serve(self, letter: CopyAsk | CopyEnd, remote: Remote | None) -> None:
        """`remote` is what the configuration says of it just now."""
        try:
            reader = await self._connected(remote)
            if isinstance(letter, CopyEnd):
                if await reader.end(letter) and letter.key:
                    self._send(CopyEnded(letter.key))
                return
            try:
                self._send(await reader.answer(letter))
            except Disrupted:
                await reader.close()
                self._send(CopyRefused(letter.key, None))
        except _FAULTS as fault:
            if isinstance(letter, CopyAsk):
                error = errors.STREAM_GENERAL(f"remote {self._name}: {str(fault) or 'timeout'}")
                self._send(CopyRefused(letter.key, error.body))
            await self.hang_up()
            await asyncio.sleep(RECONNECT_S)

    async def hang_up(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and reader.client.is_connected:
            with suppress(*_FAULTS):
                async with asyncio.timeout(RECONNECT_S):
                    await reader.close()
            with suppress(*_FAULTS):
                async with asyncio.timeout(RECONNECT_S):
                    await reader.client.close()

    async def _connected(self, remote: Remote | None) -> RemoteReader:
        if remote is None:
            raise RemoteError("it is not among the account's remotes in the configuration")
        if remote != self._remote or not (self._reader and self._reader.client.is_connected):
            await self.hang_up()
        if self._reader is None:
            self._remote, self._reader = remote, RemoteReader(RawClient(), self._stream)
            async with asyncio.timeout(REQUEST_S):
                await self._reader.client.connect(list(remote.urls), **_options(remote))
        return self._reader


def _options(remote: Remote) -> dict[str, Any]:
    async def unlogged(error: Exception) -> None:
        """Each fault also ends a call, and reaches stream info from there."""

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
        "error_cb": unlogged,
        "tls": tls,
        "token": remote.token or None,
        "user": remote.user or None,
        "password": remote.password or None,
        "user_credentials": remote.credentials_file or None,
    }
