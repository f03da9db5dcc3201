"""How many workers a group needs.

A pool grows at once, and shrinks only once its workers have been surplus for `idle_s`.
"""

from collections import deque
from math import ceil

from jetray.workers.settings import Settings


class PoolSizer:
    """Turns a count of keys into a count of workers, by the peak of the last `idle_s`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._peaks: deque[tuple[float, int]] = deque()  # when, and how many; falling

    def desired_workers(self, keys: int, now_s: float) -> int:
        """Return the pool's size for this many `keys`, which are being handled or could be.

        A key's backlog adds nothing, since its messages are handled one at a time.
        """
        settings, peaks = self._settings, self._peaks
        needed = ceil(keys / settings.keys_per_worker)
        while peaks and peaks[-1][1] <= needed:
            peaks.pop()
        while peaks and now_s - peaks[0][0] >= settings.idle_s:
            peaks.popleft()
        peaks.append((now_s, needed))
        return max(settings.min_workers, min(settings.max_workers, peaks[0][1]))
