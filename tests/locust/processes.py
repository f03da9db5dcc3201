"""Starts the `locust` command."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

from loadtest.brokers import ROOT, free_ports

ENV = {name: value for name, value in os.environ.items() if not name.startswith("NATS_")}


@contextmanager
def locust(directory, log, *options):
    """Run Locust in `directory`, with its log in the file `log`, and its output in `log`.out."""
    with (
        (directory / log).open("w") as stderr,
        (directory / f"{log}.out").open("w") as stdout,
        subprocess.Popen(
            [sys.executable, "-m", "locust", *options],
            cwd=directory,
            env=ENV | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
        ) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def master_options():
    [port] = free_ports(1)
    return "--master-bind-host=127.0.0.1", f"--master-bind-port={port}", f"--master-port={port}"
