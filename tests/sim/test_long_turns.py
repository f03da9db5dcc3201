"""No work for one stream holds its actor's loop for long, and the simulator would notice."""

from collections import deque

import pytest

from jetray.store.work import WorkCounter
from jetray.stream.state import contents
from tests.sim.run import simulate
from tests.sim.scenarios import SCENARIOS
from tests.sim.scenarios.large import LargeStream


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(SCENARIOS, "large", LargeStream)


def test_a_large_stream_makes_no_long_turn():
    outcome = simulate("large", 0)
    assert outcome.failure is None
    assert outcome.reached["restart from checkpoint"]


def open_in_one_turn(work, steps, units):
    deque(steps, maxlen=0)
    return True


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("owner", "name", "faulty"),
    [(WorkCounter, "run", open_in_one_turn), (contents, "STEP_SLICES", 64)],
)
def test_work_that_is_not_split_up_is_caught(owner, name, faulty, monkeypatch):
    monkeypatch.setattr(owner, name, faulty)
    assert "a long turn" in simulate("large", 0).failure
