"""Installs this checkout from a wheel and from a git URL, with a C compiler and without."""

import argparse
import shutil
import tempfile

from loadtest.brokers import ROOT
from tests.install import checks
from tests.install.environments import METHODS, InstallMethod, install_all

INSTALLED = ROOT / "build" / "installed"  # a link to the environments, between the two phases
# The other two are shown to have the same files.
SHORT = [InstallMethod("wheel", compiler=True), InstallMethod("git", compiler=False)]


def install():
    remove()
    INSTALLED.parent.mkdir(exist_ok=True)
    INSTALLED.symlink_to(tempfile.mkdtemp(prefix="jetray-install-"))
    install_all(INSTALLED.resolve())


def check(methods_to_run):
    for method in METHODS:
        home = INSTALLED.resolve() / str(method)
        checks.check_files(home, method)
        if method in methods_to_run:
            checks.check_imports(home, method)
            checks.check_main_job(home, method)
        print(
            f"{'ran the main job' if method in methods_to_run else 'has all its files'}: {method}",
            flush=True,
        )
    remove()


def remove():
    if INSTALLED.is_symlink():
        shutil.rmtree(INSTALLED.resolve(), ignore_errors=True)
        INSTALLED.unlink()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.install", description=__doc__)
    parser.add_argument(
        "--only", choices=["install", "run"], help="one phase; only installing needs a network"
    )
    parser.add_argument("--short", action="store_true", help="start Ray from two of the four")
    options = parser.parse_args()
    if options.only != "run":
        install()
    if options.only != "install":
        if not INSTALLED.exists():
            parser.error("nothing is installed; use --only install first")
        check(SHORT if options.short else METHODS)


main()
