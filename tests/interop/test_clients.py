"""The Go and JavaScript clients take the same tour, and must see the same on both brokers."""

import pytest

from tests.support import tools

TOURS = {
    "stream": [
        *("stored 1 false", "stored 2 false", "stored 1 true", "stored 3 false", "last milk"),
        *("pulled tea 2", "pulled milk 1", "pulled jam 1", "floor 3"),
        *("ordered tea", "ordered jam"),
    ],
    "kv": [
        *("stale true", "history 2 2", "history 3 3"),
        *("watched jam true", "watched milk true", "watched tea false", "keys jam milk", "get 4"),
    ],
    "copies": ["sourced tea", "mirrored $KV.shop.tea 1", "expired true"],
    "objects": ["size 5000000", "equal true", "listed small"],
}


@pytest.fixture(params=["nats_server", "jetray_cluster"])
def server(request):
    """A nats-server cluster may answer a get from a replica that lags, so one node stands in."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("part", TOURS)
async def test_go_client(server, go, part):
    assert (await go("tour", server.url, part, len(server.urls))).splitlines() == TOURS[part]


@pytest.mark.parametrize("part", TOURS)
async def test_javascript_client(server, part):
    tools.require((tools.INTEROP / "js" / "node_modules").exists(), "Node, and `make test`")
    script = tools.INTEROP / "js" / "tour.mjs"
    done = await tools.run("node", script, server.url, part, len(server.urls))
    assert done.stdout.splitlines() == TOURS[part]
