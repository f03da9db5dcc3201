"""The simulator finds each planted bug, and says how to replay it."""

import re

import pytest

from tests.sim.planted import BUGS
from tests.sim.run import simulate

pytestmark = pytest.mark.interpreted

MOST_SEEDS = 2000


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug_is_caught(name):
    bug = BUGS[name]
    seeds = range(bug.first_seed, bug.first_seed + MOST_SEEDS)
    with bug.planted():
        outcomes = (simulate(bug.scenario, seed, brief=bug.brief) for seed in seeds)
        caught = next((o for o in outcomes if re.search(bug.symptom, o.failure or "")), None)
    assert caught is not None, f"none of {MOST_SEEDS} seeds shows it"
    assert f"--scenario {bug.scenario} --first {caught.seed} " in str(caught)
    assert simulate(bug.scenario, caught.seed, brief=bug.brief).failure is None
