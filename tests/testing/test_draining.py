"""When `drain` returns, all of the handler's effects are visible. So nothing here polls."""

import asyncio
import subprocess
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest

from jetray.testing import DrainResult
from jetray.workers import Reject, Retry, WorkerError

GROUP = {"jetray.group.key": "subject"}
KINDS = {"plain": {}, "group": GROUP, "state": GROUP | {"jetray.group.state": "true"}}
DEAD_LETTERS = {"jetray.dead_letter": "DEAD"}


def result(handled=0, rejected=0, postponed=0, errors=0, left=0):
    return DrainResult(**locals())


@pytest.fixture
def drain(jetray_broker):
    return lambda handler, **options: jetray_broker.drain(handler, stream="S", group="G", **options)


@pytest.fixture
def create(js):
    async def run(metadata, *subjects, **config):
        await js.add_stream(name="S", subjects=["s.*"], num_replicas=3)
        await js.add_stream(name="DEAD", num_replicas=3)
        await js.add_consumer("S", durable_name="G", metadata=metadata, **config)
        for subject in subjects:
            await js.publish(subject, b"1")

    return run


async def count(js, stream):
    return (await js.stream_info(stream)).state.messages


@pytest.mark.parametrize("kind", KINDS)
async def test_each_drain_handles_what_has_come_since_the_last(create, drain, client, js, kind):
    async def handle(message):
        seen.append((message.sequence, message.deliveries, threading.current_thread()))

    await create(KINDS[kind])
    for number in range(5):
        seen = []
        for _ in range(number * 10):
            await client.publish("s.a")  # not even acked
        assert await drain(handle) == result(handled=number * 10)
        last = await count(js, "S")
        expected = range(last - number * 10 + 1, last + 1)
        assert seen == [(sequence, 1, threading.current_thread()) for sequence in expected]


async def test_outputs_are_stored_and_those_to_its_own_stream_are_handled(create, drain, js):
    def handle(message):
        message.set_state((message.state or b"") + b"x")
        message.publish("s.a" if len(message.state) < 20 else "OUT", message.state)

    await js.add_stream(name="OUT", num_replicas=3)
    await create(KINDS["state"], "s.a")
    assert await drain(handle) == result(handled=20)
    assert (await js.get_msg("OUT", 1)).data == b"x" * 20


async def test_a_class_gets_batches_and_is_torn_down(create, drain):
    class Handler:
        def __enter__(self):
            calls.append("set up")

        def __call__(self, messages):
            calls.extend(message.subject for message in messages)

        def __exit__(self, *_):
            calls.append("torn down")

    calls = []
    await create(GROUP, "s.a", "s.a")
    assert await drain(Handler, batch=10) == result(handled=2)
    assert calls == ["set up", "s.a", "s.a", "torn down"]


@pytest.mark.parametrize("kind", KINDS)
async def test_the_error_of_a_handler_is_raised_and_its_message_stays(create, drain, kind):
    def handle(message):
        assert message.data == b"2"

    await create(KINDS[kind], "s.a")
    with pytest.raises(AssertionError) as raised:
        await drain(handle)
    assert raised.value.__notes__ == ["while handling message 1 on 's.a'"]
    assert await drain(lambda message: None) == result(handled=1)


async def test_pytests_own_failure_is_raised_even_if_errors_are_not(create, drain):
    await create(GROUP, "s.a")
    with pytest.raises(pytest.fail.Exception, match="no"):
        await drain(lambda message: pytest.fail("no"), raise_errors=False)


async def test_the_error_of_a_batch_is_raised_though_its_halves_succeed(create, drain):
    def handle(messages):
        assert len(messages) == 1

    await create(GROUP, *(f"s.{number}" for number in range(20)))
    with pytest.raises(AssertionError, match="while handling a batch of"):
        await drain(handle, batch=10)


async def test_a_tear_down_that_fails_and_a_set_up_that_hangs_are_raised(create, drain):
    class Handler:
        async def __aenter__(self):
            await asyncio.sleep(set_up_s)

        async def __call__(self, message):
            pass

        async def __aexit__(self, *_):
            raise KeyError

    await create(GROUP)
    set_up_s = 0
    with pytest.raises(KeyError):
        await drain(Handler)
    set_up_s = 3600
    with pytest.raises(TimeoutError, match="set-up has not ended"):
        await drain(Handler, timeout_s=0.01)


async def test_a_child_that_keeps_the_handlers_descriptors_holds_nothing_up(create, drain):
    def handle(message):
        pipes = [int(each.name) for each in Path("/dev/fd").iterdir() if each.is_fifo()]
        children.append(subprocess.Popen(["sleep", "3600"], pass_fds=pipes))

    children = []
    await create(GROUP, "s.a")
    try:
        assert await drain(handle) == result(handled=1)
    finally:
        for child in children:
            child.kill()
            child.wait()


async def test_a_refused_commit_is_raised(create, drain):
    await create(KINDS["state"], "s.a")
    with pytest.raises(WorkerError, match=r"the commit of message 1 was refused: .*nowhere"):
        await drain(lambda message: message.publish("nowhere"))


@pytest.mark.parametrize("kind", KINDS)
async def test_failures_end_as_dead_letters_which_are_replayed(create, drain, client, js, kind):
    def handle(message):
        if message.subject != "s.good":
            raise Reject if message.subject == "s.bad" else KeyError

    await create(KINDS[kind] | DEAD_LETTERS, "s.bad", "s.good", "s.poison", max_deliver=3)
    assert await drain(handle, raise_errors=False) == result(handled=1, rejected=1, errors=3)
    assert await count(js, "DEAD") == 2
    await client.request("$JETRAY.GROUP.REPLAY.S.G")
    assert await drain(lambda message: None) == result(handled=2)


async def test_a_parked_key_is_left(create, drain):
    def handle(message):
        if message.subject == "s.bad":
            raise Reject

    await create(GROUP, "s.bad", "s.bad", "s.good")
    assert await drain(handle) == result(handled=1, rejected=1, left=2)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_retry_waits_for_the_clock(create, drain, jetray_broker, kind):
    def handle(message):
        raise Retry(after=timedelta(hours=1))

    await create(KINDS[kind], "s.a")
    assert await drain(handle) == result(postponed=1, left=1)
    assert await drain(handle) == result(left=1)
    await jetray_broker.advance(3600)
    assert await drain(lambda message: None) == result(handled=1)


async def test_a_value_ends_with_its_ttl(create, drain, jetray_broker, js):
    def handle(message):
        values.append(message.state)
        message.set_state(b"x", ttl=3600)

    values = []
    await create(KINDS["state"])
    for seconds in 0, 3000, 3601:
        await jetray_broker.advance(seconds)
        await js.publish("s.a")
        await drain(handle)
    assert values == [None, b"x", None]


async def test_a_handler_that_blocks_the_loop_keeps_its_message(create, drain):
    async def handle(message):
        time.sleep(2.5)  # as at a breakpoint

    await create({}, "s.a", ack_wait=2)
    assert await drain(handle) == result(handled=1)


async def test_a_timeout_says_what_stands_in_the_way(create, drain, js):
    await create(GROUP, "s.a")
    [message] = await (await js.pull_subscribe_bind("G", "S")).fetch(timeout=30)
    with pytest.raises(TimeoutError, match=r"S\.G is not drained after 0.2 s: .* another member"):
        await drain(print, timeout_s=0.2)
    await message.nak()
    with pytest.raises(TimeoutError, match="the handler is still at work"):
        await drain(lambda message: asyncio.sleep(3600), timeout_s=0.2)


async def test_a_timeout_names_a_dead_letter_that_has_no_stream(create, drain, jetray_broker, js):
    await create({"jetray.dead_letter": "nowhere"}, "s.a")
    [message] = await (await js.pull_subscribe_bind("G", "S")).fetch(timeout=30)
    await message.term()
    await jetray_broker.advance(5)
    with pytest.raises(TimeoutError, match="a dead letter cannot be stored: no stream"):
        await drain(print, timeout_s=0.2)


async def test_a_missing_or_paused_group_is_named(create, drain, js):
    with pytest.raises(WorkerError, match=r"S\.G: stream not found"):
        await drain(print)
    await create(GROUP, "s.a")
    await js.pause_consumer("S", "G", "2200-01-01T00:00:00Z")
    with pytest.raises(WorkerError, match="paused"):
        await drain(print)
