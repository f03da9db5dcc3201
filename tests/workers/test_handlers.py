"""What may be a handler. A message is acked only once the work on it is done."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps

import pytest

from jetray.workers import Pool, Settings, WorkerError
from jetray.workers.handler import UnusableHandler, check_handler, describe, set_up
from tests.support.waiting import eventually
from tests.workers.rig import Rig


async def call(handler, argument):
    async with set_up(handler, Settings(stream="S", group="G")) as runner:
        await runner.run(iter([argument, None]).__next__, 15, lambda: None)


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
    await call(handler, done := [])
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
        (7, "not int"),
        ("handle", "name the handler as module:function"),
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
        await call(handler, [])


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

    calling = asyncio.create_task(call(handler, []))
    await failed.wait()
    assert not calling.done()
    release.set()
    with pytest.raises(KeyError):
        await calling


class Entered:
    def __init__(self, events):
        self.events = events

    def __enter__(self):
        self.events.append("set up")

    def __exit__(self, *exception):
        self.events.append("torn down")

    def __call__(self, message):
        self.events.append("called")


class AsyncEntered(Entered):
    __enter__ = __exit__ = None

    async def __aenter__(self):
        await asyncio.sleep(0)
        Entered.__enter__(self)

    async def __aexit__(self, *exception):
        await asyncio.sleep(0)
        Entered.__exit__(self)


@pytest.mark.parametrize("kind", [Entered, AsyncEntered])
async def test_a_class_is_set_up_once_before_its_calls_and_torn_down_after(jetray_server, kind):
    rig, events = await Rig.create(jetray_server), []
    await rig.publish(range(16))
    async with rig.pool(partial(kind, events), max_workers=1):
        await eventually(rig.is_drained)
    assert events == ["set up", *["called"] * 16, "torn down"]


async def test_a_failed_set_up_is_reported_and_not_torn_down():
    class Fails(Entered):
        def __enter__(self):
            sys.exit("no DATABASE_URL")

    with pytest.raises(WorkerError, match="set-up raised SystemExit: no DATABASE_URL") as caught:
        await call(partial(Fails, events := []), [])
    assert not events and not isinstance(caught.value, UnusableHandler)


async def test_a_failed_tear_down_is_logged(caplog):
    class Fails(Entered):
        def __exit__(self, *exception):
            raise OSError("cannot flush")

    await call(partial(Fails, []), [])
    assert "tear-down failed" in caplog.text and "OSError: cannot flush" in caplog.text


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "named_handler.py"
    sys.modules.pop("named_handler", None)


@pytest.mark.parametrize("name", ["named_handler:handle", "./named_handler.py:handle"])
async def test_a_named_handler_is_imported_only_when_it_is_set_up(module, name):
    module.write_text("def handle(done): done.append('done')")
    check_handler(name)
    assert "named_handler" not in sys.modules
    await call(name, done := [])
    assert done == ["done"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def handle(:", "SyntaxError"),
        ("None.port", r'last\):\n  File ".*named_handler.py", line 1'),
        ("", "has no attribute 'handle'"),
        ("handle = 'text'", "not str"),
    ],
)
async def test_a_handler_that_cannot_be_loaded_says_why(module, source, words):
    module.write_text(source)
    with pytest.raises(UnusableHandler, match=words):
        await call("named_handler:handle", [])


def test_any_exception_is_described_on_one_short_line():
    class Broken(Exception):
        def __str__(self):
            raise self

    assert describe(ValueError("a\r\nb \udcff")) == r"ValueError: a b \udcff"
    assert describe(Broken()) == "Broken: (its __str__ failed)"
    assert len(describe(ValueError("é" * 5000)).encode()) == 1024


def test_an_error_is_redacted_before_it_is_cut_or_respaced():
    error = ValueError("x" * 1005 + "open  sesame")
    assert describe(error, lambda text: text.replace("open  sesame", "$KEY")).endswith("x$KEY")


@pytest.mark.parametrize("method", ["__enter__", "__exit__", "__aenter__", "__aexit__"])
async def test_a_class_with_half_of_a_context_manager_is_refused(method):
    with pytest.raises(UnusableHandler, match=f"Half has {method} but no __"):
        await call(type("Half", (Model,), {method: lambda *_: None}), [])
