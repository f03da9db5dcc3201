"""jetray answers as nats-server does. `python -m tests.e2e.differential` tries more seeds."""

import pytest

from loadtest.brokers import NatsServer
from tests.e2e.differential.compare import Comparison
from tests.e2e.differential.steps import steps_of
from tests.support.servers import Server


@pytest.mark.parametrize("seed", range(30))
async def test_one_replica_answers_as_nats_server(jetray_server, nats_server, seed):
    difference = await Comparison(jetray_server, nats_server).first_difference(steps_of(seed))
    assert difference is None, str(difference)


@pytest.mark.parametrize("seed", range(30, 42))
async def test_three_replicas_answer_as_one(jetray_cluster, nats_server, seed):
    comparison = Comparison(jetray_cluster, nats_server, replicas=3)
    difference = await comparison.first_difference(steps_of(seed))
    assert difference is None, str(difference)


async def test_planted_difference_is_found_and_shrunk(nats_server, tmp_path):
    with NatsServer(tmp_path, config='mappings: {"s.c": "s.d"}') as broker:
        async with Server(broker, is_jetray=False) as planted:
            comparison = Comparison(planted, nats_server, settle_s=0)
            create = "api", "STREAM.CREATE.S", {"name": "S", "subjects": ["s.>"]}
            publishes = [("publish", subject, "x", {}) for subject in ["s.b.x", "s.c", "s.b.y"]]
            look = "api", "STREAM.MSG.GET.S", {"last_by_subj": "s.c"}

            difference = await comparison.first_difference([create, *publishes, look])
            shrunk = await comparison.shrink(difference)

    assert shrunk.steps == [create, publishes[1], look]
