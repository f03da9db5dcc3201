"""Runs nats-py's coroutines for Locust's greenlets.

A process has one asyncio loop, in a greenlet of its own. Greenlets share one thread and never
interrupt each other, so any of them may touch the loop, provided that it then wakes the loop.
"""

import asyncio
import functools
import selectors
import signal
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import gevent
from gevent.event import Event

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike

T = TypeVar("T")

# The longest that a loop with work to do keeps other greenlets, and the sockets, waiting.
_TURN_S = 0.001


class _HubSelector(selectors.SelectSelector):
    """Has gevent's hub watch the loop's sockets, for as long as each is registered.

    gevent's own selector starts and stops a watcher for every socket at every turn of the loop, so
    each idle user would slow the others.
    """

    def __init__(self) -> None:
        super().__init__()
        self.woken = Event()
        self._watchers: dict[int, list[Any]] = {}
        self._ready: dict[int, int] = {}  # the events of each file descriptor
        self._turn_ends_s = 0.0

    def register(
        self, fileobj: "FileDescriptorLike", events: int, data: Any = None
    ) -> selectors.SelectorKey:
        key = super().register(fileobj, events, data)
        self._watchers[key.fd] = []
        for event in selectors.EVENT_READ, selectors.EVENT_WRITE:  # gevent's have the same values
            if events & event:
                watcher = gevent.get_hub().loop.io(key.fd, event)
                watcher.start(self._on_ready, key.fd, event)
                self._watchers[key.fd].append(watcher)
        return key

    def unregister(self, fileobj: "FileDescriptorLike") -> selectors.SelectorKey:
        key = super().unregister(fileobj)
        self._ready.pop(key.fd, None)
        for watcher in self._watchers.pop(key.fd):
            watcher.stop()
            watcher.close()
        return key

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self._ready and (timeout != 0 or time.monotonic() > self._turn_ends_s):
            self.woken.clear()
            self.woken.wait(timeout)
            self._turn_ends_s = time.monotonic() + _TURN_S
        ready, self._ready = self._ready, {}
        keys = self.get_map()
        return [(keys[fd], events) for fd, events in ready.items()]

    def _on_ready(self, fd: int, event: int) -> None:
        self._ready[fd] = self._ready.get(fd, 0) | event
        self.woken.set()


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        selector = _HubSelector()
        super().__init__(selector)
        self.set_debug(False)  # which would take each greenlet for another thread
        self.wake = selector.woken.set

    def run_in_greenlet(self) -> None:
        """Run forever. Ctrl-C goes to Locust, whose users still need the loop in `on_stop`."""
        while True:
            try:
                self.run_forever()
            except KeyboardInterrupt as interrupt:
                gevent.get_hub().handle_system_error(KeyboardInterrupt, interrupt)


@functools.cache
def _loop() -> _Loop:
    """Start the loop at its first use, which is after `--processes` has forked."""
    loop = _Loop()
    gevent.spawn(loop.run_in_greenlet)
    return loop


def send_interrupt_to_locust(**_: object) -> None:
    """Raise the first Ctrl-C in the main greenlet, and not in whatever code is running.

    There it could end a connection's reader, or be ignored in one of asyncio's weakref callbacks.
    """
    hub: Any = gevent.get_hub()

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hub.loop.run_callback_threadsafe(hub.parent.throw, KeyboardInterrupt)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, on_interrupt)


def start(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    loop = _loop()
    loop.wake()
    return loop.create_task(coroutine)


def wait(task: asyncio.Task[Any], timeout_s: float | None) -> bool:
    """Block this greenlet until a task is done, and return whether it finished in time.

    The task is cancelled if the time runs out, or if the greenlet is killed.
    """
    done = Event()
    task.add_done_callback(lambda _: done.set())
    try:
        return task.done() or done.wait(timeout_s)
    finally:
        if task.cancel():
            # Whatever it raises from now on is of no interest, and asyncio would log it.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            _loop().wake()
