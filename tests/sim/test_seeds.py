"""The first seeds of every scenario keep the promises, and between them reach the rare paths."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.sim.run import simulate
from tests.sim.scenarios import SCENARIOS
from tests.sim.scenarios.batches import BOUNDARIES

# scenario: (seeds, the paths that they must reach)
PLAN = {
    "replication": (
        120,
        [
            "blackout",
            "broken peer replaced",
            "checkpoint",
            "death within a turn",
            "failover",
            "file flip",
            "file remove",
            "file truncate",
            "leadership transfer",
            "leader isolated",
            "envelope lost",
            "envelope overtaken",
            "log lost",
            "log intact again",
            "members changed",
            "name change lost",
            "new epoch",
            "no responders",
            "read answered",
            "reading paused",
            "recovery without a node",
            "repair copies",
            "restart from checkpoint",
            "converged under reads",
            "snapshot installed",
            "sync failed",
            "vote log_lost",
            "write lost",
            "write refused",
            "write torn",
        ],
    ),
    "streams": (30, ["config updated", "duplicate acknowledged", "guarded write stored"]),
    "clocks": (
        8,
        [
            "clock set on a leader",
            "clocks corrected back",
            "clocks corrected forward",
            "leader's clock jump",
            "message expired",
            "shrunk to a corrected clock",
        ],
    ),
    "batches": (
        25,
        [
            *(f"batch voided after entry {count}" for count in range(1, BOUNDARIES + 1)),
            "batch repeated",
            "disk reclaimed under batches",
            "snapshot installed",
        ],
    ),
    "consumers": (
        20,
        ["ack confirmed", "dead letter", "ephemeral delivery", "push consumer", "redelivery"],
    ),
    "queues": (25, ["dead letter", "message gone by its confirmation"]),
    "groups": (
        15,
        ["dead letter", "key leased", "run leased", "parked key released", "parked key skipped"],
    ),
    "replays": (5, ["replay acked", "replay acked in a group", "replay failed again"]),
    "sources": (15, ["mirrored", "restart at rest", "sourced"]),
    "placement": (
        20,
        [
            "node gone for good",
            "replica deleted",
            "step interrupted",
            "step retargeted",
            "stream cancel move",
            "stream move",
            "stream update",
        ],
    ),
    "recovery": (40, ["forced recovery", "part of a checkpoint lost", "survived heavy damage"]),
    "disaster": (15, ["meta recovered by force", "stream recovered by force"]),
    "survivor": (
        8,
        [
            "candidacy yielded",
            "survivor cut off",
            "survivor abandoned",
            "survivor paused",
            "survivor's messages kept",
        ],
    ),
    "gathering": (
        12,
        ["guarded batch stored", "refused by a guard", "refused by a limit", "writes gathered"],
    ),
    "drafts": (
        5,
        [
            *(f"{call} after a write" for call in ("info", "get", "direct get", "new consumer")),
            "purge after a write",
            "probe after a write",
            "config over a draft",
            "transfer over a draft",
            "healthy rounds answered",
        ],
    ),
    "windows": (4, ["entry filled", "envelope filled", "window full"]),
    "fairness": (4, ["served during a flood"]),
    "directories": (4, ["follower's directory opened", "leader's directory opened"]),
    "gets": (
        12,
        ["get", "gets caught up", "local get", "local get behind", "local gets caught up"],
    ),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_promises_hold_under_faults(scenario):
    seeds, paths = PLAN[scenario]
    outcomes = [simulate(scenario, seed) for seed in range(seeds)]
    failures = [str(outcome) for outcome in outcomes if outcome.failure]
    assert not failures, "\n".join(failures)
    reached = sum((outcome.reached for outcome in outcomes), Counter())
    assert [path for path in paths if not reached[path]] == []


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_promises_hold_in_brief_runs(scenario):
    outcomes = [simulate(scenario, seed, brief=True) for seed in range(20)]
    assert [str(outcome) for outcome in outcomes if outcome.failure] == []


def test_a_seed_replays_whatever_the_hash_seed():
    digests = "[simulate(name, 1, brief=True).digest for name in SCENARIOS]"
    code = f"from tests.sim.run import *; print({digests})"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in ("1", "2")
    }
    assert len(outputs) == 1


def test_tracing_changes_nothing_and_seeds_differ():
    lines = []
    traced = simulate("streams", 1, lines.append, trace_envelopes=True)
    assert any("election won" in line for line in lines)
    assert traced.digest == simulate("streams", 1).digest != simulate("streams", 2).digest


@pytest.mark.parametrize(
    ("scenario", "seed", "path"),
    [
        ("streams", 110, "clocks set for a removal"),
        ("disaster", 325, "node removed by force"),
    ],
)
def test_promises_hold_on_a_path_that_few_seeds_reach(scenario, seed, path):
    outcome = simulate(scenario, seed, brief=True)
    assert not outcome.failure, str(outcome)
    assert outcome.reached[path]
