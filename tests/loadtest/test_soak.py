"""The soak's verdict, and its load in a small form that counts what is left behind."""

import asyncio
import gc
from collections import Counter

from jetray.consumer.machine import Consumer
from jetray.replica.replica import Replica
from jetray.store.store import Store
from jetray.stream.leader import StreamLeader
from jetray.stream.machine import Stream
from loadtest.brokers import Broker
from loadtest.scale.harness import Run
from loadtest.scale.soak import SETTINGS, Usage, leaks
from loadtest.scale.soak_load import Load
from tests.gateway.api.test_cluster import running
from tests.support.waiting import eventually

KINDS = {Replica, Store, Stream, StreamLeader, Consumer}


def test_each_figure_that_has_grown_is_named():
    before = Usage(1000, 390, 50)
    assert leaks(before, Usage(1010, 395, 20)) == []
    assert leaks(before, Usage(1050, 420, 50)) == [
        "memory_mb grew from 1,000.0 to 1,050.0",
        "open_files grew from 390.0 to 420.0",
    ]
    assert leaks(before, Usage(900, 390, 56)) == ["disk_mb grew from 50.0 to 56.0"]


async def test_the_load_leaves_no_replica_behind(tmp_path):
    def held():
        objects = Counter(filter(KINDS.__contains__, map(type, gc.get_objects())))
        return objects, sorted(tmp_path.glob("*/replicas/*"))

    async with running(tmp_path, 1, SETTINGS) as (cluster, server):
        load = Load(Run(Broker(tmp_path, cluster.ports), await server.connect(), 1))
        await load.set_up()
        gc.collect()
        before = held()
        assert before[1]
        for number in range(2):
            await asyncio.gather(*(work(number) for work, _ in load.rounds.values()))
        assert held() != before
        await eventually(lambda: held() == before, poll_s=0.5)
