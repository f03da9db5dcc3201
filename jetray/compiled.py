"""Loads the code that was compiled at install, but only while its source is unchanged.

A build's file name holds a digest of its sources. So Python's own importer never finds a build, and
after an edit neither does this one. `JETRAY_COMPILED=0` ignores all builds.
`docs/internals/compiling.md` describes how they are made.
"""

import hashlib
import os
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

# Cython compiles each from its Python source, with the C types of the `.pxd` beside it.
CYTHON_MODULES = (
    "jetray.protocol.speedups",
    "jetray.backup.format.loops",
    "jetray.stream.state.subjects.column_loops",
)

# mypyc compiles these modules and packages into one library, where calls are direct.
HOT = (
    "jetray.actors.envelope_router",
    "jetray.actors.replica",
    "jetray.actors.task_scope",
    "jetray.consumer",
    "jetray.gateway.api.gets",
    "jetray.gateway.api.ingress",
    "jetray.gateway.auth.authorizer",
    "jetray.gateway.auth.permissions",
    "jetray.gateway.client",
    "jetray.gateway.cluster",
    "jetray.gateway.gateway",
    "jetray.gateway.listener",
    "jetray.gateway.routing",
    "jetray.link",
    "jetray.protocol.framing",
    "jetray.protocol.headers",
    "jetray.protocol.number_columns",
    "jetray.protocol.publish_headers",
    "jetray.protocol.subjects",
    "jetray.raft",
    "jetray.replica",
    "jetray.store",
    "jetray.stream",
    "jetray.wire.bitmaps",
    "jetray.wire.envelope",
    "jetray.wire.histogram",
)
# The parts of those that no message passes through. They would only lengthen the build.
COLD = (
    "jetray.actors.replica.state_machines",
    "jetray.consumer.api",
    "jetray.gateway.client.info",
    "jetray.gateway.client.login",
    "jetray.gateway.cluster.push_interest",
    "jetray.link.handshake",
    "jetray.link.tls",
    "jetray.replica.cluster_info",
    "jetray.replica.transfer",
    "jetray.store.recovery",
    "jetray.stream.api.backup",
    "jetray.stream.api.calls",
    "jetray.stream.api.info",
    "jetray.stream.api.requests",
    "jetray.stream.consumers.requests",
)
LIBRARY = "jetray.native"
LIBRARY_ALIAS = "jetray__mypyc"  # the name under which its own code looks for it

_ROOT = Path(__file__).parent.parent
# No hot module imports these, even indirectly.
_ABOVE_HOT = ("cli", "client", "data", "locust", "testing", "workers")


def is_hot(module: str) -> bool:
    """Tell whether mypyc compiles a module. Packages' own `__init__.py` it never does."""

    def within(names: tuple[str, ...]) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for name in names)

    return (
        within(HOT)
        and not within(COLD + CYTHON_MODULES)
        and not module.endswith(".limits")  # the reference of settings is made from their source
        and (_ROOT / source_of(module)).exists()
    )


def hot_modules() -> list[str]:
    """Return the modules that mypyc compiles."""
    names = (path.removesuffix(".py").replace(os.sep, ".") for path in sources(LIBRARY))
    return [name for name in names if is_hot(name) and not name.endswith(".__init__")]


def source_of(module: str) -> Path:
    """Return a module's `.py`, relative to the directory that holds the package."""
    return Path(*module.split(".")).with_suffix(".py")


def sources(name: str) -> list[str]:
    """Return the files that `LIBRARY` or a Cython module is built from, relative like `source_of`.

    The library also depends on interpreted modules, since it holds their types and constants.
    """
    if name != LIBRARY:
        return [str(source_of(name).with_suffix(suffix)) for suffix in (".py", ".pxd")]
    found = []
    for folder, folders, files in os.walk(_ROOT / "jetray", followlinks=True):
        relative = os.path.relpath(folder, _ROOT)
        skipped = ("__pycache__", *(_ABOVE_HOT if relative == "jetray" else ()))
        folders[:] = [each for each in folders if each not in skipped]
        found += [
            os.path.join(relative, file)
            for file in files
            if file.endswith(".py") and file[:-3].isidentifier()
        ]
    return sorted(found)


def build_of(name: str) -> Path:
    """Return the path for a build of the present `sources`, relative like them."""
    digest = hashlib.sha256()
    for path in sources(name):
        with open(os.path.join(_ROOT, path), "rb", buffering=0) as file:
            digest.update(f"\0{path}\0".encode() + file.read())
    return source_of(name).with_suffix(f".{digest.hexdigest()[:16]}{EXTENSION_SUFFIXES[0]}")


def in_use() -> bool:
    """Tell whether this process runs the hot path compiled."""
    return _library() is not None and all(_spec_of_build(name) for name in CYTHON_MODULES)


def is_compiled(module: ModuleType) -> bool:
    """Tell whether a module was loaded from a build."""
    return hasattr(module, "__mypyc__") or str(module.__file__).endswith(EXTENSION_SUFFIXES[0])


def begin_module(namespace: dict[str, Any]) -> None:
    """Mark a module of the library, and point it at its source. Each calls this first."""
    namespace["__mypyc__"] = True
    namespace["__file__"] = str(_ROOT / source_of(namespace["__name__"]))


def define_class(namespace: dict[str, Any], line: int, text: str) -> None:
    """Run a class statement that mypyc left out of a module, as if it stood at its line there."""
    exec(compile("\n" * (line - 1) + text, namespace["__file__"], "exec"), namespace)


def _spec_of_build(name: str) -> ModuleSpec | None:
    if os.environ.get("JETRAY_COMPILED") == "0" or not (build := _ROOT / build_of(name)).exists():
        return None
    return spec_from_file_location(name, build)


@cache
def _library() -> ModuleType | None:
    if (spec := _spec_of_build(LIBRARY)) is None:
        return None
    library = sys.modules[LIBRARY_ALIAS] = module_from_spec(spec)
    return library


class _Importer:
    """Finds builds, and loads the library's modules."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in CYTHON_MODULES:
            return _spec_of_build(name)
        if name.startswith(HOT) and is_hot(name) and _library() is not None:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        library = sys.modules[LIBRARY_ALIAS]
        module: ModuleType = library.start(
            getattr(library, f"init_{spec.name.replace('.', '___')}")
        )
        return module

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: `create_module` has run the module."""


def prefer_builds() -> None:
    """Make `import` load a module's build, where an up-to-date one exists."""
    sys.meta_path.insert(0, _Importer())
