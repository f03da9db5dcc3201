"""Measures what TLS for clients costs."""

import os
import statistics
from pathlib import Path

import click
import trustme

from loadtest.bench.case import Case, start_jetray
from loadtest.bench.report import label
from loadtest.bench.workloads import NODES, default_messages, measure
from loadtest.brokers import scratch_directory

CASES = [
    Case(name, NODES, size_bytes, default_messages(name, size_bytes), client="nats.go")
    for name, size_bytes in [
        ("async", 128),
        ("sync", 128),
        ("consume", 128),
        ("core", 128),
        ("core", 16_384),
    ]
]


def write_certificates(home: Path) -> None:
    authority = trustme.CA()
    authority.cert_pem.write_to_path(home / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(home / "own.pem")


@click.command()
@click.option("--runs", default=3, help="How many runs each median is taken from.")
def main(runs: int) -> None:
    """Run some of the benchmark's workloads without TLS for clients and with it, in turns."""
    with scratch_directory() as home:
        write_certificates(home)
        os.environ["SSL_CERT_FILE"] = str(home / "ca.pem")  # for nats.go and nats-py
        config = "tls: {cert_file: own.pem, key_file: own.pem}"
        with (
            start_jetray(home / "plain", NODES) as plain,
            start_jetray(home / "tls", NODES, config) as secure,
        ):
            results = [measure({"plain": plain, "TLS": secure}, case, runs) for case in CASES]
    if not all(samples for result in results for samples in result.values()):
        raise SystemExit("a run failed: see above")
    for case, result in zip(CASES, results, strict=True):
        off, on = (statistics.median(each.per_s for each in side) for side in result.values())
        print(f"{label(case)}: {off:,.0f}/s; with TLS {on:,.0f}/s, {on / off:.0%}")
