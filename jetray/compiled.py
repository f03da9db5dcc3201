"""Loads the modules that were compiled at install, each only while its source is unchanged.

A build's file name holds a digest of its source. So Python's own importer never finds a build, and
after an edit neither does this one. `JETRAY_COMPILED=0` ignores all builds.
"""

import hashlib
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

# Cython compiles each from its Python source, with the C types of the `.pxd` beside it, if any.
MODULES = (
    "jetray.gateway.routing.sublist",
    "jetray.protocol.speedups",
    "jetray.backup.format.loops",
)

_ROOT = Path(__file__).parent.parent


def sources(module: str) -> list[Path]:
    """Return a module's `.py` and any `.pxd`, relative to the directory that holds the package."""
    stem = Path(*module.split("."))
    return [path for path in map(stem.with_suffix, (".py", ".pxd")) if (_ROOT / path).exists()]


def build_of(module: str) -> Path:
    """Return the path for a build of the module's present source, relative like its sources."""
    text = b"".join((_ROOT / path).read_bytes() for path in sources(module))
    digest = hashlib.sha256(text).hexdigest()[:16]
    return Path(*module.split(".")).with_suffix(f".{digest}{EXTENSION_SUFFIXES[0]}")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in MODULES and (build := _ROOT / build_of(name)).exists():
            return spec_from_file_location(name, build)
        return None


def prefer_builds() -> None:
    """Make `import` load a module's build, where an up-to-date one exists."""
    if os.environ.get("JETRAY_COMPILED") != "0":
        sys.meta_path.insert(0, _Finder())
