"""Programs that tests need besides Python. Without one a test skips, but in CI it fails."""

import asyncio
import functools
import os
import shutil
import subprocess

import pytest

from loadtest.brokers import ROOT, TOOLS

INTEROP = ROOT / "tests" / "interop"
OLD_NATS_SERVER = TOOLS.parent / "debian" / "usr" / "sbin" / "nats-server"
SEAWEEDFS = TOOLS.parent / "seaweedfs" / "bin" / "weed"
RUN_TIMEOUT_S = 120


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_program(name):
    require(shutil.which(name), f"{name} on the PATH")


def require_root():
    require(os.geteuid() == 0, "root")


def pinned(name):
    """The path of nats-server or the nats CLI."""
    require((TOOLS / name).exists(), f"{name}, which `make tools` builds with Go")
    return TOOLS / name


def old_nats_server():
    """The path of Debian 12's nats-server 2.9.10, which is unpacked and on no PATH."""
    require(OLD_NATS_SERVER.exists(), "Debian's nats-server, which `.ci/old-nats-server` unpacks")
    return OLD_NATS_SERVER


def seaweedfs():
    """The path of SeaweedFS, which has an S3 server."""
    require(SEAWEEDFS.exists(), "SeaweedFS, which `make tools` installs with micromamba")
    return SEAWEEDFS


@functools.cache
def build_go(name):
    """Builds the program in tests/interop/<name>, and returns its path."""
    require_program("go")
    worker = os.environ.get("PYTEST_XDIST_WORKER", "alone")  # one may build while another runs
    program = TOOLS.parent / "interop" / worker / name
    built = subprocess.run(
        ["go", "build", "-o", program, f"./{name}"], cwd=INTEROP, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    return program


async def run(*command, stdin="", check=True, **options):
    """Runs a program while the event loop goes on, so that an in-process cluster can serve it."""
    done = await asyncio.to_thread(
        subprocess.run,
        [str(part) for part in command],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=RUN_TIMEOUT_S,
        **options,
    )
    assert not (check and done.returncode), f"{done.args}:\n{done.stdout}{done.stderr}"
    return done
