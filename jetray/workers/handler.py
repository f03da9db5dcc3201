"""Loads and checks a user's handler, sets it up, calls it, and tears it down.

A call ends only when the handler's work has ended, in whichever thread that runs.
"""

import asyncio
import importlib
import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncContextDecorator,
    AsyncExitStack,
    ContextDecorator,
    asynccontextmanager,
)
from contextvars import ContextVar
from functools import partial, reduce
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any, ParamSpec, TypeVar, cast

from jetray.protocol.api.group_api import ERROR_BYTES
from jetray.workers.logs import escape_traceback
from jetray.workers.message import Handler
from jetray.workers.settings import Settings, WorkerError
from jetray.workers.settings import UnusableHandler as UnusableHandler
from jetray.workers.threads import HandlerThreads

P = ParamSpec("P")
T = TypeVar("T")
Redact = Callable[[str], str]  # hides the secrets in a text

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
_PLAIN_DATA = frozenset(
    [type(None), bool, int, float, str, bytes, dict]
)  # results that are no work
_CONTEXT_METHODS = ("__enter__", "__exit__"), ("__aenter__", "__aexit__")
_WORK_IN_A_LIST = (CoroutineType, Future, asyncio.Future, GeneratorType, AsyncGeneratorType)

# The unfinished jobs in other threads that belong to the present call.
_jobs: ContextVar[set[Future[Any]]] = ContextVar("jobs")

_log = logging.getLogger(__name__)
_log.addFilter(escape_traceback)


def load_handler(name: str) -> Handler:
    """Import and check the handler that is named `module:name`, or `path/to/module.py:name`."""
    module, attributes = _split_name(name)
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UnusableHandler(f"cannot load {name}: {error}") from None
    except (Exception, SystemExit) as error:
        raise UnusableHandler(f"cannot load {name}:\n{_traceback_of(error)}") from None
    try:
        handler: Any = reduce(getattr, attributes, imported)
    except AttributeError as error:
        raise UnusableHandler(f"cannot load {name}: {error}") from None
    _check_callable(handler)
    return cast(Handler, handler)


def check_handler(handler: Handler | str) -> None:
    """Raise `UnusableHandler` for whatever can be seen to be wrong without an import or a call."""
    if isinstance(handler, str):
        _split_name(handler)
    else:
        _check_callable(handler)


def _check_callable(handler: object) -> None:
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
        _check_context_methods(kind)
        _check_arguments(handler, (), f"the class {kind.__name__} is created with no arguments")
    else:
        _check_arguments(handler, (None,), "the handler is called with one message")


def _check_context_methods(kind: type) -> None:
    for pair in _CONTEXT_METHODS:
        for present, absent in (pair, pair[::-1]):
            if getattr(kind, present, None) and not getattr(kind, absent, None):
                raise UnusableHandler(
                    f"the class {kind.__name__} has {present} but no {absent}, and needs both"
                )


class HandlerRunner:
    """Calls an async handler on the running loop, and a plain one in a thread."""

    def __init__(self, function: Callable[[Any], object], redact: Redact = str) -> None:
        self.redact = redact  # for the text of the handler's errors
        self._function = function
        target = _without_partials(function)
        self._is_async = any(map(inspect.iscoroutinefunction, (target, type(target).__call__)))
        self._unstarted = dict(_UNSTARTED)
        if inspect.isclass(wrapped := inspect.unwrap(target)):
            self._unstarted[wrapped] = f"a new {wrapped.__name__}"
        self._unstarted_types = tuple(self._unstarted)
        self._threads = HandlerThreads()

    async def run(
        self,
        next_argument: Callable[[], object],
        timeout_s: float,
        before_start: Callable[[], None],
    ) -> object:
        """Call the handler on each argument until one is None, and return the last result.

        Async work is cancelled at the timeout, which is for all the calls together. Threads cannot
        be cancelled, so they are waited for. `next_argument` may be called in one of them.
        `before_start` is called on the loop, before the handler can block it.
        """
        loop = asyncio.get_running_loop()
        deadline_s, jobs = loop.time() + timeout_s, set[Future[Any]]()
        _jobs.set(jobs)
        try:
            if self._is_async:
                before_start()
                return await _within(deadline_s, self._call_async(next_argument))
            argument = None
            while True:
                calls = partial(self._call_plain, argument, next_argument)
                finished, result = await self._threads.submit(calls, before_start)
                if not finished:
                    result = await _within(deadline_s, self._complete(result))
                if finished or (argument := next_argument()) is None:
                    return result
        except GeneratorExit:
            raise
        except BaseException:
            if jobs and not being_cancelled():
                running = map(asyncio.wrap_future, list(jobs))
                await asyncio.gather(*running, return_exceptions=True)
            raise

    def close(self) -> None:
        self._threads.close()

    async def _call_async(self, next_argument: Callable[[], object]) -> object:
        result = None
        while (argument := next_argument()) is not None:
            result = await cast(Awaitable[object], self._function(argument))
            if type(result) not in _PLAIN_DATA:
                result = await self._complete(result)
        return result

    def _call_plain(
        self, argument: object, next_argument: Callable[[], object]
    ) -> tuple[bool, object]:
        """Make calls until one's result needs the loop. Returns whether all are made, and that."""
        result = None
        if argument is None:
            argument = next_argument()
        while argument is not None:
            try:
                result = self._function(argument)
            except StopIteration as error:  # which no future can carry
                raise RuntimeError("the handler raised StopIteration") from error
            if type(result) not in _PLAIN_DATA:
                return False, result
            argument = next_argument()
        return True, result

    async def _complete(self, result: object) -> object:
        """Wait for whatever work the result stands for, and return what that gives."""
        while isinstance(result, Future) or inspect.isawaitable(result):
            if isinstance(result, Future):
                _track(result)
                result = asyncio.wrap_future(result)
            result = await result
        if isinstance(result, list | tuple):
            return [
                await self._complete(item) if isinstance(item, _WORK_IN_A_LIST) else item
                for item in result
            ]
        if isinstance(result, self._unstarted_types):
            what = next(name for kind, name in self._unstarted.items() if isinstance(result, kind))
            raise UnusableHandler(f"the handler returned {what}, so its work never ran")
        return result


def set_up(
    handler: Handler | str, settings: Settings, redact: Redact = str
) -> AbstractAsyncContextManager[HandlerRunner]:
    """Make a runner for a worker, whose event loop then tracks each call's jobs in threads."""
    asyncio.get_running_loop().set_default_executor(_JobTrackingExecutor())
    return make_runner(handler, settings, redact, lambda error: None)


@asynccontextmanager
async def make_runner(
    handler: Handler | str,
    settings: Settings,
    redact: Redact,
    on_tear_down_error: Callable[[BaseException], None],
) -> AsyncIterator[HandlerRunner]:
    """Make a runner. A class gets one instance, which is entered if it is a context manager."""
    function: Any = load_handler(handler) if isinstance(handler, str) else handler
    _check_callable(function)
    entered = AsyncExitStack()
    if inspect.isclass(_without_partials(function)):
        try:
            _check_callable(function := function())
            if isinstance(function, AbstractAsyncContextManager):
                await entered.enter_async_context(function)
            elif isinstance(function, AbstractContextManager):
                entered.enter_context(function)
        except UnusableHandler:
            raise
        except (Exception, SystemExit) as error:
            _log.exception("the handler's set-up failed")
            raise WorkerError(f"the handler's set-up raised {describe(error, redact)}") from None
    runner = HandlerRunner(cast(Callable[[Any], object], function), redact)
    try:
        yield runner
    finally:
        runner.close()
        try:
            async with asyncio.timeout(settings.handler_timeout_s):
                await entered.aclose()
        except (Exception, SystemExit) as error:
            _log.exception("the handler's tear-down failed")
            on_tear_down_error(error)


def describe(error: BaseException, redact: Redact = str) -> str:
    """Return an exception's type and text on one line, short enough for a dead letter to keep.

    It is redacted first, since a secret that has been cut or respaced would not be recognized.
    """
    try:
        text = " ".join(redact(str(error))[:ERROR_BYTES].split())
    except Exception:
        text = "(its __str__ failed)"
    line = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return line.encode(errors="backslashreplace")[:ERROR_BYTES].decode(errors="ignore")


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


async def _within(deadline_s: float, work: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout_at(deadline_s) as timeout:
            return await work
    except TimeoutError as error:
        if timeout.expired():
            error.args = ("the handler ran past its timeout",)
        raise


def _split_name(name: str) -> tuple[str, list[str]]:
    path, _, attribute = name.replace(".py:", ":").partition(":")
    module, attributes = path.removeprefix("./").replace("/", "."), attribute.split(".")
    if not all(module.split(".")) or not all(map(str.isidentifier, attributes)):
        raise UnusableHandler(f"name the handler as module:function or module:Class, not {name!r}")
    return module, attributes


def _traceback_of(error: BaseException) -> str:
    """Format the traceback of a failed import, from the first frame of the user's own code."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("importlib"):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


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
