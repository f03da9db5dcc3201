"""The pytest plugin, with the fixture `jetray_broker`. See docs/guides/testing.md.

pytest loads this module in every run, so it imports the broker only for a test that asks for one.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING

import pytest

from jetray.compiled import prefer_builds

if TYPE_CHECKING:
    from jetray.testing import Broker


class _PlainFinder:
    """Finds jetray's modules before pytest's own finder does.

    pytest rewrites the assertions in every module of a plugin's package, which would take seconds.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("jetray.") else None


sys.meta_path.insert(0, _PlainFinder())
prefer_builds()  # again, to come first


@pytest.fixture
def jetray_broker(monkeypatch: pytest.MonkeyPatch) -> Iterator["Broker"]:
    """A new, empty jetray broker in this process. `NATS_URL` is set to its `url` meanwhile."""
    with _collector_paused():
        from jetray.testing import Broker

    with Broker() as broker:
        monkeypatch.setenv("NATS_URL", broker.url)
        yield broker


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take a quarter of an import's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
