"""The table of medians and ratios, as Markdown."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich import box
from rich.table import Table

from loadtest.bench.case import Case, Sample

JETRAY = "jetray"
# Where a client waits for each answer, latency is what it feels.
TIMED = {"sync", "atomic", "connections", "half-load", "kv-put", "kv-get"}
# By broker, then by case. A case that failed has no samples.
Results = Mapping[str, Mapping[Case, Sequence[Sample]]]

MEASURES: dict[str, Callable[[Sample], float | None]] = {
    "msgs/s": lambda sample: sample.per_s,
    "p50 µs": lambda sample: sample.p50_us,
    "p99 µs": lambda sample: sample.p99_us,
}


def label(case: Case) -> str:
    parts = [f"atomic of {case.batch}" if case.workload == "atomic" else case.workload]
    if case.workload != "core":
        parts.append(f"R{case.replicas}")
    parts.append(f"{case.size_bytes} B")
    if case.clients > 1:
        parts.append(f"{case.clients} clients")
    return ", ".join(parts)


def _median(samples: Sequence[Sample], measure: str) -> float | None:
    values = [value for value in map(MEASURES[measure], samples) if value is not None]
    return statistics.median(values) if values else None


def _figure(value: float | None) -> str:
    return "failed" if value is None else f"{value:,.0f}"


def rows(results: Results) -> Iterator[list[str]]:
    """Each ratio is jetray's median over the rival's."""
    baselines = [name for name in results if name != JETRAY]
    for case, samples in results[JETRAY].items():
        for measure in MEASURES if case.workload in TIMED else ["msgs/s"]:
            ours = _median(samples, measure)
            row = [label(case), measure, _figure(ours)]
            for baseline in baselines:
                theirs = _median(results[baseline][case], measure)
                row += [_figure(theirs), f"{ours / theirs:.2f}" if ours and theirs else ""]
            yield row


def table(results: Results) -> Table:
    shown = Table("Workload", "Measure", box=box.MARKDOWN)
    for name in results:
        for heading in [name] if name == JETRAY else [name, "ratio"]:
            shown.add_column(heading, justify="right")
    for row in rows(results):
        shown.add_row(*row)
    return shown
