"""What TLS for clients costs: `python -m loadtest.measure.tls` runs workloads without and with it."""

import argparse
import os
import statistics
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="that each median is taken from")
    runs = parser.parse_args().runs
    with scratch_directory() as home:
        plain = rates(JetrayUp(home / "plain", NODES), runs)
        os.environ["NATS_CA"] = str(home / "ca.pem")
        secure = rates(JetrayUp(home / "tls", NODES, "--config", str(write_config(home))), runs)
    for case, without, with_tls in zip(CASES, plain, secure, strict=True):
        print(
            f"{label(case)}: {without:,.0f}/s; with TLS {with_tls:,.0f}/s, {with_tls / without:.0%}"
        )


if __name__ == "__main__":
    main()
