"""Installs the source that this file is part of, on a host of `ray up`. cluster.yaml runs it.

Each version of the source gets a virtualenv of its own under `~/jetray-releases`, and
`~/jetray-venv` is pointed at it only once it works. So a failed install changes nothing, and no
running process has its files replaced. `releases.py` decides when a node switches to it.

This runs before anything is installed, so it uses only the standard library, and syntax that an
old Python can read far enough to be told that it is too old.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

RELEASES = "jetray-releases"  # in the home directory
INSTALLED = "jetray-venv"
SOURCE = "source"  # in a release's directory, beside its virtualenvs
KEPT_RELEASES = 3  # the newest, besides those in use

_COMPLETE = "complete"  # a file that only a working virtualenv has
_CHECK = "import jetray.cli.main, jetray.actors.ray.ray_actors"
# A process that is started through a link keeps importing from where the link pointed then.
_RESOLVE_LINKS = "import os, sys; sys.path[:] = map(os.path.realpath, sys.path)\n"


def main() -> None:
    source = Path(__file__).resolve().parents[2]
    if subprocess.call([sys.executable, "-B", str(source / "compiling/supported_python.py")]):
        sys.exit(1)  # it has said why
    try:
        venv = install(source, Path.home(), "python{}.{}".format(*sys.version_info))
    except subprocess.CalledProcessError:
        sys.exit("jetray was not installed, so this host keeps what it had")
    print(f"jetray is installed in {venv}")


def install(source: Path, home: Path, python: str) -> Path:
    """Install the source unless that has been done, and return its virtualenv."""
    releases, installed = home.resolve() / RELEASES, home / INSTALLED
    releases.mkdir(exist_ok=True)
    releases = releases.resolve()
    with (releases / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # hosts may share a home directory
        release = source.parent if source.parents[1] == releases else _take(source, releases)
        release.touch()
        venv = release / (f"{python}-compiled" if _can_compile() else python)
        if not (venv / _COMPLETE).exists():
            try:
                _build(release / SOURCE, venv, installed, python)
            except BaseException:
                shutil.rmtree(venv, ignore_errors=True)
                raise
        if installed.is_dir() and not installed.is_symlink():  # an ordinary virtualenv
            installed.rename(tempfile.mkdtemp(prefix="replaced-", dir=releases))
        point(installed, venv)
        _delete_unused(releases, installed)
    return venv


def point(link: Path, target: Path) -> None:
    """Create or change a symbolic link in one step."""
    staged = link.with_name(f"{link.name}.new")
    staged.unlink(missing_ok=True)
    staged.symlink_to(target)
    staged.replace(link)


def _take(upload: Path, releases: Path) -> Path:
    """Move an upload into the release that its digest names, and return that release.

    Ray's uploads delete nothing, so a file that the checkout has lost would otherwise stay.
    """
    release = releases / _digest(upload)
    if _digest(release / SOURCE) == release.name:
        shutil.rmtree(upload)
    else:  # it is missing, or a power cut has damaged it
        shutil.rmtree(release / SOURCE, ignore_errors=True)
        release.mkdir(exist_ok=True)
        shutil.move(upload, release / SOURCE)
    return release


def _digest(source: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(source.rglob("*")):
        if path.is_file():
            digest.update(b"\0%s\0" % os.fsencode(path.relative_to(source)) + path.read_bytes())
    return digest.hexdigest()[:16]


def _can_compile() -> bool:
    """Whether pip will compile the hot path. A host that gains a compiler installs anew."""
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    headers = Path(sysconfig.get_path("include"), "Python.h")
    wanted = os.environ.get("JETRAY_COMPILED") != "0"
    return wanted and headers.exists() and shutil.which(compiler) is not None


def _build(source: Path, venv: Path, previous: Path, python: str) -> None:
    shutil.rmtree(venv, ignore_errors=True)
    packages = Path("lib", python, "site-packages")
    if (previous / packages / "pip").is_dir() and (previous / "bin/python").exists():
        _clone(previous.resolve(), venv)
    else:
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    hook = venv / packages / "jetray-release.pth"
    hook.unlink(missing_ok=True)  # a clone shares it with the version that runs
    hook.write_text(_RESOLVE_LINKS)
    run = [str(venv / "bin/python"), "-P"]
    with tempfile.TemporaryDirectory(dir=venv) as scratch:  # pip builds inside the source
        copy = shutil.copytree(source, Path(scratch, SOURCE), symlinks=True)
        options = ["--quiet", "--disable-pip-version-check", "--constraint", "requirements.lock"]
        subprocess.run([*run, "-m", "pip", "install", *options, "."], check=True, cwd=copy)
    subprocess.run([*run, "-c", _CHECK], check=True)
    # Or a power cut could leave it marked complete, with empty files.
    subprocess.run(["sync", "-f", venv], check=True)
    (venv / _COMPLETE).touch()


def _clone(previous: Path, venv: Path) -> None:
    """Copy a virtualenv, so that the user's own packages stay, and pip has little to fetch.

    Packages are hard links, which is safe since pip replaces a file and never writes into it.
    """

    def copy_file(source: str, target: str) -> None:
        path = Path(source)
        if path.parent == previous / "bin" and b"\0" not in path.read_bytes():  # a script
            text = path.read_bytes()
            Path(target).write_bytes(text.replace(os.fsencode(previous), os.fsencode(venv)))
            shutil.copymode(source, target)
        elif path != previous / _COMPLETE:
            os.link(source, target)

    shutil.copytree(previous, venv, symlinks=True, copy_function=copy_file)


def _delete_unused(releases: Path, installed: Path) -> None:
    links = [installed, *(path for path in releases.iterdir() if path.is_symlink())]
    in_use = {link.resolve().parent for link in links}
    found = [path for path in releases.iterdir() if path.is_dir() and not path.is_symlink()]
    for release in sorted(found, key=os.path.getmtime)[:-KEPT_RELEASES]:
        if release not in in_use:
            for marker in release.glob(f"*/{_COMPLETE}"):
                marker.unlink()
            shutil.rmtree(release)


if __name__ == "__main__":
    main()
