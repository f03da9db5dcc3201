"""A nats-py client and API requests that go on through leader changes and restarts."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client

ATTEMPT_S = 2
RETRY_PAUSE_S = 0.05
GIVE_UP_S = 60
STREAM_NOT_FOUND = 10059

T = TypeVar("T")


async def connect(urls: list[str], token: str | None = None) -> Client:
    async def ignore(error: Exception) -> None:
        pass

    client = Client()
    async with asyncio.timeout(GIVE_UP_S):
        await client.connect(
            urls,
            token=token,
            error_cb=ignore,
            max_reconnect_attempts=-1,
            reconnect_time_wait=1,
            # A host that loses power closes no socket.
            ping_interval=2,
            max_outstanding_pings=3,
        )
    return client


async def retry(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` until it succeeds, for `GIVE_UP_S` at most."""
    deadline = time.monotonic() + GIVE_UP_S
    while True:
        try:
            return await attempt()
        except (nats.errors.Error, TimeoutError):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(RETRY_PAUSE_S)


async def api(client: Client, subject: str, body: object = None, tolerated: int = 0) -> Any:
    """Make an API request until its answer has no error, or has the `tolerated` error code."""

    async def attempt() -> Any:
        data = b"" if body is None else json.dumps(body).encode()
        answer = json.loads((await client.request(f"$JS.API.{subject}", data, ATTEMPT_S)).data)
        if "error" in answer and answer["error"].get("err_code") != tolerated:
            raise nats.errors.Error(f"{subject}: {answer['error'].get('description')}")
        return answer

    return await retry(attempt)
