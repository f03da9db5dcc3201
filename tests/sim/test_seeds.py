"""The first seeds of every scenario keep the promises, and between them reach the rare paths."""

import os
import subprocess
import sys

import pytest

from tests.sim.run import simulate
from tests.sim.scenarios import SCENARIOS
from tests.sim.scenarios.batches import BOUNDARIES
from tests.sim.scenarios.disaster import Disaster
from tests.sim.scenarios.streams import Streams

SPARE_SEEDS = 40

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
    "state": (
        3,
        [
            "bad commit refused",
            "commit committed again",
            "commit retried: outbox full",
            "commit retried: overtaken",
            "group reset",
            "late ack",
            "late commit refused",
            "leader deposed",
            "member crashed",
            "members changed",
            "output repeated after the duplicate window",
            "run committed",
            "snapshot installed",
            "value read",
            "values listed",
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


def require_paths(scenario, seeds, paths, brief=False):
    """Run so many seeds, and then more while a path is left, since any change gives other runs."""
    for seed in range(seeds + SPARE_SEEDS):
        outcome = simulate(scenario, seed, brief=brief)
        assert not outcome.failure, str(outcome)
        paths = [path for path in paths if not outcome.reached[path]]
        if not paths and seed + 1 >= seeds:
            break
    assert paths == []


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_promises_hold_under_faults(scenario):
    require_paths(scenario, *PLAN[scenario])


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


class MoveToFastClock(Streams):
    """A stream with expiring messages is moved to a node whose clock is far ahead."""

    sizes, memory_share, moving_share = (1,), 0, 1

    def pick_config(self):
        return {"max_age": 2 * 10**9, "duplicate_window": 10**9}

    def extra_faults(self):
        return {}

    def begin(self):
        super().begin()
        (home,) = self.meta.placements[self.stream.group].target
        node = next(each for each in self.cluster.storage if each.id != home)
        node.clock_error_s = 1000
        self.world.reach("clock jump")
        self.meta.move(self.stream.group, [node.id])


class DisasterWithNoSpareNode(Disaster):
    """One node of four is lost and cannot be replaced, so meta removes it only by force."""

    sizes, moving_share, return_share = (4,), 0, 0

    def pick_lost(self, spared):
        return super().pick_lost(spared)[:1]

    def extra_faults(self):
        return {}


@pytest.mark.parametrize(
    ("scenario", "path"),
    [
        (MoveToFastClock, "clocks set for a removal"),
        (DisasterWithNoSpareNode, "node removed by force"),
    ],
)
def test_promises_hold_on_a_path_that_few_seeds_reach(scenario, path, monkeypatch):
    monkeypatch.setitem(SCENARIOS, scenario.__name__, scenario)
    require_paths(scenario.__name__, 2, [path], brief=True)
