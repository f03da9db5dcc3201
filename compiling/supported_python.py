"""Exits with one line if jetray cannot be installed for the Python that runs this.

The Makefile and `setup.py` run it first, so it must work on old Pythons, and import only the
standard library. The newest version, and the platforms, are those that Ray has wheels for.
"""

import platform
import sys

OLDEST, NEWEST = (3, 11), (3, 14)  # as `requires-python` in pyproject.toml


def problem() -> str:
    """Return why jetray cannot be installed here, or "" if it can."""
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        return (
            "jetray needs Ray, which has no build for Intel Macs. Use Linux, in a container if you"
            " like, or on Apple silicon a Python for arm64"
        )
    if not OLDEST <= sys.version_info[:2] <= NEWEST:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST))
        return (
            f"jetray needs Python {oldest} to {newest}, and {sys.executable} is"
            f" {platform.python_version()}. Use another, as in"
            f" `make install PYTHON=python{newest}`"
        )
    return ""


if __name__ == "__main__":
    sys.exit(f"Error: {problem()}" if problem() else 0)
