"""Chooses which installed release a host's Ray starts its processes from.

Ray is started through a link, so an install does not affect a running node. Its actors, and those
that replace them, keep their version until the link is switched. `install.py` makes the releases.
A jetray that was installed in any other way has no link, and these functions leave it as it is.
"""

import os
import sys
from pathlib import Path

from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.hosts import install


def source() -> Path | None:
    """Return the source that this process was installed from, if it runs from a release."""
    venv = _own_venv()
    return venv and venv.parent / install.SOURCE


def for_new_ray() -> str:
    """Make this process's release the active one, and return the Python to start Ray with."""
    if (venv := _own_venv()) is None:
        return sys.executable
    install.point(
        _link(venv, "started"), venv
    )  # Ray's own processes need it for as long as they run
    install.point(_link(venv, "active"), venv)
    return str(_link(venv, "active") / "bin/python")


def activate() -> None:
    """Have the running Ray start its next processes from this process's release."""
    require_same_ray()
    if venv := _own_venv():
        install.point(_link(venv, "active"), venv)


def require_same_ray() -> None:
    """Raise `DataDirError` unless this release has the Ray and Python that are running."""
    venv = _own_venv()
    if venv is None or not _link(venv, "started").exists():
        return
    running, installed = _runtime(_link(venv, "started")), _runtime(venv)
    if running != installed:
        raise DataDirError(
            f"this host runs {running}, and now has {installed} installed."
            " That change needs a full stop: run `jetray down`, then `ray up`"
        )


def _own_venv() -> Path | None:
    # Not `sys.prefix`, which may be a link that has been switched since this process started.
    packages = Path(install.__file__).resolve().parents[3]
    releases = (Path.home() / install.RELEASES).resolve()
    return packages.parents[2] if releases in packages.parents[4:5] else None


def _link(venv: Path, role: str) -> Path:
    """Return a link's path. It is named after the host, since hosts may share a home directory."""
    return venv.parents[1] / f"{role}-{os.uname().nodename}"


def _runtime(venv: Path) -> str:
    """Name a virtualenv's Ray and Python, as in `ray-2.61.0 on python3.11`."""
    found = venv.glob("lib/python*/site-packages/ray-*.dist-info")
    return ", ".join(f"{each.stem} on {each.parents[1].name}" for each in found)
