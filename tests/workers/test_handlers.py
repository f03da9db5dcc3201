"""What may be a handler. A message is acked only once the work on it is done."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps

import pytest

from jetray.workers import Pool, Settings, WorkerError
from jetray.workers.handler import HandlerRunner, UnusableHandler
from tests.support.waiting import eventually
from tests.workers.rig import Rig


def decorated(function):
    return wraps(function)(lambda message: function(message))


def async_decorated(function):
    async def wrapper(message):
        return function(message)

    return wrapper


def generator(done):
    done.append("done")
    yield


async def async_generator(done):
    done.append("done")
    yield


async def coroutine(done):
    await asyncio.sleep(0)
    done.append("done")


class Model:
    def __init__(self, path="m.pt"):
        self.path = path

    def __call__(self, done):
        done.append("done")


class AsyncModel(Model):
    async def __call__(self, done):
        await coroutine(done)


class GeneratorModel:
    def __call__(self, done):
        yield


class NeedsAPath(Model):
    def __init__(self, path): ...


class WorksInInit:
    def __init__(self, message): ...


@pytest.mark.parametrize("kind", [Model, AsyncModel])
async def test_a_class_has_one_instance_that_is_called_for_each_message(jetray_server, kind):
    rig, paths, calls = await Rig.create(jetray_server), [], []
    await rig.publish("ab", count=2)

    class Recorded(kind):
        def __init__(self, path="m.pt"):
            paths.append(path)

        def __call__(self, message):
            return super().__call__(calls)

    async with rig.pool(Recorded):
        await eventually(rig.is_drained)
    assert (paths, calls) == (["m.pt"], ["done"] * 4)


@pytest.mark.parametrize(
    "handler",
    [
        AsyncModel,
        partial(NeedsAPath, "m.pt"),
        partial(AsyncModel()),
        decorated(coroutine),
        async_decorated(coroutine),
        async_decorated(lambda done: asyncio.create_task(coroutine(done))),
        lambda done: [coroutine(done)],
        lambda done: ThreadPoolExecutor().submit(asyncio.run, coroutine(done)),
        wraps(generator)(lambda done: list(generator(done))),
    ],
)
async def test_a_call_ends_only_when_the_work_is_done(handler):
    await HandlerRunner(handler, 1).run(done := [], 15)
    assert done == ["done"]


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (generator, "is a generator"),
        (async_generator, "is a generator"),
        (partial(async_generator), "is a generator"),
        (GeneratorModel, "is a generator"),
        (GeneratorModel(), "is a generator"),
        (WorksInInit, "WorksInInit needs a method __call__"),
        (NeedsAPath, "NeedsAPath is created with no arguments: .*'path'"),
        (Model.__call__, "called with one message: .*'done'"),
        (lambda: None, "called with one message"),
        ("handle", "not str"),
    ],
)
def test_a_pool_refuses_what_cannot_handle_a_message(handler, words):
    with pytest.raises(WorkerError, match=words):
        Pool(handler, Settings(stream="S", group="G"))


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (decorated(generator), "a generator"),
        (decorated(async_generator), "an async generator"),
        (async_decorated(generator), "a generator"),
        (lambda done: map(done.append, ["done"]), "a map"),
        (contextmanager(generator), "a context manager"),
        (asynccontextmanager(async_generator), "a context manager"),
        (decorated, "a function"),
        (decorated(Model), "a new Model"),
    ],
)
async def test_a_result_that_stands_for_unstarted_work_is_refused(handler, words):
    with pytest.raises(UnusableHandler, match=f"returned {words},"):
        await HandlerRunner(handler, 1).run([], 15)


async def test_a_handler_that_proves_unusable_ends_the_pool_and_costs_no_delivery(jetray_server):
    rig, seen = await Rig.create(jetray_server, max_deliver=1), []
    await rig.publish("ab")
    with pytest.raises(WorkerError, match="returned a generator"):
        async with rig.pool(decorated(generator)) as (_, running):
            await asyncio.wait([running], timeout=20)
    async with rig.pool(seen.append):
        await eventually(rig.is_drained)
    assert sorted(message.key for message in seen) == [b"a", b"b"]


async def test_a_failed_call_ends_only_when_its_threads_have():
    release, failed = threading.Event(), asyncio.Event()

    async def handler(message):
        thread = asyncio.get_running_loop().run_in_executor(None, release.wait, 15)
        asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, failed.set)
        raise KeyError(thread)

    call = asyncio.create_task(HandlerRunner(handler, 1).run(None, 15))
    await failed.wait()
    assert not call.done()
    release.set()
    with pytest.raises(KeyError):
        await call
