"""The command `python -m loadtest.measure`, with one subcommand for each measurement."""

from importlib import import_module

import click

MEASUREMENTS = (
    "backlogs backup batches connections costs data kv recovery scaling sources startup tls toolkit"
    " totals values"
)

main = click.Group(
    commands={
        name: import_module(f"loadtest.measure.{name}").main for name in MEASUREMENTS.split()
    },
    help="Measure jetray at size. Each command but `batches` starts brokers of its own.",
    context_settings={"show_default": True},
)

if __name__ == "__main__":
    main()
