"""Measures what TLS for clients costs."""

import os
import statistics
from pathlib import Path

import click
import trustme

from loadtest.bench.case import Case
from loadtest.bench.report import label
from loadtest.bench.workloads import NODES, RUN_BYTES, WORKLOADS, measure
from loadtest.brokers import JetrayUp, scratch_directory

CASES = [
    Case(name, NODES, size_bytes, min(WORKLOADS[name].messages, RUN_BYTES // size_bytes))
    for name, size_bytes in [
        ("async", 128),
        ("sync", 128),
        ("consume", 128),
        ("core", 128),
        ("core", 16_384),
    ]
]


def write_config(home: Path) -> Path:
    authority = trustme.CA()
    authority.cert_pem.write_to_path(home / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(home / "own.pem")
    (home / "tls.yaml").write_text("tls: {cert_file: own.pem, key_file: own.pem}\n")
    return home / "tls.yaml"


def rates(broker: JetrayUp, runs: int) -> list[float]:
    with broker:
        samples = [measure(broker, case, runs) for case in CASES]
    if not all(samples):
        raise SystemExit("a run failed: see above")
    return [statistics.median(sample.per_s for sample in each) for each in samples]


@click.command()
@click.option("--runs", default=3, help="How many runs each median is taken from.")
def main(runs: int) -> None:
    """Run some of the benchmark's workloads without TLS for clients, and then with it."""
    with scratch_directory() as home:
        plain = rates(JetrayUp(home / "plain", NODES), runs)
        os.environ["NATS_CA"] = str(home / "ca.pem")
        secure = rates(JetrayUp(home / "tls", NODES, "--config", str(write_config(home))), runs)
    for case, off, on in zip(CASES, plain, secure, strict=True):
        print(f"{label(case)}: {off:,.0f}/s; with TLS {on:,.0f}/s, {on / off:.0%}")
