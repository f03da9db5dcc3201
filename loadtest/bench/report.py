"""The table of medians and ratios, as Markdown."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from loadtest.bench.case import Case, Sample

JETRAY = "jetray"
ABSENT = "\N{EN DASH}"
# These are compared by their median latency, and the others by their rate.
BY_LATENCY = {"sync", "pipeline", "get", "get-local", "request", "half-load"}
# By case, then by broker, jetray first. A broker that failed a case has no samples.
Results = Mapping[Case, Mapping[str, Sequence[Sample]]]


def label(case: Case) -> str:
    """Name a case by its workload, and by each parameter that is not the default."""
    usual = Case.usual(case.workload, case.messages)
    differences = {
        case.client: case.client != usual.client,
        f"{case.clients} clients": case.clients != usual.clients,
        f"batches of {case.batch}": case.batch != usual.batch,
        f"{case.size_bytes:,} B": case.size_bytes != usual.size_bytes,
        f"R{case.replicas}": case.replicas != usual.replicas,
        "traced": case.trace_header,
    }
    return ", ".join([f"`{case.workload}`", *filter(differences.get, differences)])


def describe(sample: Sample) -> str:
    """Return all that one run found, as a line."""
    parts = [f"{sample.per_s:,.0f}/s"]
    if sample.p50_us is not None:
        parts.append(f"p50 {sample.p50_us:,.0f} µs, p99 {sample.p99_us:,.0f} µs")
    if sample.plain_per_s:
        parts.append(f"a plain consumer {sample.plain_per_s:,.0f}/s")
    return "; ".join(filter(None, [*parts, sample.note, *sample.faults]))


def _median(samples: Sequence[Sample], measure: Callable[[Sample], float | None]) -> float | None:
    values = [value for value in map(measure, samples) if value]
    return statistics.median(values) if values else None


def _rounded(value: float | None, divisor: int = 1) -> str:
    """Write a number with three significant digits."""
    return f"{float(f'{value / divisor:.3g}'):,.10g}" if value else ABSENT


def _figure(case: Case, samples: Sequence[Sample]) -> str:
    if not samples:
        return "failed"
    rate = _rounded(_median(samples, lambda each: each.per_s)) + "/s"
    if case.workload not in BY_LATENCY:
        return rate
    latency = _rounded(_median(samples, lambda each: each.p50_us), 1000) + " ms"
    return f"{latency} at {rate}" if case.workload == "half-load" else latency


def _ratio(case: Case, ours: Sequence[Sample], theirs: Sequence[Sample]) -> str:
    if case.workload in BY_LATENCY:
        over, under = (_median(side, lambda each: each.p50_us) for side in (theirs, ours))
    else:
        over, under = (_median(side, lambda each: each.per_s) for side in (ours, theirs))
    return f"{over / under:.2f}" if over and under else ABSENT


def _row(case: Case, by_broker: Mapping[str, Sequence[Sample]]) -> list[str]:
    ours, *baselines = runs = by_broker.values()
    p99s = [_median(samples, lambda each: each.p99_us) for samples in runs]
    cpus = [_median(samples, lambda each: sum(us for _, us in each.cpu_us)) for samples in runs]
    return [
        label(case),
        *(_figure(case, samples) for samples in runs),
        *(_ratio(case, ours, theirs) for theirs in baselines),
        " / ".join(_rounded(p99, 1000) for p99 in p99s) if any(p99s) else ABSENT,
        " / ".join(map(_rounded, cpus)) if any(cpus) else ABSENT,
    ]


def lines(results: Results) -> Iterator[str]:
    """Yield the table, and then how a message group compares with a plain consumer."""
    names = list(next(iter(results.values())))
    headings = [*names, *(f"Ratio to {name}" for name in names[1:]), "p99, ms", "CPU, µs"]
    yield f"| Workload | {' | '.join(headings)} |"
    yield "|---|" + "--:|" * len(headings)
    for case, by_broker in results.items():
        yield f"| {' | '.join(_row(case, by_broker))} |"
    for case, by_broker in results.items():
        shares = [each.per_s / each.plain_per_s for each in by_broker[JETRAY] if each.plain_per_s]
        if shares:
            share = statistics.median(shares)
            yield f"\n{label(case)}: {share:.2f} times the rate of a plain consumer on jetray."
