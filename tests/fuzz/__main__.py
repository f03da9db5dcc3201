"""Fuzzes each target in turn, guided by coverage. Inputs and findings are kept in build/fuzz."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

KEPT = Path(__file__).parents[2] / "build" / "fuzz"


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["jetray"]):
        from tests.fuzz.targets import TARGETS

    (target, seeds), corpus = TARGETS[name], KEPT / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [
        f"-max_total_time={seconds}",
        "-timeout=10",
        "-rss_limit_mb=512",
        f"-artifact_prefix={corpus}-",
    ]
    atheris.Setup([name, str(corpus), "-verbosity=0", "-print_final_stats=1", *flags], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return fuzz(*options.targets, options.seconds)

    from tests.fuzz.targets import TARGETS

    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"no target {unknown.pop()}; there are {', '.join(TARGETS)}")
    # libFuzzer ends its process, and sees no coverage in compiled modules.
    command = [sys.executable, "-m", "tests.fuzz", "--here", f"--seconds={options.seconds}"]
    env = {"JETRAY_COMPILED": "0"} | os.environ
    failed = []
    for name in options.targets or TARGETS:
        print(f"== {name}", flush=True)
        if subprocess.run([*command, name], env=env).returncode:
            failed.append(name)
    sys.exit(f"faults in: {', '.join(failed)}" if failed else 0)


main()
