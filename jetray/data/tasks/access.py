"""Carries the servers and the login to Ray's tasks, and runs async code on a connection to them."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from jetray.data import limits
from jetray.data.connection import Connection, connect
from jetray.data.errors import StreamError
from jetray.login import DEFAULT_URL, CannotConnect, Login

T = TypeVar("T")


class Access:
    """How to reach a cluster. It is no dataclass, since Ray Data logs the fields of those."""

    def __init__(self, servers: str | Sequence[str] | None, login: Login | None) -> None:
        if servers is None:
            servers = os.environ.get("NATS_URL") or DEFAULT_URL
        self._urls = [
            url.strip() for url in (servers.split(",") if isinstance(servers, str) else servers)
        ]
        self._login = login or Login.from_environment()
        if not self._urls:
            raise ValueError("servers is an empty list")

    def run_in_driver(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work`, or fail at once if no server accepts the login."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # as in a notebook
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.run_in_driver, work).result()
        return asyncio.run(self._run(work, 0))

    def run_in_task(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work`, and wait for servers that are down: the driver has reached them before."""
        return asyncio.run(self._run(work, limits.PATIENCE_S))

    async def _run(self, work: Callable[[Connection], Awaitable[T]], patience_s: float) -> T:
        deadline_s = time.monotonic() + patience_s
        while True:
            try:
                async with connect(self._urls, self._login) as connection:
                    return await work(connection)
            except CannotConnect as error:
                if time.monotonic() >= deadline_s:
                    raise StreamError(str(error)) from None
            await asyncio.sleep(limits.RETRY_PAUSE_S)
