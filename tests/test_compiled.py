"""Building and loading compiled code. Most tests build a small stand-in for the package."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from jetray import compiled
from jetray.raft import leader
from tests.sim.run import simulate
from tests.sim.scenarios import SCENARIOS
from tests.support import tools

ROOT = Path(__file__).parent.parent

HOT = """\
from typing import Any

from msgspec import Struct, field

from jetray.cold import STEP, helper


class Point(Struct, tag="P", frozen=True):
    x: int = field(name="X")

    def fail(self) -> None:
        raise Missing(self.x)


class Wider(Struct):
    pad: int
    x: int


class Missing(OSError):
    pass


def next_x(point: Point | Wider) -> int:
    return point.x + STEP


def fail() -> None:
    Point(1).fail()


def read_global() -> Any:
    return helper


def read_x(owner: Any) -> Any:
    return owner.x


def read_any(owner: Any, name: str) -> Any:
    return getattr(owner, name)


def call_go(owner: Any) -> Any:
    return owner.go(1, more=2)


def is_a(value: Any, kind: Any) -> bool:
    return isinstance(value, kind)
"""

# Each function is one place in the code, with one cache. It is called until that cache is in use.
CACHES_FOLLOW_CHANGES = """
import abc, enum, types, pytest
from jetray import hot

def always(function, *arguments):
    first, *others = [function(*arguments) for _ in range(3)]
    assert others == [first, first]
    return first

assert always(hot.read_global) is len
hot.helper = abs
assert always(hot.read_global) is abs
del hot.helper
pytest.raises((KeyError, NameError), hot.read_global)

modules = [types.ModuleType("one"), types.ModuleType("other")]
classes = [type(name, (), {}) for name in ("One", "Other")]
for one, other in (modules, classes):
    one.x, other.x = [1], [2]
    assert [always(hot.read_x, each) for each in (one, other, one)] == [[1], [2], [1]]
    one.x = [3]
    assert always(hot.read_x, one) == [3]
    del one.x
    pytest.raises(AttributeError, hot.read_x, one)
Child = type("Child", (classes[1],), {})
assert always(hot.read_x, Child) == [2]
classes[1].x = staticmethod(abs)
assert always(hot.read_x, Child) is abs
Axis = enum.Enum("Axis", "x y")
assert always(hot.read_x, Axis) is Axis.x
assert [always(hot.read_any, 3, name) for name in ("real", "imag", "real")] == [3, 0, 3]
assert always(hot.read_any, 4, "real") == 4

class Slotted:
    __slots__ = ()
    def go(self, first, more): return "class", first, more
class Loose(Slotted): ...
loose = Loose()
assert always(hot.call_go, Slotted()) == always(hot.call_go, loose) == ("class", 1, 2)
loose.go = lambda first, more: "instance"
assert always(hot.call_go, loose) == "instance"
assert always(hot.call_go, Slotted()) == ("class", 1, 2)
Slotted.go = staticmethod(lambda first, more: "static")
assert always(hot.call_go, Slotted()) == "static"
del Slotted.go
pytest.raises(AttributeError, hot.call_go, Slotted())

class Narrower(hot.Wider): ...
class Virtual(abc.ABC): ...
Virtual.register(Narrower)
kinds = hot.Wider, hot.Point, Virtual, (int, hot.Wider), int | str, object
expected = [True, False, True, True, False, True]
assert [always(hot.is_a, Narrower(0, 0), kind) for kind in kinds] == expected
pytest.raises(TypeError, hot.is_a, 1, 2)
"""

STRUCTS_WORK = """
import traceback, msgspec, pytest
from jetray.hot import Missing, Point, Wider, fail, next_x

assert msgspec.json.encode(Point(1)) == b'{"type":"P","X":1}' and Point.__module__ == "jetray.hot"
pytest.raises(msgspec.ValidationError, msgspec.json.decode, b'{"X":"a"}', type=Point)
frames = traceback.extract_tb(pytest.raises(Missing, fail).tb)[-2:]
assert [frame.line for frame in frames] == ["Point(1).fail()", "raise Missing(self.x)"]

# One place in the code reads `x` of two classes, then of a changed class, then where it is unset.
wider = Wider(0, 5)
assert [next_x(each) for each in (Point(1), wider, wider, Point(2))] == [2, 6, 6, 3]
Point.x = property(lambda self: 10)
assert next_x(Point(1)) == 11
del wider.x
pytest.raises(AttributeError, next_x, wider)
"""

needs_build = pytest.mark.skipif(
    not compiled.in_use() and (os.environ.get("JETRAY_COMPILED") == "0" or "CI" not in os.environ),
    reason="nothing is compiled; run `make install`",
)


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "compiling", tmp_path / "compiling")
    (tmp_path / "jetray").mkdir()
    for name in ("setup.py", "pyproject.toml", "README.md", "jetray/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    lists = 'HOT, CYTHON_MODULES = ("jetray.hot",), ("jetray.loop",)\n'
    files = {
        "compiled.py": (ROOT / "jetray/compiled.py").read_text() + lists,
        "hot.py": HOT,
        "cold.py": "from typing import Final\nSTEP: Final = 1\nhelper = len\n",
        "loop.py": "",
        "loop.pxd": "",
    }
    for name, text in files.items():
        (tmp_path / "jetray" / name).write_text(text)
    return tmp_path


def python(directory, *arguments, status=0, **env):
    outer = {k: v for k, v in os.environ.items() if not k.startswith(("JETRAY_", "PYTHONPATH"))}
    env = outer | {"CFLAGS": "-O0", "PYTHONDONTWRITEBYTECODE": "1"} | env
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=directory, env=env, text=True, capture_output=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def build(directory, **options):
    return python(directory, "setup.py", "build_ext", "--inplace", **options)


def loaded(directory, **env):
    """Return whether `hot` and `loop` are compiled, and what `in_use` says."""
    code = "from jetray import compiled, hot, loop\n"
    code += "print(compiled.is_compiled(hot), compiled.is_compiled(loop), compiled.in_use())"
    return [word == "True" for word in python(directory, "-c", code, **env).split()]


def test_a_build_keeps_structs_whole_and_is_used_only_while_its_sources_are_unchanged(project):
    tools.require_program("cc")
    build(project)
    assert loaded(project) == [True, True, True]
    python(project, "-c", STRUCTS_WORK)
    python(project, "-c", CACHES_FOLLOW_CHANGES)
    assert loaded(project, JETRAY_COMPILED="0") == [False, False, False]
    for name, expected in {
        "hot.py": [False, True, False],
        "cold.py": [False, True, False],  # the library holds its constant
        "loop.pxd": [True, False, False],
    }.items():
        source = project / "jetray" / name
        text = source.read_text()
        source.write_text(text + "# edited\n")
        assert loaded(project) == expected
        source.write_text(text)

    for library in project.glob("jetray/*.so"):
        library.unlink()
    cached = {path: path.stat().st_ino for path in project.glob("build/cache/*")}
    build(project)
    assert loaded(project) == [True, True, True]
    assert {path: path.stat().st_ino for path in project.glob("build/cache/*")} == cached


def test_without_a_compiler_the_build_says_so_and_the_source_runs(project):
    assert "jetray will run interpreted" in build(project, CC="/no/such/compiler")
    assert loaded(project) == [False, False, False]
    python(project, "-c", STRUCTS_WORK)
    python(project, "-c", CACHES_FOLLOW_CHANGES)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def due_ns() -> float:\n    return 1\n", "jetray.hot.due_ns is a float"),
        ("import ray\nclass A(ray.B): ...\n", "jetray.hot.A has a base class of unknown type"),
    ],
)
def test_with_a_compiler_what_cannot_be_compiled_fails_the_build(project, source, complaint):
    tools.require_program("cc")
    (project / "jetray/hot.py").write_text(source)
    with (project / "jetray/compiled.py").open("a") as file:
        file.write("CYTHON_MODULES = ()\n")
    output = build(project, status=1)
    assert complaint in output and "set JETRAY_COMPILED=0" in output


def test_every_listed_module_exists():
    listed = (*compiled.HOT, *compiled.COLD, *compiled.CYTHON_MODULES)
    assert [name for name in listed if not importlib.util.find_spec(name)] == []


@needs_build
def test_every_hot_module_runs_compiled():
    modules = [importlib.import_module(name) for name in compiled.hot_modules()]
    assert len(modules) > 100
    assert [module for module in modules if not compiled.is_compiled(module)] == []


@needs_build
def test_a_patch_that_compiled_code_would_ignore_fails_its_test(monkeypatch):
    with pytest.raises(pytest.fail.Exception, match=r"RaftLeader\.flush"):
        monkeypatch.setattr(leader.RaftLeader, "flush", None)
    with pytest.raises(pytest.fail.Exception, match="NO_DEADLINE_NS"):
        monkeypatch.setattr("jetray.stream.state.expiry.NO_DEADLINE_NS", 0)
    with pytest.raises(pytest.fail.Exception, match="between"):
        mock.patch("jetray.stream.state.expiry.between").start()


@needs_build
def test_simulated_runs_are_the_same_compiled_and_interpreted():
    digests = "[simulate(name, 0, brief=True).digest for name in SCENARIOS]"
    code = f"from tests.sim.run import *; print({digests})"
    here = [simulate(name, 0, brief=True).digest for name in SCENARIOS]
    assert python(ROOT, "-c", code, JETRAY_COMPILED="0") == f"{here}\n"
