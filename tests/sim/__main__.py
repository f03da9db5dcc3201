"""python -m tests.sim --seeds N [--first S] [--scenario NAME] [--record FILE] [--trace]"""

import argparse
import gc
import sys
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import partial
from math import inf
from multiprocessing import get_context
from pathlib import Path

from tests.sim.record import Record
from tests.sim.run import simulate
from tests.sim.scenarios import SCENARIOS


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description="Run the simulator.")
    parser.add_argument("--seeds", type=int, default=200, help="how many, of each scenario")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="default: all")
    parser.add_argument("--brief", action="store_true", help="short runs, dense with faults")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run seeds in")
    parser.add_argument("--record", type=Path, help="note each seed here, and skip those noted")
    parser.add_argument("--seconds", type=float, default=inf, help="stop after about this long")
    parser.add_argument("--trace", action="store_true", help="print faults and elections")
    parser.add_argument("--envelopes", action="store_true", help="and every envelope that arrives")
    parser.add_argument("--paths", action="store_true", help="print how often rare paths ran")
    return parser.parse_args(arguments)


def run_one(options, job):
    trace = print if options.trace or options.envelopes else None
    return simulate(*job, trace=trace, trace_envelopes=options.envelopes, brief=options.brief)


def main(arguments=None):
    options = parse(arguments)
    scenarios = list(dict.fromkeys(options.scenario or SCENARIOS))
    seeds = range(options.first, options.first + options.seeds)
    record, reached = Record(options.record, options.brief), defaultdict(Counter)
    jobs = [(name, seed) for seed in seeds for name in scenarios if not record.has(name, seed)]
    end_s = time.monotonic() + options.seconds
    with get_context("fork").Pool(options.jobs) if options.jobs > 1 else nullcontext() as pool:
        for outcome in (pool.imap_unordered if pool else map)(partial(run_one, options), jobs):
            record.add(outcome)
            reached[outcome.scenario] += outcome.reached
            if outcome.failure:
                print(outcome, flush=True)
            if time.monotonic() >= end_s:
                break
    for name in scenarios:
        print(record.tally(name, [name], seeds))
        for path, count in sorted(reached[name].items()) if options.paths else ():
            print(f"{count:10}  {path}")
    if len(scenarios) > 1:
        print(record.tally("in all", scenarios, seeds))
    return int(any(line.failure for line in record.lines(scenarios, seeds)))


if __name__ == "__main__":
    gc.freeze()
    sys.exit(main())
