"""`make loadtest`: a short headless Locust run that writes an HTML report."""

import subprocess
import sys
from contextlib import ExitStack

import click

from loadtest.brokers import ROOT, BrokerError, JetrayUp, scratch_directory

LOCUST = [sys.executable, "-m", "locust", "--locustfile", str(ROOT / "loadtest" / "locustfile.py")]
SHORT_RUN = [
    "--headless",
    "--only-summary",
    "--users=16",
    "--spawn-rate=16",
    "--run-time=20s",
    "--master-bind-host=127.0.0.1",
]
REPORT = "loadtest-report.html"


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--host", "-H", help="NATS URLs, with commas. [default: three nodes started here]")
@click.argument("locust_arguments", nargs=-1, type=click.UNPROCESSED)
def main(host: str | None, locust_arguments: tuple[str, ...]) -> None:
    """Run 16 Locust users for 20 seconds, unless LOCUST_ARGUMENTS say otherwise."""
    with ExitStack() as started:
        if host is None:
            home = started.enter_context(scratch_directory())
            try:
                host = ",".join(started.enter_context(JetrayUp(home)).urls)
            except BrokerError as error:
                raise click.ClickException(str(error)) from None
        options = [*SHORT_RUN, f"--host={host}", f"--html={REPORT}", *locust_arguments]
        sys.exit(subprocess.run([*LOCUST, *options]).returncode)


if __name__ == "__main__":
    main()
