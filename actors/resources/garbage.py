"""Frees the memory of closed replicas a slice at a time, and gives it back to the system.

A replica's parts refer to one another, so only the cycle collector can free them. It seldom looks
at old objects, and when it does it visits all of the actor's, and frees the garbage in one go. So:

1. What a closed replica refers to is moved to the collector's youngest generation.
2. A collection of the young generations finds the garbage, but keeps it.
3. The garbage's containers are emptied, a slice in each loop turn.
4. Another such collection frees what is left.

Only the collector decides what is garbage, so nothing that is in use is ever emptied. A replica
that is still in use, as by a slow sync, is tried again. A full collection is the last resort.
"""

import asyncio
import ctypes
import gc
import logging
import sys
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import islice, repeat
from time import monotonic
from types import FunctionType, ModuleType
from typing import Any

from jetray.actors.limits import (
    FREE_BATCH_ITEMS,
    FREE_DELAY_S,
    FREE_OBJECT_BYTES,
    FREE_PATIENCE_S,
    FREE_RETRY_S,
    FREE_SLICE_BYTES,
    FREE_YOUNG_OBJECTS,
    TRIM_BYTES,
)
from jetray.actors.task_scope import TaskScope

_OF_OBJECT = ctypes.PYFUNCTYPE(None, ctypes.py_object)
_track = _OF_OBJECT(("PyObject_GC_Track", ctypes.pythonapi))
_untrack = _OF_OBJECT(("PyObject_GC_UnTrack", ctypes.pythonapi))
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it

_YOUNG, _ALL = 1, 2  # the oldest generation that a collection includes
_CONTAINERS = dict, list, set, deque
_PLAIN = bytes, int, float, type(None)
_NO_PARTS = type, ModuleType, asyncio.AbstractEventLoop, logging.Logger, array  # shared, or flat

Work = Iterator[int]  # yields the size in bytes of each step


def trim_heap() -> None:
    """Give the C heap's free pages back to the system. By itself, glibc does so only at its end."""
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))


class Sweeper:
    """Takes objects that have closed, and frees them and their parts in the background."""

    def __init__(self, scope: TaskScope, shared: tuple[type, ...]) -> None:
        """`shared` has the types of the long-lived objects that closed ones refer to."""
        self.busy = False
        self._scope = scope
        self._shared = (*shared, *_NO_PARTS)
        self._closed: list[object] = []
        self._closed_s: dict[int, float] = {}  # when each was discarded, by its id
        self._untrimmed_bytes = 0

    def discard(self, closed: object) -> None:
        self._closed_s[id(closed)] = monotonic()
        self._closed.append(closed)
        if not self.busy:
            self.busy = True
            self._scope.spawn(self._run())

    async def _run(self) -> None:
        delay_s = FREE_DELAY_S  # for their syncs and disk jobs to end
        while self._closed:
            await asyncio.sleep(delay_s)
            parts = {id(each): each for each in self._closed}
            await self._in_slices(_add_parts(parts, self._shared))
            _make_young(parts)
            garbage = self._find_garbage()
            delay_s = FREE_RETRY_S if self._closed else FREE_DELAY_S
            await self._free(garbage)
        self.busy = False

    def _find_garbage(self) -> list[object]:
        """Run a collection, and keep in `_closed` only what is worth another try."""
        overdue_s = monotonic() - FREE_PATIENCE_S
        generation = _ALL if min(self._closed_s.values()) < overdue_s else _YOUNG
        garbage = _collect_and_keep(generation, self._closed)
        self._closed = [each for each in self._closed if self._closed_s[id(each)] >= overdue_s]
        self._closed_s = {id(each): self._closed_s[id(each)] for each in self._closed}
        return garbage

    async def _free(self, garbage: list[object]) -> None:
        remains: dict[int, object] = {}
        await self._in_slices(_take_apart(garbage, remains))
        generation = _YOUNG if len(remains) <= FREE_YOUNG_OBJECTS else _ALL
        _make_young(remains)
        gc.collect(generation)
        if self._untrimmed_bytes >= FREE_SLICE_BYTES:
            self._trim()

    async def _in_slices(self, work: Work) -> None:
        slice_bytes = 0
        for size_bytes in work:
            slice_bytes += size_bytes + FREE_OBJECT_BYTES
            self._untrimmed_bytes += size_bytes + FREE_OBJECT_BYTES
            if slice_bytes >= FREE_SLICE_BYTES:
                slice_bytes = 0
                if self._untrimmed_bytes >= TRIM_BYTES:
                    self._trim()
                await asyncio.sleep(0)

    def _trim(self) -> None:
        self._untrimmed_bytes = 0
        trim_heap()


def _add_parts(parts: dict[int, object], shared: tuple[type, ...]) -> Work:
    """Add what the parts refer to, and so on, nearest first and up to `FREE_YOUNG_OBJECTS`."""
    unvisited = deque(parts.values())
    while unvisited:
        part = unvisited.popleft()
        if isinstance(part, FunctionType):  # its globals are shared
            referents = [part.__closure__, part.__defaults__]
        elif _length(part) > FREE_YOUNG_OBJECTS:  # a table of plain values, as a rule
            continue
        else:
            referents = gc.get_referents(part)
        for each in filter(gc.is_tracked, referents):
            if len(parts) >= FREE_YOUNG_OBJECTS:
                return
            if id(each) not in parts and not isinstance(each, shared):
                parts[id(each)] = each
                unvisited.append(each)
            yield 0
        yield 8 * len(referents)


def _make_young(objects: dict[int, object]) -> None:
    """Track the first `FREE_YOUNG_OBJECTS` anew, which makes them young, and empty `objects`."""
    tracked = list(filter(gc.is_tracked, islice(objects.values(), FREE_YOUNG_OBJECTS)))
    # One call into C, so that no other thread runs while an object is untracked.
    deque(zip(map(_untrack, tracked), map(_track, tracked), strict=True), maxlen=0)
    objects.clear()


def _collect_and_keep(generation: int, held: list[object]) -> list[object]:
    """Run a collection that frees nothing, and return what it found to be unreachable.

    `held` does not count as a reference to its items, and those that were found leave it.
    """
    flags, start, was_enabled = gc.get_debug(), len(gc.garbage), gc.isenabled()
    gc.disable()  # so that the cycle below is still young at the collection
    cycle: list[object] = [*held]
    cycle.append(cycle)
    cycle_id = id(cycle)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        del held[:], cycle
        gc.collect(generation)
    finally:
        gc.set_debug(flags)
        if was_enabled:
            gc.enable()
    found: dict[int, Any] = {id(each): each for each in gc.garbage[start:]}
    del gc.garbage[start:]
    held.extend(each for each in found.get(cycle_id, ()) if id(each) not in found)
    return list(found.values())


def _take_apart(garbage: list[object], remains: dict[int, object]) -> Work:
    """Empty the garbage's containers and drop it. What is still referred to goes to `remains`."""
    for each in garbage:
        yield from _empty(each)
        # The collector does not list a dict that holds only plain values, such as a disk's files.
        dicts: list[object] = [part for part in gc.get_referents(each) if type(part) is dict]
        while dicts:
            if _references(dicts) == _ONLY_LISTED + 1:  # by `each`
                yield from _empty(dicts[-1])
            dicts.pop()
    garbage.reverse()  # owners come before their parts
    while garbage:
        if _references(garbage) > _ONLY_LISTED:
            remains[id(garbage[-1])] = garbage[-1]
        garbage.pop()
        yield 0


def _empty(each: Any) -> Work:
    """Drop the items of a container, a few at a time. Any other object is left as it is."""
    yield 0
    take: Any = dict.popitem if type(each) is dict else getattr(type(each), "pop", None)
    while _length(each):
        item: list[object] = [take(each)[1] if type(each) is dict else take(each)]
        if type(item[0]) is dict and _references(item) == _ONLY_LISTED:
            yield from _empty(item[0])
        elif type(item[0]) in _PLAIN and sys.getsizeof(item[0]) <= FREE_OBJECT_BYTES:
            count = min(len(each), FREE_BATCH_ITEMS)  # a table of such values, as a rule
            deque(map(take, repeat(each, count)), maxlen=0)
            yield count * FREE_OBJECT_BYTES
        yield sys.getsizeof(item.pop())


def _length(each: Any) -> int:
    """Return the number of items in a built-in container, and 0 for any other object."""
    return len(each) if type(each) in _CONTAINERS else 0


def _references(objects: list[object]) -> int:
    """Return the reference count of a list's last item."""
    return sys.getrefcount(objects[-1])


_ONLY_LISTED = _references([object()])
