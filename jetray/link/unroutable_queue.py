"""A short-lived queue for envelopes whose mailboxes are not in the directory yet.

A new replica writes to its peers before the directory update that names them has arrived. Once one
envelope for a mailbox is dropped so are the later ones, which leaves no gap.
"""

import asyncio
from collections.abc import Callable

from jetray.link.limits import ENVELOPE_OVERHEAD_BYTES, Limits
from jetray.wire.envelope import Address, Envelope

_Queued = list[tuple[Envelope, bool]]  # each with its urgency


class _Bucket:
    """The envelopes for one address."""

    def __init__(self, timer: asyncio.TimerHandle) -> None:
        self.timer = timer
        self.envelopes: _Queued = []
        self.size_bytes = 0
        self.full = False  # once one is dropped so are the rest, which leaves no gap


class UnroutableQueue:
    """Keeps unroutable envelopes for `hold_s`, up to `hold_bytes` in all."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._buckets: dict[Address, _Bucket] = {}
        self._size_bytes = 0

    def add(self, envelope: Envelope, urgent: bool) -> None:
        size_bytes = len(envelope.data) + ENVELOPE_OVERHEAD_BYTES
        fits = self._size_bytes + size_bytes <= self._limits.hold_bytes
        bucket = self._buckets.get(envelope.to)
        if bucket is None:
            if not fits:
                return
            loop = asyncio.get_running_loop()
            timer = loop.call_later(self._limits.hold_s, self._pop, envelope.to)
            bucket = self._buckets[envelope.to] = _Bucket(timer)
        bucket.full |= not fits
        if not bucket.full:
            bucket.envelopes.append((envelope, urgent))
            bucket.size_bytes += size_bytes
            self._size_bytes += size_bytes

    def pop_routable(self, locate: Callable[[Address], Address | None]) -> _Queued:
        """Remove and return the envelopes that can now be routed, each with its urgency."""
        found = [address for address in self._buckets if locate(address)]
        return [each for address in found for each in self._pop(address)]

    def clear(self) -> None:
        for address in list(self._buckets):
            self._pop(address)

    def _pop(self, address: Address) -> _Queued:
        bucket = self._buckets.pop(address)
        bucket.timer.cancel()
        self._size_bytes -= bucket.size_bytes
        return bucket.envelopes
