"""An asyncio event loop that runs in the turns of a simulated process, on its clock."""

import asyncio
from collections import deque
from heapq import heappop, heappush
from itertools import count
from math import inf


class _Handle:
    def __init__(self, callback, args):
        self.callback, self.args = callback, args

    def cancel(self):
        self.callback = None


class EventLoop(asyncio.AbstractEventLoop):
    """Has callbacks, timers, futures and tasks, and no I/O. Use `with` to make it the running loop.

    An exception that asyncio would only log is raised.
    """

    def __init__(self, clock):
        self.time = clock
        self._ready = deque()
        self._timers = []  # (when, order, handle)
        self._order = count()
        self._tasks = {}
        self._errors = []

    def __enter__(self):
        self._outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)

    def __exit__(self, *error):
        asyncio._set_running_loop(self._outer)

    def run_once(self):
        """Run the callbacks that are ready or due. Those that they schedule wait for the next."""
        ready, timers, now_s = self._ready, self._timers, self.time()
        while timers and timers[0][0] <= now_s:
            ready.append(heappop(timers)[2])
        for _ in range(len(ready)):
            handle = ready.popleft()
            if handle.callback is not None:
                handle.callback(*handle.args)
        if self._errors:
            raise self._errors.pop()

    @property
    def deadline_s(self):
        timers = self._timers
        while timers and timers[0][2].callback is None:
            heappop(timers)
        return self.time() if self._ready else timers[0][0] if timers else inf

    def cancel_tasks(self):
        """End every task, so that none is left to the garbage collector."""
        while self._tasks:
            for task in list(self._tasks):
                task.cancel()
            self.run_once()

    # What asyncio and its users call.

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := _Handle(callback, args))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args)

    def call_at(self, when, callback, *args, context=None):
        heappush(self._timers, (when, next(self._order), handle := _Handle(callback, args)))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context):
        self._errors.append(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self):
        return False

    def is_running(self):
        return True
