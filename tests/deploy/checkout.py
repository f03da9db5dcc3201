"""An operator's copy of the source, and the wheels from which test hosts install it."""

import shutil
import subprocess
import sys
import tomllib

import yaml

from loadtest.brokers import ROOT

WHEELS = ROOT / ".tools/wheels"  # test hosts have no network
RELEASE = "c42b996"  # 0.1.0
_NOT_SOURCE = shutil.ignore_patterns("__pycache__", "*.so")


def mounted_paths(cluster):
    return [path.removeprefix("./") for path in cluster["file_mounts"].values()]


def copy_source(target, source=ROOT):
    """Copy what cluster.yaml mounts, and that file, over whatever `target` has of them."""
    cluster = yaml.safe_load((source / "cluster.yaml").read_text())
    target.mkdir(exist_ok=True)
    for name in [*mounted_paths(cluster), "cluster.yaml"]:
        if (source / name).is_dir():
            shutil.rmtree(target / name, ignore_errors=True)
            shutil.copytree(source / name, target / name, symlinks=True, ignore=_NOT_SOURCE)
        else:
            shutil.copy(source / name, target / name)


def extract_release(target):
    target.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", target], input=archive, check=True)


def fetch_wheels(source=ROOT):
    """Download what pip needs to build and install a checkout."""
    project = tomllib.loads((source / "pyproject.toml").read_text())
    needed = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", f"--wheel-dir={WHEELS}"]
    subprocess.run([*pip, f"--constraint={source / 'requirements.lock'}", *needed], check=True)
