"""python -m tests.sim --seeds N [--first S] [--scenario NAME] [--trace]"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.sim.run import simulate
from tests.sim.scenarios import SCENARIOS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description="Run the simulator.")
    parser.add_argument("--seeds", type=int, default=200, help="how many, of each scenario")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="default: all")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run seeds in")
    parser.add_argument("--trace", action="store_true", help="print faults and elections")
    parser.add_argument("--letters", action="store_true", help="and every letter that arrives")
    parser.add_argument("--paths", action="store_true", help="print how often rare paths ran")
    options = parser.parse_args()

    trace = print if options.trace or options.letters else None
    seeds = range(options.first, options.first + options.seeds)
    failures = 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for scenario in options.scenario or SCENARIOS:
            run = partial(simulate, scenario, trace=trace, trace_letters=options.letters)
            reached, failed = Counter(), 0
            for outcome in pool.map(run, seeds) if options.jobs > 1 else map(run, seeds):
                reached += outcome.reached
                if outcome.failure:
                    failed += 1
                    print(outcome, flush=True)
            print(f"{scenario}: {len(seeds) - failed} of {len(seeds)} seeds passed", flush=True)
            if options.paths:
                print("\n".join(f"{count:10}  {path}" for path, count in sorted(reached.items())))
            failures += failed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
