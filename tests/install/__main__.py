"""Installs this checkout from a wheel and from a git URL, with a C compiler and without."""

import argparse
import shutil
import tempfile

from loadtest.brokers import ROOT
from tests.install import checks, toolkit
from tests.install.environments import METHODS, WITH_EXTRAS, InstallMethod, install_all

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
            if method != WITH_EXTRAS:
                toolkit.check_missing_extras(home)
        print(
            f"{'ran the main job' if method in methods_to_run else 'has all its files'}: {method}",
            flush=True,
        )
    toolkit.check_tests_and_types(home := INSTALLED.resolve() / str(WITH_EXTRAS))
    if methods_to_run == METHODS:
        toolkit.check_guides(home)
    print(f"used the toolkit: {WITH_EXTRAS}")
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
    parser.add_argument(
        "--short", action="store_true", help="start Ray from two of the four, and run no guide"
    )
    options = parser.parse_args()
    if options.only != "run":
        install()
    if options.only != "install":
        if not INSTALLED.exists():
            parser.error("nothing is installed; use --only install first")
        check(SHORT if options.short else METHODS)


main()
