"""Runs the `jetray` command as `python -m jetray.cli`."""

from jetray.cli.main import main

main(prog_name="jetray")
