"""Runs one seed of one scenario."""

import gc
import logging
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

from tests.sim.fakes.world import Violation, World
from tests.sim.scenarios import SCENARIOS


@dataclass
class Outcome:
    scenario: str
    seed: int
    failure: str | None
    reached: Counter
    digest: int
    cpu_s: float
    brief: bool = False

    def __str__(self):
        replay = f"python -m tests.sim --scenario {self.scenario} --first {self.seed} --seeds 1"
        replay += " --brief" * self.brief
        return f"{self.scenario}, seed {self.seed}: {self.failure}\n  replay: {replay} --trace"


def simulate(scenario, seed, trace=None, trace_envelopes=False, brief=False):
    world = World(f"{scenario} {seed}" + " brief" * brief, trace, trace_envelopes, brief)
    failure, start_s = None, time.process_time()
    try:
        with _logging_to(world), without_gc():
            try:
                SCENARIOS[scenario](world).run()
            finally:
                world.end()
    except Violation as violation:
        failure = f"at {world.now_s:.3f} s, {violation}"
    except Exception as error:  # in a real actor this would end the process
        frames = "".join(traceback.format_tb(error.__traceback__)[-5:])
        failure = f"at {world.now_s:.3f} s, {error!r}\n{frames.rstrip()}"
    cpu_s = time.process_time() - start_s
    return Outcome(scenario, seed, failure, world.reached, world.digest, cpu_s, brief)


@contextmanager
def without_gc():
    """Nearly all the cycles that a run makes live until it ends."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def _logging_to(world):
    handler, logger = logging.Handler(), logging.getLogger("jetray")

    def emit(record):
        world.log(f"log: {record.getMessage()}")
        if record.exc_info and record.name.startswith("jetray.gateway"):
            raise record.exc_info[1]  # from an API call's handler, which the gateway survives

    handler.emit = emit
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
