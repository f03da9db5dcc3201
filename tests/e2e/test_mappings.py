"""Subject mappings from the configuration file, as clients see them."""

import pytest

from jetray.config import config_file
from tests.gateway.api.test_cluster import running
from tests.gateway.api.test_streams import create

MAPPINGS = """
mappings:
  - src: orders.*
    dest: "orders.{{partition(3,1)}}.{{wildcard(1)}}"
  - {src: prices, dest: prices.v1, weight: 50}
  - {src: prices, dest: prices.v2, weight: 50}
  - {src: lost, dest: lost, weight: 0}
"""


async def test_streams_and_subscribers_on_any_node_see_the_mapped_subject(tmp_path):
    async with running(tmp_path, 3, MAPPINGS) as (_, server):
        publisher, reader = await server.raw(), await server.raw(1)
        await create(publisher, "TWO", subjects=["orders.2.*"])
        for subject in ("prices.*", "lost", "end"):
            await reader.sub(subject)
        await reader.flush()

        assert (await publisher.request("orders.customerid2")).json()["stream"] == "TWO"
        stored = await publisher.api("STREAM.MSG.GET.TWO", {"seq": 1})
        assert stored["message"]["subject"] == "orders.2.customerid2"

        for subject in [*["prices", "lost"] * 64, "end"]:
            await publisher.pub(subject)
        subjects = [(await reader.next_msg()).subject for _ in range(65)]
        assert (set(subjects[:-1]), subjects[-1]) == ({"prices.v1", "prices.v2"}, "end")


def test_bad_mapping_is_named_by_its_line():
    with pytest.raises(config_file.ConfigError, match=r"config:3: .*wildcard index out of range"):
        config_file.parse("mappings:\n  - {src: a, dest: b}\n  - {src: a.*, dest: b.$2}\n")
