import json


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
