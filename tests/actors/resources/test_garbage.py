"""Closed replicas are freed at once, in slices, and without a look at the actor's other objects."""

import asyncio
import gc
import sys
from contextlib import contextmanager
from itertools import pairwise

import pytest

from jetray.actors.limits import FREE_OBJECT_BYTES, FREE_SLICE_BYTES
from jetray.actors.resources import garbage
from jetray.actors.resources.garbage import Sweeper
from jetray.actors.task_scope import TaskScope
from jetray.consumer.machine import Consumer
from jetray.store.disk.memory import MemoryDisk
from jetray.store.store import Store
from jetray.stream.machine import Stream
from tests.gateway.api.test_cluster import running
from tests.support.waiting import eventually


class Part:
    def __init__(self, **fields):
        self.itself = self
        vars(self).update(fields)


@contextmanager
def only_explicit_collections():
    """Make every object old, and yield the generations that are collected from then on."""
    generations = []

    def record(phase, info):
        generations.append(info["generation"])

    gc.collect()
    gc.disable()
    gc.callbacks.append(record)
    try:
        yield generations
    finally:
        gc.callbacks.remove(record)
        gc.enable()


def instances(*kinds):
    return [sum(type(each) is kind for each in gc.get_objects()) for kind in kinds]


@pytest.fixture
async def sweeper():
    scope = TaskScope(None)
    yield Sweeper(scope, ())
    scope.end()
    await scope.wait()


async def test_no_turn_frees_more_than_a_slice(sweeper):
    count = 200_000
    closed = [Part(table={n: b"%d" % n for n in range(count)})]
    closed[0].ids = [b"%d" % n for n in range(count)]
    closed[0].chunks = [{b"%d" % n: 0 for n in range(10, 20)} for _ in range(count // 8)]
    with only_explicit_collections() as generations:
        sweeper.discard(closed.pop())
        blocks = [sys.getallocatedblocks()]
        while sweeper.busy:
            await asyncio.sleep(0)
            blocks.append(sys.getallocatedblocks())
    freed = [before - after for before, after in pairwise(blocks)]
    assert max(freed) <= 3 * FREE_SLICE_BYTES // FREE_OBJECT_BYTES
    assert sum(each for each in freed if each > 100) > 4 * count
    assert 2 not in generations


async def test_what_is_still_in_use_is_left_whole(sweeper):
    plain, listed, part = {1: b"a"}, [1, 2], Part(items=[3])
    sweeper.discard(Part(plain=plain, listed=listed, part=part))
    await eventually(lambda: not sweeper.busy)
    assert (plain, listed, part.items, instances(Part)) == ({1: b"a"}, [1, 2], [3], [1])


async def test_an_object_that_is_in_use_a_little_longer_needs_no_full_collection(sweeper):
    in_use = [Part()]
    with only_explicit_collections() as generations:
        sweeper.discard(in_use[0])
        await eventually(lambda: generations)
        in_use.clear()
        await eventually(lambda: not sweeper.busy)
        assert instances(Part) == [0]
    assert 2 not in generations


async def test_an_object_that_older_garbage_refers_to_is_freed_too(sweeper, monkeypatch):
    monkeypatch.setattr(garbage, "FREE_PATIENCE_S", 0.3)
    closed = [Part()]
    holder = Part(held=closed[0])
    with only_explicit_collections():
        del holder
        sweeper.discard(closed.pop())
        await eventually(lambda: not sweeper.busy)
        assert instances(Part) == [0]


async def test_a_deleted_stream_and_its_consumers_are_freed_beside_others(tmp_path):
    kinds = Stream, Consumer, Store, MemoryDisk
    config = "actors: {stream_actors: 1, consumer_actors: 1}"
    async with running(tmp_path, 1, config) as (cluster, server):
        js = (await server.connect()).jetstream()

        async def use(name, storage):
            await js.add_stream(name=name, subjects=[f"{name}.*"], storage=storage)
            for number in range(20):
                await js.publish(f"{name}.{number}", headers={"Nats-Msg-Id": str(number)})
            await (await js.pull_subscribe(f"{name}.*", "durable")).fetch(5)
            await (await js.subscribe(f"{name}.*", ordered_consumer=True)).next_msg()

        await use("KEPT", "file")
        gc.collect()
        before = instances(*kinds)
        for storage in "memory", "file":
            await use(storage, storage)
        actors = cluster.machines[0].actors.values()
        with only_explicit_collections() as generations:
            assert all(now > then for now, then in zip(instances(*kinds), before, strict=True))
            for storage in "memory", "file":
                await js.delete_stream(storage)
            await eventually(lambda: instances(*kinds) == before, poll_s=0.2)
            await eventually(lambda: not any(actor.sweeper.busy for actor in actors))
        assert 2 not in generations
        assert (await js.publish("KEPT.1")).seq == 21
