"""Waiting for a condition, which tests do in place of sleeping."""

import asyncio
import inspect
import time

TIMEOUT_S = 20
POLL_S = 0.01


async def eventually(condition, timeout_s=TIMEOUT_S, poll_s=POLL_S):
    """Calls `condition`, sync or async, until it gives a true value, and returns that value."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_s} s"
        await asyncio.sleep(poll_s)
