"""Clean environments, each with this checkout installed in one of the ways that users do it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from loadtest.brokers import ROOT

UV = Path(sys.executable).with_name("uv")
# That of `make install`, whose build an install reuses if its sources and tools are the same.
BUILD_CACHE = str(ROOT / os.environ.get("JETRAY_BUILD_CACHE", "build/cache"))


class InstallMethod(NamedTuple):
    """One way to install jetray: from a wheel or a git URL, with a C compiler or without."""

    source: str
    compiler: bool

    def __str__(self):
        return f"{self.source}-{'with' if self.compiler else 'without'}-compiler"


METHODS = [
    InstallMethod(source, compiler) for compiler in (True, False) for source in ("wheel", "git")
]


WITH_EXTRAS = InstallMethod("wheel", compiler=True)  # and with what its users test with


def run(*command, cwd, **env):
    """Run a command that must succeed, and return its output.

    The command sees nothing of this checkout, or of the Python environment that runs it.
    """
    outer = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "JETRAY_", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=outer | env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def source_files():
    """What git would commit, so that changes which are not committed yet are tested too."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [Path(name) for name in listed.split("\0") if name and os.path.lexists(ROOT / name)]


def install_all(directory):
    with ThreadPoolExecutor(2) as pool:
        for method in pool.map(lambda method: _install(directory / str(method), method), METHODS):
            print(f"installed: {method}", flush=True)


def _install(home, method):
    source = home / "source"
    for name in source_files():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    env = {"JETRAY_BUILD_CACHE": BUILD_CACHE} if method.compiler else {"CC": str(home / "no-cc")}
    env["UV_BUILD_CONSTRAINT"] = str(ROOT / "requirements.lock")
    if method.source == "wheel":
        run(UV, "build", "--python", sys.executable, "--out-dir", home, cwd=source, **env)
        (wanted,) = home.glob("*.whl")  # which was built from the sdist
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run(*git, "init", cwd=source)
        run(*git, "add", "--all", cwd=source)
        run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", home, cwd=source)
        wanted = f"jetray @ git+{source.as_uri()}"
    run(UV, "venv", "--python", sys.executable, "venv", cwd=home)
    packages = [wanted]
    if method == WITH_EXTRAS:
        packages = [f"{wanted}[data,locust,object-store]", "mypy", "pytest", "pytest-asyncio"]
    pins = ["--constraints", ROOT / "requirements.lock"]
    run(UV, "pip", "install", "--python", "venv/bin/python", *pins, *packages, cwd=home, **env)
    shutil.rmtree(source)
    return method
