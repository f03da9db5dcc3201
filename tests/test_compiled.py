"""Building the compiled modules, in a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tools

ROOT = Path(__file__).parent.parent


@pytest.fixture
def copy(tmp_path):
    unwanted = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "jetray", tmp_path / "jetray", ignore=unwanted)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def python(directory, *arguments, **env):
    env = os.environ | {"JETRAY_COMPILED": "1"} | env
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=directory, env=env, text=True).strip()


def is_compiled(directory, **env):
    asking = "from jetray.protocol import speedups as m; print(m.COMPILED, m.__file__)"
    compiled, file = python(directory, "-c", asking, **env).split(maxsplit=1)
    assert Path(file).is_relative_to(directory)
    return compiled == "True"


def test_a_build_is_used_only_while_its_source_is_unchanged(copy):
    tools.require_program("cc")
    python(copy, "setup.py", "build_ext", "--inplace")
    assert is_compiled(copy)
    assert not is_compiled(copy, JETRAY_COMPILED="0")
    for name in ("speedups.py", "speedups.pxd"):
        source = copy / "jetray" / "protocol" / name
        text = source.read_text()
        source.write_text(text + "# edited\n")
        assert not is_compiled(copy)
        source.write_text(text)
        assert is_compiled(copy)


def test_without_a_compiler_the_build_succeeds_and_the_source_runs(copy):
    python(copy, "setup.py", "build_ext", "--inplace", CC="/no/such/compiler")
    assert not is_compiled(copy)
