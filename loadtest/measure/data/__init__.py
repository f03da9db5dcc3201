"""Measures `read_stream` and `write_stream`. `command` starts the brokers, and runs `script`."""

from loadtest.measure.data.command import main

__all__ = ["main"]
