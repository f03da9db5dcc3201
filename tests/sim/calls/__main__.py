"""python -m tests.sim.calls [WORKLOAD ...] [--top N] [--seed S] [--record]"""

import argparse
import json
import os
from pathlib import Path

BUDGETS = Path(__file__).with_name("budgets.json")


def make_parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.sim.calls", description="Count the calls and syncs per operation."
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--top", type=int, default=0, help="list this many functions of each actor")
    parser.add_argument("--seed", type=int, default=0, help="of the delays")
    parser.add_argument("--record", action="store_true", help="make these counts the budgets")
    return parser


def main(arguments=None):
    os.environ["JETRAY_COMPILED"] = "0"  # before jetray is imported: compiled calls are not seen
    from tests.sim.calls.count import KINDS, measure
    from tests.sim.calls.workloads import WORKLOADS

    parser = make_parser()
    options, recorded = parser.parse_args(arguments), json.loads(BUDGETS.read_text())
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is none of the workloads: {', '.join(WORKLOADS)}")
    costs = {name: measure(name, options.seed) for name in options.workloads or WORKLOADS}
    for name, cost in costs.items() if options.top else ():
        for kind in KINDS:
            if cost.calls[kind]:
                print(f"{name}, {kind}: {cost.calls[kind].total():.1f} calls per operation")
            for function, calls in cost.calls[kind].most_common(options.top):
                print(f"{calls:10.2f}  {function}")
    rows = {
        name: {"all calls": sum(each.total() for each in cost.calls.values())}
        | cost.figures()
        | {"envelopes": cost.envelopes, "simulated us": cost.seconds * 1e6}
        for name, cost in costs.items()
    }
    print(f"{'':9}", *(f"{column:>14}" for column in next(iter(rows.values()))))
    for name, row in rows.items():
        print(f"{name:9}", *(f"{value:14.2f}" for value in row.values()))
    if options.record:
        for name, cost in costs.items():
            recorded[name] = {figure: round(value, 3) for figure, value in cost.figures().items()}
        BUDGETS.write_text(json.dumps(recorded, indent=2) + "\n")


if __name__ == "__main__":
    main()
