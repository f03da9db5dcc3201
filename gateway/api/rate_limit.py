"""Keeps one connection's API calls from taking the cores that everyone's messages need."""

from time import monotonic
from weakref import WeakKeyDictionary

from jetray.gateway.client.session import Session
from jetray.gateway.limits import API_BURST, API_CALLS_PER_CONNECTION, API_CALLS_PER_S

# These carry messages, and go as fast as publishes do.
_UNPACED = (b"$JS.API.DIRECT.GET.", b"$JS.API.STREAM.MSG.", b"$JS.SNAPSHOT.")


class ApiRateLimit:
    def __init__(self) -> None:
        # When each connection's calls so far would have been made, at the steady rate.
        self._due_s: WeakKeyDictionary[Session, float] = WeakKeyDictionary()

    def wait_s(self, caller: Session, subject: bytes) -> float:
        """How long a call must wait. If not at all, it is counted as made."""
        if subject.startswith(_UNPACED):
            return 0
        now_s = monotonic()
        due_s = max(self._due_s.get(caller, now_s), now_s)
        early_s = due_s - now_s - (API_BURST - 1) / API_CALLS_PER_S
        if early_s > 0:
            return early_s
        self._due_s[caller] = due_s + 1 / API_CALLS_PER_S
        return 0


def count_call(caller: Session | None, change: int) -> None:
    """A connection is not read while too many of its calls are under way."""
    if caller is None:
        return
    was_over = caller.api_calls >= API_CALLS_PER_CONNECTION
    caller.api_calls += change
    if caller.api_calls >= API_CALLS_PER_CONNECTION and not was_over:
        caller.reading.pause()
    elif caller.api_calls < API_CALLS_PER_CONNECTION and was_over:
        caller.reading.resume()
