"""Checks a user's handler, and calls it.

A call ends only when the handler's work has ended, in whichever thread that runs.
"""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncContextDecorator, ContextDecorator
from contextvars import ContextVar
from functools import partial
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any, ParamSpec, TypeVar

from jetray.workers.message import Handler, Message
from jetray.workers.settings import WorkerError

P = ParamSpec("P")
T = TypeVar("T")

# Results that stand for work which has not started, and what an error calls them.
_UNSTARTED: dict[type, str] = {
    GeneratorType: "a generator",
    AsyncGeneratorType: "an async generator",
    map: "a map",
    filter: "a filter",
    ContextDecorator: "a context manager",
    AsyncContextDecorator: "a context manager",
    FunctionType: "a function",
    partial: "a function",
}
_WORK_IN_A_LIST = (CoroutineType, Future, asyncio.Future, GeneratorType, AsyncGeneratorType)

# The unfinished jobs in other threads that belong to the present call.
_jobs: ContextVar[set[Future[Any]]] = ContextVar("jobs")


class UnusableHandler(WorkerError):
    """Calling the handler would not handle a message."""


def check_handler(handler: Handler) -> None:
    """Raise `UnusableHandler` for whatever can be seen to be wrong without a call."""
    if not callable(handler):
        raise UnusableHandler(
            f"the handler must be a function or a class, not {type(handler).__name__}"
        )
    target = _without_partials(handler)
    kind = target if inspect.isclass(target) else type(target)
    if not any("__call__" in vars(base) for base in kind.__mro__):
        raise UnusableHandler(f"the class {kind.__name__} needs a method __call__(self, message)")
    for function in (target, kind.__call__):
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UnusableHandler("the handler is a generator, so a call would not run its body")
    if kind is target:
        _check_arguments(handler, (), f"the class {kind.__name__} is created with no arguments")
    else:
        _check_arguments(handler, (None,), "the handler is called with one message")


class HandlerRunner:
    """Calls an async handler on the running loop, and a plain one in a thread."""

    def __init__(self, handler: Handler, concurrency: int) -> None:
        """Check the handler. If it is a class, make its one instance."""
        check_handler(handler)
        asyncio.get_running_loop().set_default_executor(_JobTrackingExecutor())
        function: Any = handler
        if inspect.isclass(_without_partials(handler)):
            function = function()
            check_handler(function)
        self._function: Callable[[Message], object] = function
        target = _without_partials(function)
        self._is_async = any(map(inspect.iscoroutinefunction, (target, type(target).__call__)))
        self._unstarted = dict(_UNSTARTED)
        if inspect.isclass(wrapped := inspect.unwrap(target)):
            self._unstarted[wrapped] = f"a new {wrapped.__name__}"
        self._unstarted_types = tuple(self._unstarted)
        self._threads = ThreadPoolExecutor(concurrency, "jetray-handler")

    async def run(self, message: Message, timeout_s: float) -> None:
        """Run the handler, and cancel its async work at the timeout.

        Threads cannot be cancelled, so they are waited for.
        """
        loop = asyncio.get_running_loop()
        deadline_s, jobs = loop.time() + timeout_s, set[Future[Any]]()
        _jobs.set(jobs)
        try:
            if self._is_async:
                result = self._function(message)
            else:
                result = await loop.run_in_executor(self._threads, self._call_plain, message)
            if result is not None:
                async with asyncio.timeout_at(deadline_s):
                    await self._complete(result)
        except GeneratorExit:
            raise
        except BaseException:
            if jobs and not being_cancelled():
                running = map(asyncio.wrap_future, list(jobs))
                await asyncio.gather(*running, return_exceptions=True)
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _call_plain(self, message: Message) -> object:
        try:
            return self._function(message)
        except StopIteration as error:  # which no future can carry
            raise RuntimeError("the handler raised StopIteration") from error

    async def _complete(self, result: object) -> None:
        """Wait for whatever work the result stands for."""
        while isinstance(result, Future) or inspect.isawaitable(result):
            if isinstance(result, Future):
                _track(result)
                result = asyncio.wrap_future(result)
            result = await result
        if isinstance(result, list | tuple):
            for item in result:
                if isinstance(item, _WORK_IN_A_LIST):
                    await self._complete(item)
        elif isinstance(result, self._unstarted_types):
            what = next(name for kind, name in self._unstarted.items() if isinstance(result, kind))
            raise UnusableHandler(f"the handler returned {what}, so its work never ran")


def being_cancelled() -> bool:
    """Whether the present task itself is cancelled, as opposed to something that it awaited."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class _JobTrackingExecutor(ThreadPoolExecutor):
    """A default executor that records which call each `asyncio.to_thread` job belongs to."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        job = super().submit(function, *args, **kwargs)
        _track(job)
        return job


def _track(job: Future[Any]) -> None:
    if (jobs := _jobs.get(None)) is not None:
        jobs.add(job)
        job.add_done_callback(jobs.discard)


def _without_partials(handler: Any) -> Any:
    while isinstance(handler, partial):
        handler = handler.func
    return handler


def _check_arguments(function: Any, arguments: tuple[None, ...], rule: str) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # some functions that are written in C have none
        return
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise UnusableHandler(f"{rule}: {error}") from None
