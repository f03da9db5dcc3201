"""The `build_ext` command: builds the Cython modules and the mypyc library, or reuses a build.

Without a working C compiler it builds nothing and says so. With one, any failure is an error.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

from compiling import ROOT, BuildError, compiled
from compiling.translation import RUNTIME, translate

CYTHON_FLAGS = ["-O3", "-g0"]
LIBRARY_FLAGS = [
    "-O1",
    "-g0",
    "-DNDEBUG",
    "-w",
    "-fvisibility=hidden",
    "-fno-plt",
    "-fno-stack-protector",
]
UNITS = 8  # a compiler run for each module would spend most of its time on the common header
MAX_JOBS = 8  # each takes up to 1 GB of memory
MAX_CACHED_BUILDS = 16

NAMES = (*compiled.CYTHON_MODULES, compiled.LIBRARY)
EXTENSIONS = [Extension(name, sources=[]) for name in NAMES]


class BuildUnderDigest(build_ext):  # type: ignore[misc]
    """Names each build after a digest of its sources, and deletes the older builds."""

    extensions: list[Extension]

    def run(self) -> None:
        for name in NAMES:
            build = compiled.build_of(name)
            for root in (Path(), Path(self.build_lib)):
                for old in (root / build.parent).glob(f"{name.rpartition('.')[2]}.*{build.suffix}"):
                    if old.suffixes[0] != build.suffixes[0]:
                        old.unlink()
        super().run()

    def get_ext_filename(self, fullname: str) -> str:
        # setuptools asks by the whole name or by its last part, for a path of the same form.
        *package, _ = fullname.split(".")
        (name,) = (each for each in NAMES if f".{each}".endswith(f".{fullname}"))
        return str(Path(*package, compiled.build_of(name).name))

    def build_extensions(self) -> None:
        if reason := self._reason_not_to_compile():
            self.warn(f"jetray will run interpreted, which is slower: {reason}")
            self.extensions = []
        for extension in self.extensions:
            try:
                self._build_or_reuse(extension.name)
            except (BuildError, CCompilerError) as error:
                raise CompileError(
                    f"could not compile {extension.name}:\n{error}\n"
                    "To install jetray without compiling it, set JETRAY_COMPILED=0."
                ) from None

    def _reason_not_to_compile(self) -> str | None:
        if os.environ.get("JETRAY_COMPILED") == "0":
            return "JETRAY_COMPILED is 0"
        if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
            return "only CPython with the GIL can load a build"
        if self.compiler.compiler_type != "unix":
            return "the build needs a compiler like gcc or clang"
        with tempfile.TemporaryDirectory() as directory:
            probe = Path(directory, "probe.c")
            probe.write_text("#include <Python.h>\n")
            try:
                self.compiler.compile([str(probe)], directory)
            except CCompilerError:
                return "there is no C compiler, or Python's header files are missing"
        return None

    def _build_or_reuse(self, name: str) -> None:
        cache = Path(os.environ.get("JETRAY_BUILD_CACHE", "build/cache"))
        cached = cache / f"{self._toolchain_digest()}.{compiled.build_of(name).name}"
        if not cached.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as directory:
                self._build(name, Path(directory).resolve()).replace(cached)
        cached.touch()
        target = Path(self.get_ext_fullpath(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cached, target)
        newest_first = sorted(cache.glob(f"*{cached.suffix}"), key=os.path.getmtime, reverse=True)
        for old in newest_first[MAX_CACHED_BUILDS:]:
            old.unlink(missing_ok=True)

    def _toolchain_digest(self) -> str:
        """Digest all that a build depends on beside its sources."""
        compiler = self.compiler.compiler_so
        parts = [
            sys.version,
            compiler,
            subprocess.run([compiler[0], "--version"], capture_output=True).stdout,
            [version(tool) for tool in ("cython", "mypy", "msgspec", "pyroaring")],
            [path.read_bytes() for path in sorted((ROOT / "compiling").glob("*.*"))],
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _build(self, name: str, directory: Path) -> Path:
        before = compiled.build_of(name)
        if name == compiled.LIBRARY:
            files, flags = _library_files(directory), LIBRARY_FLAGS
        else:
            files, flags = _cython_files(name, directory), CYTHON_FLAGS
        if compiled.build_of(name) != before:
            raise BuildError("its sources were edited during the build")
        flags = flags + shlex.split(os.environ.get("CFLAGS", ""))

        def compile_one(file: Path) -> str:
            (built,) = self.compiler.compile(
                [str(file)],
                str(directory / file.stem),
                include_dirs=[str(RUNTIME), str(directory), str(ROOT / "compiling")],
                extra_postargs=flags,
            )
            return str(built)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_JOBS)) as pool:
            objects = list(pool.map(compile_one, files))
        library = Path(directory, before.name)
        self.compiler.link_shared_object(objects, str(library))
        return library


def _cython_files(name: str, directory: Path) -> list[Path]:
    source = Extension(name, [str(compiled.source_of(name))])
    (extension,) = cythonize([source], build_dir=str(directory), language_level=3)
    return [Path(file) for file in extension.sources]


def _library_files(directory: Path) -> list[Path]:
    """Translate the hot modules, and join their files into `UNITS` of about equal size."""
    modules, others = translate(directory)
    total = sum(file.stat().st_size for file in modules)
    units: dict[Path, str] = {}
    done = 0
    for file in modules:
        unit = directory / f"unit{done * UNITS // total}.c"
        units.setdefault(unit, '#include "inline_caches.h"\n')
        units[unit] += f'#include "{file.name}"\n'
        done += file.stat().st_size
    for unit, text in units.items():
        unit.write_text(text)
    return [*units, *others, ROOT / "compiling" / "start.c"]
