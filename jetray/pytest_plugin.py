"""The pytest plugin, with the fixture `jetray_broker`. See docs/guides/testing.md.

pytest loads this module in every run, so it imports the broker only for a test that asks for one.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jetray.testing import Broker


@pytest.fixture
def jetray_broker(monkeypatch: pytest.MonkeyPatch) -> Iterator["Broker"]:
    """A new, empty jetray broker in this process. `NATS_URL` is set to its `url` meanwhile."""
    from jetray.testing import Broker

    with Broker() as broker:
        monkeypatch.setenv("NATS_URL", broker.url)
        yield broker
