"""What every part of one run shares: the clock, the random source and the trace."""

import zlib
from collections import Counter
from heapq import heappop, heappush
from itertools import count
from math import exp, log
from random import Random


class Violation(AssertionError):
    """The system has broken a promise."""


class Overdue(Violation):
    """What was promised has not happened in time."""


class World:
    """Time passes only between events, and events at the same time run in the order given."""

    def __init__(self, seed, trace=None, trace_envelopes=False, brief=False):
        self.random = Random(seed)
        self.brief = brief  # a short phase of dense faults, and the slow checks only now and then
        self.now_s = 0.0
        self.reached = Counter()  # how often each rare path was taken
        self.digest = 0  # of every envelope and its time: equal in two runs only if they replay
        self.running = None  # the process whose turn it is
        self.on_end = []  # called when the run is over
        self.trace_envelopes = trace_envelopes
        self._trace = trace
        self._events = []
        self._order = count()

    def at(self, time_s, event, *args):
        heappush(self._events, (time_s, next(self._order), event, args))

    def after(self, delay_s, event, *args):
        heappush(self._events, (self.now_s + delay_s, next(self._order), event, args))

    def advance(self, seconds):
        events, end_s = self._events, self.now_s + seconds
        while events and events[0][0] <= end_s:
            self.now_s, _, event, args = heappop(events)
            event(*args)
        self.now_s = end_s

    def require(self, promise, obstacle, within_s):
        """Run until `obstacle()` has nothing to say. Returns how long that took."""
        start_s = self.now_s
        while reason := obstacle():
            if self.now_s - start_s > within_s:
                raise Overdue(f"{promise} within {within_s} s, but {reason}")
            self.advance(0.1)
        return self.now_s - start_s

    def end(self):
        for action in self.on_end:
            action()

    def chance(self, probability):
        return self.random.random() < probability

    def has_time(self):
        """Whether this run takes a step that costs as much as all the faults of a brief run."""
        return not self.brief or self.chance(0.15)

    def spread(self, low, high):
        """A number between the two, as likely in one decade as in another."""
        return exp(self.random.uniform(log(low), log(high)))

    def log(self, text):
        if self._trace is not None:
            self._trace(f"{self.now_s:10.5f}  {text}")

    def reach(self, path, detail=None):
        self.reached[path] += 1
        if detail is not None:
            self.log(f"{path}: {detail}")

    def add_to_digest(self, data):
        self.digest = zlib.crc32(data, (self.digest + int(self.now_s * 1e6)) & 0xFFFFFFFF)
