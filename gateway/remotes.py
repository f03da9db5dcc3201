"""Answers, as its origin would, the sources and mirrors whose origin is on another server.

Each has a connection of its own, which lasts as long as it keeps asking.
"""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import MsgspecError, Struct, msgpack
from nats.errors import Error as NatsError

from jetray.gateway.access import Remote
from jetray.gateway.remote_reader import (
    REQUEST_S,
    Disrupted,
    RawClient,
    RemoteError,
    RemoteReader,
    call,
)
from jetray.protocol import errors
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import Forward
from jetray.stream.copy_letters import CopyAsk, CopyEnd, CopyRefused, decode_copy_letter

IDLE_S = 5.0  # without a question, before a connection is closed
RECONNECT_S = 1.0

# The last three are what an answer of an unexpected shape raises.
_FAULTS = (
    RemoteError,
    NatsError,
    OSError,
    TimeoutError,
    MsgspecError,
    KeyError,
    TypeError,
    ValueError,
)

_Key = tuple[Address, str]  # the copier, and its holder's name


class _Session:
    def __init__(self) -> None:
        self.letter: CopyAsk | CopyEnd | None = None  # only the newest matters
        self.asked = asyncio.Event()
        self.remote: Remote | None = None
        self.reader: RemoteReader | None = None


class Remotes:
    def __init__(
        self, address: Address, post: Post, find: Callable[[str, str], Remote | None]
    ) -> None:
        """`find` takes an account and a remote's name."""
        self._address = address
        self._post = post
        self._find = find
        self._sessions: dict[_Key, tuple[_Session, asyncio.Task[None]]] = {}

    def take(self, sender: Address, forward: Forward) -> None:
        letter = decode_copy_letter(forward.data)
        assert isinstance(letter, CopyAsk | CopyEnd)
        key = sender, letter.holder.name
        if key not in self._sessions:
            session = _Session()
            self._sessions[key] = session, asyncio.create_task(self._run(key, session, forward))
        session = self._sessions[key][0]
        session.letter = letter
        session.asked.set()

    async def close(self) -> None:
        tasks = [task for _, task in self._sessions.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, key: _Key, session: _Session, origin: Forward) -> None:
        try:
            while True:
                try:
                    async with asyncio.timeout(IDLE_S):
                        await session.asked.wait()
                except TimeoutError:
                    return
                session.asked.clear()
                await self._serve(key[0], session, origin)
        finally:
            del self._sessions[key]
            await _hang_up(session)

    async def _serve(self, copier: Address, session: _Session, origin: Forward) -> None:
        letter = session.letter
        assert letter is not None
        try:
            reader = await self._reader(session, origin)
            if isinstance(letter, CopyEnd):
                await reader.close()
                await call(reader.client, f"CONSUMER.DELETE.{origin.stream}.{letter.holder.name}")
                return
            try:
                self._send(copier, await reader.answer(letter))
            except Disrupted:
                await reader.close()
                self._send(copier, CopyRefused(letter.key, None))
        except _FAULTS as fault:
            if isinstance(letter, CopyAsk):
                error = errors.STREAM_GENERAL(f"remote {origin.remote}: {str(fault) or 'timeout'}")
                self._send(copier, CopyRefused(letter.key, error.body))
            await _hang_up(session)
            await asyncio.sleep(RECONNECT_S)

    async def _reader(self, session: _Session, origin: Forward) -> RemoteReader:
        remote = self._find(origin.account, origin.remote)
        if remote is None:
            raise RemoteError("it is not among the account's remotes in the configuration")
        if remote != session.remote or not (session.reader and session.reader.client.is_connected):
            await _hang_up(session)
        if session.reader is None:
            session.remote, session.reader = remote, RemoteReader(RawClient(), origin.stream)
            async with asyncio.timeout(REQUEST_S):
                await session.reader.client.connect(list(remote.urls), **_options(remote))
        return session.reader

    def _send(self, copier: Address, message: Struct) -> None:
        self._post.send(Letter(copier, self._address, Channel.MACHINE, msgpack.encode(message)))


async def _hang_up(session: _Session) -> None:
    reader, session.reader = session.reader, None
    if reader is not None and reader.client.is_connected:
        with suppress(*_FAULTS):
            async with asyncio.timeout(RECONNECT_S):
                await reader.close()
        with suppress(*_FAULTS):
            async with asyncio.timeout(RECONNECT_S):
                await reader.client.close()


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
