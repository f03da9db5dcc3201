"""The outcome of one check, and how a list of them is printed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import click
from msgspec import Struct

from jetray.cli.tables import counted, print_table
from jetray.terminal import plain

Result = Literal["ok", "warning", "failure"]


class Finding(Struct, frozen=True):
    """What one check found. The fields are the JSON of `jetray doctor --json`."""

    check: str
    result: Result
    detail: str
    advice: str = ""  # what to do, unless it is ok
    node: str = ""  # empty if it is about the whole cluster, or about this host


def show(findings: Sequence[Finding]) -> None:
    """Print every finding, then each piece of advice once, and then the totals."""
    first = 0 if any(each.node for each in findings) else 1
    rows = ([each.node or "all", each.check, each.result, each.detail] for each in findings)
    print_table(["Node", "Check", "Result", "Found"][first:], (row[first:] for row in rows))
    nodes_by_advice = defaultdict(list)
    for each in sorted(findings, key=lambda each: each.result != "failure"):
        if each.advice:
            nodes_by_advice[each.check, each.advice].append(each.node)
    if nodes_by_advice:
        click.echo("\nWhat to do:")
    for (check, advice), nodes in nodes_by_advice.items():
        where = f" on {', '.join(dict.fromkeys(nodes))}" if any(nodes) else ""
        click.echo(plain(f"- {check}{where}: {advice}"))
    failures, warnings = (sum(f.result == r for f in findings) for r in ("failure", "warning"))
    click.echo(f"\n{counted(failures, 'failure')}, {counted(warnings, 'warning')}")


def size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >> 30 else f"{size_bytes >> 20} MiB"


def duration(duration_s: float) -> str:
    return f"{duration_s:,.1f} s" if duration_s >= 1 else f"{duration_s * 1000:.2f} ms"
