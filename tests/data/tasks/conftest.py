"""One Ray for all the tests that `on_ray.py` has."""

import tempfile
from pathlib import Path

import pytest

from jetray.actors.ray.local_ray import start_local_ray


@pytest.fixture(scope="module")
def ray_logs():
    """Runs a Ray, and gives its directory. Its end kills all of this process's descendants."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, start_local_ray(Path(home), True):
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        yield Path(home)
        ray.shutdown()
