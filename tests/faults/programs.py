"""The Go programs: `clients` and `linearize`."""

import subprocess
from pathlib import Path

from loadtest.brokers import ROOT


def build(pattern="./..."):
    """Returns the directory that holds them."""
    directory = ROOT / "build" / "faults"
    command = ["go", "build", "-o", f"{directory}/", pattern]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    return directory
