"""The disk's faults are real. Each test mounts in a namespace that ends with it."""

import errno
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.faults.testbed.disk import Disk
from tests.support.tools import require, require_program, require_root


class Machine:
    """Mounts a `Disk` in a mount namespace of its own, and appends to one file on it."""

    def __init__(self, directory):
        self.disk = Disk()
        self._directory = directory

    def boot(self):
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        enter = ["nsenter", "--mount", f"--target={self._holder.pid}"]
        self.disk.mount(
            Path(f"/proc/{self._holder.pid}/root{self._directory}"),
            lambda mount: subprocess.run([*enter, *mount.split(), self._directory], check=True),
        )

    def cut_power(self):
        self.disk.cut_power()
        self._holder.communicate()

    def reboot(self):
        self.cut_power()
        self.boot()

    def append(self, data, sync):
        with (self.disk.path / "file").open("ab") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())

    def read(self):
        return (self.disk.path / "file").read_bytes()


@contextmanager
def booted(directory):
    require_root()
    require_program("mkfs.ext4")
    require(Path("/dev/loop-control").exists(), "loop devices")
    machine = Machine(directory)
    machine.boot()
    try:
        yield machine
    finally:
        machine.cut_power()


@pytest.fixture
def machine(tmp_path):
    with booted(tmp_path) as machine:
        machine.append(b"synced", sync=True)
        yield machine


def test_a_power_cut_keeps_what_was_synced_and_nothing_else(machine):
    machine.append(b", and not", sync=False)
    with (machine.disk.path / "file").open("r+b") as file:
        file.write(b"SYNC")
    (machine.disk.path / "new").touch()
    assert machine.read() == b"SYNCed, and not"
    machine.reboot()
    assert machine.read() == b"synced"
    assert not (machine.disk.path / "new").exists()


def test_a_failing_disk_takes_a_write_and_fails_its_sync(machine):
    machine.disk.fail()
    with (machine.disk.path / "file").open("r+b", buffering=0) as file:
        file.write(b"SYNC")
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            os.fdatasync(file.fileno())
    machine.reboot()
    assert machine.read() == b"synced"


def test_a_full_disk_refuses_writes_until_it_is_freed(machine):
    machine.disk.fill()
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        machine.append(bytes(1 << 16), sync=True)
    machine.disk.free()
    machine.append(bytes(1 << 16), sync=True)


def test_a_wiped_disk_is_empty(machine):
    machine.cut_power()
    machine.disk.wipe()
    machine.boot()
    assert os.listdir(machine.disk.path) == ["lost+found"]
