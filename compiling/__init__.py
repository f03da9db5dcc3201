"""Compiles jetray's hot path at install. `docs/internals/compiling.md` is the guide."""

import runpy
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parent.parent

# Read without importing `jetray`, which would load an older build.
compiled = SimpleNamespace(**runpy.run_path(str(ROOT / "jetray" / "compiled.py")))


class BuildError(Exception):
    """The sources cannot be compiled. The message says where and why."""
