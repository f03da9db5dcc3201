import pytest

from jetray.workers import Settings, WorkerError
from jetray.workers.pools.sizing import PoolSizer


def settings(**fields):
    return Settings(**({"stream": "S", "group": "G"} | fields))


def test_the_pool_follows_keys_within_its_bounds():
    def wanted(keys):
        return PoolSizer(settings(min_workers=1, max_workers=5, concurrency=10)).desired_workers(
            keys, 0
        )

    assert [wanted(keys) for keys in (0, 1, 10, 11, 50, 10**6)] == [1, 1, 1, 2, 5, 5]


def test_the_pool_grows_at_once_and_shrinks_after_a_lull():
    sizing = PoolSizer(settings(concurrency=1, idle_s=30))
    history = [(0, 2), (1, 8), (2, 0), (20, 3), (30, 0), (31, 0), (49, 0), (50, 0)]
    assert [sizing.desired_workers(keys, at_s) for at_s, keys in history] == [
        2,
        8,
        8,
        8,
        8,
        3,
        3,
        0,
    ]


def test_retries_back_off_up_to_a_limit():
    delays = map(settings(retry_s=2, max_retry_s=10).retry_delay_s, (1, 2, 3, 4, 10**6))
    assert list(delays) == [2, 4, 8, 10, 10]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"min_workers": 11}, "min_workers must be from 0 to 10, not 11"),
        ({"concurrency": 0}, "concurrency must be from 1"),
        ({"run": 257}, "run must be from 1 to 256"),
        ({"idle_s": float("nan")}, "idle_s must be"),
        ({"group": "a.b"}, "'a.b' is not a valid group name"),
        ({"resources": {"GPU": -1}}, "GPU must be at least 0"),
    ],
)
def test_bad_settings_are_refused_by_name(fields, words):
    with pytest.raises(WorkerError, match=words):
        settings(**fields)
