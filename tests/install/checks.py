"""What must be true of each environment. None of this needs a network."""

import re
from contextlib import chdir
from pathlib import Path

from jetray.compiled import CYTHON_MODULES, hot_modules
from loadtest.brokers import ROOT, JetrayUp
from tests.install.environments import WITH_EXTRAS, run, source_files

_IMPORT_ALL = """
import importlib, pkgutil, sys, jetray.compiled
def walk(package):
    for found in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        if not found.name.endswith("__main__") and not found.name.startswith(tuple(sys.argv[1:])):
            module = importlib.import_module(found.name)
            print(found.name, jetray.compiled.is_compiled(module), module.__file__)
            if found.ispkg:
                walk(module)
walk(jetray)
"""
_PATCHING = ("jetray.locust",)  # gevent must be the first import of its process
_NEED_EXTRAS = "jetray.data.", "jetray.backup.storage.object_store", "jetray.pytest_plugin"


class InstalledCluster(JetrayUp):
    """`jetray up`, run from an installed environment and not from this checkout."""

    def commands(self):
        ((_, *arguments),) = super().commands()
        return [["env", "-u", "PYTHONPATH", self.directory / "venv/bin/jetray", *arguments]]


def check_files(home, method):
    """The package is the source, byte for byte, plus the Cython builds and the mypyc library."""
    (package,) = home.glob("venv/lib/*/site-packages/jetray")
    wanted = {
        name.relative_to("jetray") if name.parts[0] == "jetray" else name: (
            ROOT / name
        ).read_bytes()
        for name in source_files()
        if name.parts[0] in ("jetray", "actors", "gateway") and (ROOT / name).is_file()
    }
    found = {
        path.relative_to(package): path.read_bytes()
        for path in package.rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }
    differing = sorted({str(name) for name, _ in wanted.items() ^ found.items()})
    assert not differing, f"{method}: missing, added or changed: {differing}"
    builds = list(package.rglob("*.so"))
    expected = len(CYTHON_MODULES) + 1 if method.compiler else 0
    assert len(builds) == expected, f"{method} has the builds {builds}"


def check_imports(home, method):
    """Every module loads with the declared dependencies alone, compiled where it should be."""
    left_out = _PATCHING if method == WITH_EXTRAS else _PATCHING + _NEED_EXTRAS
    lines = run("venv/bin/python", "-c", _IMPORT_ALL, *left_out, cwd=home).splitlines()
    rows = [line.split(" ", 2) for line in lines]
    files = {name: Path(file) for name, _, file in rows}
    assert "jetray.gateway.gateway" in files
    assert all(file.is_relative_to(home) for file in files.values()), files
    compiled = {name for name, is_compiled, _ in rows if is_compiled == "True"}
    expected = {*CYTHON_MODULES, *hot_modules()} if method.compiler else set()
    assert compiled == expected, f"{method} runs {compiled} compiled"


def check_main_job(home, method):
    """The README's example, on three nodes: publish to three replicas, and consume."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "num_replicas=3" in example
    with chdir(home), InstalledCluster(home) as broker:  # Ray's workers import from where it starts
        example = example.replace("nats://127.0.0.1:4222", broker.urls[0])
        output = run("venv/bin/python", "-c", example, cwd=home)
    assert output == "stored as 1\ngot one tea\n", f"{method} says {output!r}"
