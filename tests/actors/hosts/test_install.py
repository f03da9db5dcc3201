"""The hosts' installer, with the real venv and pip, on a source small enough to be quick."""

import os
import subprocess
import sys

import pytest

from jetray.actors.hosts import install
from loadtest.brokers import ROOT

BACKEND = """
import pathlib, zipfile

def build_wheel(directory, *_, **__):
    name = "jetray-0-py3-none-any.whl"
    with zipfile.ZipFile(pathlib.Path(directory, name), "w") as wheel:
        for path in pathlib.Path("jetray").rglob("*.py"):
            wheel.write(path)
        for file, text in {
            "METADATA": "Metadata-Version: 2.1\\nName: jetray\\nVersion: 0",
            "WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true",
            "entry_points.txt": "[console_scripts]\\njetray = jetray.cli.main:main",
            "RECORD": "",
        }.items():
            wheel.writestr(f"jetray-0.dist-info/{file}", text)
    return name
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def upload_and_install(home, main):
    upload = home / "jetray-upload"
    files = {
        "pyproject.toml": PROJECT,
        "backend.py": BACKEND,
        "requirements.lock": "",
        "jetray/__init__.py": "",
        "jetray/cli/main.py": main,
        "jetray/actors/ray/ray_actors.py": "",
    }
    for name in "actors/hosts/install.py", "compiling/supported_python.py":
        files[name] = (ROOT / name).read_text()
    for name, text in files.items():
        (upload / name).parent.mkdir(parents=True, exist_ok=True)
        (upload / name).write_text(text)
    environment = os.environ | {"HOME": str(home), "PIP_NO_INDEX": "1"}
    command = [sys.executable, upload / "actors/hosts/install.py"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def output_of(*command):
    return subprocess.check_output(command, text=True, cwd="/").strip()


def test_an_install_never_changes_what_runs_or_what_worked(tmp_path):
    link = tmp_path / install.INSTALLED
    assert upload_and_install(tmp_path, "def main(): print('first')").returncode == 0
    first = link.resolve()
    [packages] = first.glob("lib/*/site-packages")
    (packages / "users_own.py").touch()
    late_import = "print(flush=True); input(); from jetray.cli.main import main; main()"
    running = subprocess.Popen(
        [link / "bin/python", "-Pc", late_import], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    running.stdout.readline()

    failed = upload_and_install(tmp_path, "def (")
    assert failed.returncode == 1 and "SyntaxError" in failed.stderr
    assert failed.stderr.endswith("this host keeps what it had\n") and link.resolve() == first

    assert upload_and_install(tmp_path, "def main(): print('second')").returncode == 0
    assert not (tmp_path / "jetray-upload").exists()
    assert output_of(link / "bin/jetray") == "second"
    assert output_of(first / "bin/jetray") == "first"
    assert running.communicate(b"\n")[0] == b"first\n"
    assert str(link.resolve()) in output_of(link / "bin/pip", "--version")
    output_of(link / "bin/python", "-c", "import users_own")

    source = first.parent / install.SOURCE / "backend.py"
    source.write_text("")  # as a power cut may leave it
    (first / "bin/pip").unlink()  # going back builds nothing
    assert upload_and_install(tmp_path, "def main(): print('first')").returncode == 0
    assert link.resolve() == first and not (first / "bin/pip").exists()
    assert source.read_text() == BACKEND


@pytest.mark.parametrize("link", ["active-host", "started-host", f"../{install.INSTALLED}"])
def test_only_old_releases_that_no_link_uses_are_deleted(tmp_path, link):
    releases = tmp_path / install.RELEASES
    for age in range(6):
        (releases / f"{age}/python3").mkdir(parents=True)
        os.utime(releases / str(age), (100 - age, 100 - age))
    (releases / link).symlink_to(releases / "5/python3")
    install._delete_unused(releases, tmp_path / install.INSTALLED)
    assert {path.name for path in releases.glob("[0-9]")} == {"0", "1", "2", "5"}
