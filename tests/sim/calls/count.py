"""Runs a workload, and counts the calls of jetray's own functions in each kind of actor."""

import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jetray
from tests.sim.calls.bed import Testbed
from tests.sim.calls.workloads import WORKLOADS
from tests.sim.fakes.cluster import Actor
from tests.sim.fakes.world import World
from tests.sim.run import without_gc

KINDS = "gateway", "stream", "consumer"
_SOURCE = f"{Path(jetray.__file__).parent}/"
_INLINED = "<listcomp>", "<dictcomp>", "<setcomp>"  # they are no calls from Python 3.12 on
_AFTERMATH_S = 0.05  # in which followers catch up, and the last acks commit


@dataclass
class Cost:
    """What one operation takes, summed over the three nodes."""

    calls: dict  # kind of actor: a `Counter` of functions
    syncs: Counter  # by kind of actor
    envelopes: float
    seconds: float  # simulated

    def figures(self):
        """Return the figures that have budgets."""
        calls = {f"{kind} calls": self.calls[kind].total() for kind in KINDS}
        return calls | {f"{kind} syncs": self.syncs[kind] for kind in KINDS[1:]}


@without_gc()
def measure(workload, seed=0):
    world = World(f"{workload} {seed}")
    bed, envelopes = Testbed(world), []
    count, start = WORKLOADS[workload](bed)
    bed.settle()
    bed.cluster.network.taps.append(lambda process, envelope: envelopes.append(None))
    syncs_before = _syncs(bed.cluster)
    with _counting(world) as counts:
        seconds = bed.finish(count, start)
        world.advance(_AFTERMATH_S)
    world.end()
    calls = {kind: Counter() for kind in KINDS}
    for process, codes in counts.items():
        kind = process.kind if isinstance(process, Actor) else process and process.address.mailbox
        for code, times in codes.items() if kind in KINDS else ():
            if code.co_filename.startswith(_SOURCE) and code.co_name not in _INLINED:
                name = f"{code.co_filename.removeprefix(_SOURCE)} {code.co_qualname}"
                calls[kind][name] += times / count
    syncs = Counter({kind: n / count for kind, n in (_syncs(bed.cluster) - syncs_before).items()})
    return Cost(calls, syncs, len(envelopes) / count, seconds / count)


def _syncs(cluster):
    syncs = Counter()
    for node in cluster.storage:
        for hosted in node.hosted.values():
            syncs[hosted.assignment.kind] += hosted.volume.syncs
    return syncs


@contextmanager
def _counting(world):
    """Count each start or resumption of a Python function, by the process whose turn it is."""
    counts = defaultdict(lambda: defaultdict(int))

    def on_call(frame, event, argument):
        counts[world.running][frame.f_code] += 1

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield counts
    finally:
        sys.settrace(outer)
