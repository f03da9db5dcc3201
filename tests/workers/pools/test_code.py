import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest
from msgspec import msgpack
from ray._private.runtime_env import packaging

from jetray.workers import WorkerError
from jetray.workers.pools import code

IMPORTER = """
import sys, traceback
from msgspec import msgpack
from jetray.workers.pools import code

code.import_in_place(msgpack.decode(sys.stdin.buffer.read(), type=code.Code))
import main

print(main.VALUES, main.__file__)
try:
    main.fail()
except KeyError:
    print(traceback.format_exc())
"""
SOURCES = {
    "main.py": "import package.part, space.part\n"
    "VALUES = package.V, package.part.V, space.part.V\n"
    "def fail():\n    raise KeyError('as copied')\n",
    "package/__init__.py": "V = 1",
    "package/part.py": "V = 2",
    "space/part.py": "V = 3",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def names(copy):
    return {name.decode() for name in copy.files}


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_a_worker_imports_the_copy_whatever_has_become_of_the_files(tmp_path, change):
    write(root := tmp_path / "project", SOURCES)
    copy = msgpack.encode(code.copy_sources(root))
    write(root, dict.fromkeys(SOURCES, "syntax error(\n" * 5))
    if change == "deleted":
        shutil.rmtree(root)
    shown = subprocess.check_output([sys.executable, "-c", IMPORTER], input=copy).decode()
    assert shown.startswith(f"(1, 2, 3) {root}/main.py\n")
    assert "raise KeyError('as copied')" in shown


def test_hidden_files_virtualenvs_and_a_brokers_data_are_never_copied(tmp_path):
    left = [".env", ".git/a.py", "venv/pyvenv.cfg", "venv/a.py", "data/host.lock", "data/ray.json"]
    write(tmp_path, dict.fromkeys([*left, "a.py", "model.pt", "my-files/b.py"], ""))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert names(code.copy_sources(tmp_path)) == {"a.py"}
    assert names(code.copy_directory(tmp_path)) == {"a.py", "model.pt", "my-files/b.py"}


@pytest.mark.parametrize("limit", ["CODE_BYTES", "CODE_ENTRIES"])
def test_a_directory_over_a_limit_keeps_its_shallowest_files(tmp_path, monkeypatch, limit):
    write(tmp_path, {"a.py": "12", "deep/b.py": "3"})
    assert code.copy_sources(tmp_path).is_complete
    monkeypatch.setattr(code, limit, 2)
    copy = code.copy_sources(tmp_path)
    assert (names(copy), copy.is_complete) == ({"a.py"}, False)


@pytest.mark.parametrize("root", ["data", "data/pools", "link", "venv"])
def test_a_directory_that_would_be_left_out_is_refused_as_the_root(tmp_path, root):
    write(tmp_path, dict.fromkeys(["data/host.lock", "data/pools/a", "venv/pyvenv.cfg"], ""))
    (tmp_path / "link").symlink_to("data/pools")
    with pytest.raises(WorkerError, match=r"data directory|virtualenv"):
        code.copy_directory(tmp_path / root)


@pytest.mark.parametrize("copy", [code.copy_sources, code.copy_directory])
def test_a_link_is_followed_only_to_what_is_copied_anyway(tmp_path, copy, caplog):
    files = ["../out/a.py", ".env", ".git/a.py", "data/host.lock", "data/n1/a.py", "lib/a.py"]
    write(root := tmp_path / ".hidden/project", dict.fromkeys(files, ""))
    links = {"b.py": "../out/a.py", "c": "../out", "d.py": ".env", "e": ".git", "f": "data/n1"}
    links |= {"g.py": "data/n1/a.py", "h.py": "d.py", "kept.py": "lib/a.py", "kept": "lib"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert names(copy(root)) == {"lib/a.py", "kept.py", "kept/a.py"}
    assert "are not copied: b.py and 6 more" in caplog.text


def test_ray_is_told_to_leave_out_a_brokers_data(tmp_path):
    for name in ("a.py", "data/host.lock", "old [1]/n/host.lock", "old [1]/n/token", "b/data/x"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    sent, archive = code.as_working_dir(tmp_path), tmp_path.with_suffix(".zip")
    packaging.create_package(sent["working_dir"], archive, False, excludes=sent["excludes"])
    files = [name for name in ZipFile(archive).namelist() if not name.endswith("/")]
    assert sorted(files) == ["a.py", "b/data/x"]
