"""The orbit.go extensions work on jetray: batches, counters and partitioned consumer groups."""

import json

import pytest


async def test_orbit_publishes_batches_and_counts(jetray_cluster, go):
    assert json.loads(await go("orbit", jetray_cluster.url)) == {
        "atomic": [50, 50],
        "stale": 10071,
        "large": [150, 100],
        "fast": [5150, 5000],
        "stored": 5150,
        "ticks": ["0", "1", "2"],
        "added": 3,
        "totals": {"hits.a": 3, "hits.b": 1},
    }


@pytest.mark.parametrize(("kind", "handlers"), [("static", "a1 a2 b1 b2"), ("elastic", "a b c")])
async def test_pcgroups_handle_each_key_in_order_while_members_change(
    jetray_cluster, go, kind, handlers
):
    seen = (await go("pcgroups", jetray_cluster.url, kind, 3)).splitlines()
    assert seen == ["unhandled 0", "early 0", f"handlers [{handlers}]"]
