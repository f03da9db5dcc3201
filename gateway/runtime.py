"""What a gateway is given in place of a clock, entropy and an event loop.

With these, a `Transport` and a `ByteStream` for each client, its client, routing and cluster code
does no I/O. So one seed gives one behaviour.
"""

from collections.abc import Callable
from random import Random
from typing import Any, Protocol

from jetray.wire.envelope import Transport
from jetray.wire.pending_requests import Timer


class Scheduler(Protocol):
    """Tells the time, and makes calls in later loop turns. An asyncio event loop is one."""

    def time(self) -> float:
        """Return monotonic seconds. They need not advance within a loop turn."""

    def call_soon(self, callback: Callable[..., object], /, *arguments: Any) -> Timer: ...

    def call_later(
        self, delay_s: float, callback: Callable[..., object], /, *arguments: Any
    ) -> Timer: ...


class GatewayTransport(Transport, Protocol):
    """A transport that ends the gateway's loop turns."""

    def schedule_flush(self) -> None:
        """Have `Gateway.flush` called at the end of this loop turn, never within this call."""


class Runtime:
    """A gateway's scheduler, its source of random choices, and its wall clock."""

    def __init__(self, scheduler: Scheduler, random: Random, time_ns: Callable[[], int]) -> None:
        self.scheduler = scheduler
        self.random = random  # never used for a secret
        self.time_ns = time_ns
