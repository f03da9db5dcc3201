"""Checks the permission bits of a file."""

from contextlib import suppress


def is_open_to_others(path):
    with suppress(FileNotFoundError):  # a running cluster may have deleted it
        return bool(path.stat().st_mode & 0o077)
    return False
