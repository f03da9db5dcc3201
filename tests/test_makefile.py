"""What `make` does about an unsupported Python, and about steps that were interrupted."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from compiling import supported_python
from loadtest.brokers import ROOT

COPIED = ["Makefile", "pyproject.toml", "requirements.lock", "setup.py"]
COPIED += ["compiling/supported_python.py", "tests/interop/js/package-lock.json"]


@pytest.fixture
def checkout(tmp_path):
    for name in COPIED:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, tmp_path / name)
    return tmp_path


def make(checkout, *arguments):
    env = {"PATH": f"{checkout}:{os.environ['PATH']}"}
    return subprocess.run(
        ["make", *arguments], cwd=checkout, env=env, capture_output=True, text=True
    )


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def python_that_claims(path, claim):
    """A program that runs a script as this Python would, after the statement `claim`."""
    run = "runpy.run_path(sys.argv[1], run_name='__main__')"
    code = f"import platform, runpy, sys; {claim}; {run}"
    return script(path, f'#!/bin/sh\nexec "{sys.executable}" -c "{code}" "$@"\n')


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ("sys.version_info = (3, 10, 9)", "needs Python 3.11 to 3.14"),
        ("sys.version_info = (3, 15, 0)", "needs Python 3.11 to 3.14"),
        ("sys.platform, platform.machine = 'darwin', lambda: 'x86_64'", "no build for Intel Macs"),
    ],
)
def test_an_unsupported_python_is_one_line_and_makes_no_venv(checkout, claim, message):
    done = make(checkout, "install", f"PYTHON={python_that_claims(checkout / 'python', claim)}")
    said, _from_make = done.stderr.splitlines()
    assert done.returncode and message in said and not (checkout / ".venv").exists()


@pytest.mark.parametrize("claim", ["pass", "sys.version_info = (3, 9, 0)", None])
def test_a_venv_is_replaced_only_if_its_python_is_unsupported_or_gone(checkout, claim):
    for name in "pyvenv.cfg", "bin/uv", "installed":
        script(checkout / ".venv" / name, "")
    if claim:
        python_that_claims(checkout / ".venv/bin/python", claim)
    planned = make(checkout, "--dry-run", "install").stdout
    assert ("venv --clear" in planned) == ("uv pip install" in planned) == (claim != "pass")


def test_an_interrupted_npm_ci_is_repeated_and_a_finished_one_is_not(checkout):
    target = "tests/interop/js/node_modules/.installed"
    npm = '#!/bin/sh\nmkdir -p "$2/node_modules/half"\n'
    script(checkout / "npm", npm + "kill -9 $$")
    assert make(checkout, target).returncode
    script(checkout / "npm", npm)
    assert "npm --prefix" in make(checkout, "--dry-run", "--old-file=install", "test").stdout
    assert make(checkout, target).returncode == 0
    assert "npm --prefix" not in make(checkout, "--dry-run", "--old-file=install", "test").stdout


def test_the_check_agrees_with_requires_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = [n for n in range(30) if f"3.{n}" in SpecifierSet(project["requires-python"])]
    assert ((3, allowed[0]), (3, allowed[-1])) == (supported_python.OLDEST, supported_python.NEWEST)
