"""Answers, as its origin would, the sources and mirrors whose origin is on another server.

Each has a connection of its own, which lasts as long as it keeps asking.
"""

import asyncio
import importlib
from collections.abc import Callable
from functools import partial

from msgspec import Struct, msgpack

from jetray.gateway.access import Remote
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import Forward
from jetray.stream.copy_letters import CopyAsk, CopyEnd, decode_copy_letter

IDLE_S = 5.0  # without a question, before a connection is closed

_Key = tuple[Address, str]  # the copier, and its holder's name


class _Inbox:
    def __init__(self, letter: CopyAsk | CopyEnd) -> None:
        self.letter = letter  # only the newest matters
        self.unread = asyncio.Event()


class Remotes:
    def __init__(
        self, address: Address, post: Post, find: Callable[[str, str], Remote | None]
    ) -> None:
        """`find` takes an account and a remote's name."""
        self._address = address
        self._post = post
        self._find = find
        self._inboxes: dict[_Key, _Inbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def take(self, sender: Address, forward: Forward) -> None:
        letter = decode_copy_letter(forward.data)
        assert isinstance(letter, CopyAsk | CopyEnd)
        key = sender, letter.holder.name
        if key not in self._inboxes:
            self._inboxes[key] = _Inbox(letter)
            task = asyncio.create_task(self._run(key, forward))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._inboxes[key].letter = letter
        self._inboxes[key].unread.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, key: _Key, origin: Forward) -> None:
        # The client library takes 0.3 s and 15 MB to load, and few gateways ever need it.
        await asyncio.to_thread(importlib.import_module, "jetray.gateway.remote_session")
        from jetray.gateway.remote_session import RemoteSession

        inbox = self._inboxes[key]
        session = RemoteSession(origin.remote, origin.stream, partial(self._send, key[0]))
        try:
            while True:
                try:
                    async with asyncio.timeout(IDLE_S):
                        await inbox.unread.wait()
                except TimeoutError:
                    return
                inbox.unread.clear()
                await session.serve(inbox.letter, self._find(origin.account, origin.remote))
        finally:
            del self._inboxes[key]
            await session.hang_up()

    def _send(self, copier: Address, message: Struct) -> None:
        self._post.send(Letter(copier, self._address, Channel.MACHINE, msgpack.encode(message)))
