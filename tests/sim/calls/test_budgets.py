"""No path grows unnoticed, and the budgets follow each gain."""

import json

import pytest

from tests.sim.calls.__main__ import BUDGETS
from tests.sim.calls.count import measure
from tests.sim.calls.workloads import WORKLOADS

pytestmark = pytest.mark.interpreted

MOST, LEAST = 1.05, 0.85  # of a recorded figure
SLACK = 0.01  # per operation, for figures near zero


@pytest.mark.parametrize("workload", WORKLOADS)
def test_an_operation_costs_what_was_recorded(workload):
    recorded, figures = json.loads(BUDGETS.read_text())[workload], measure(workload).figures()
    assert figures["gateway calls"] > 0
    changed = [
        f"{name}: {value:.2f}, from {recorded[name]}"
        for name, value in figures.items()
        if not LEAST * recorded[name] - SLACK <= value <= MOST * recorded[name] + SLACK
    ]
    assert not changed, (
        f"See why with `python -m tests.sim.calls {workload} --top 30`."
        " If the change is meant, add `--record`."
    )
