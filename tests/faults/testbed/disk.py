"""A host's data disk: ext4 on a loop device, over a file with no name. Nothing outlasts the run."""

import fcntl
import os
import struct
import subprocess
import tempfile
from contextlib import suppress
from errno import ENOSPC
from pathlib import Path

SIZE_BYTES = 512 << 20
_FILLER = "filler"

# From <linux/loop.h> and <linux/ext4.h>.
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE, _LOOP_SET_STATUS64 = 0x4C82, 0x4C0A, 0x4C04
_LO_FLAGS_AUTOCLEAR = 4
_EXT4_IOC_SHUTDOWN, _EXT4_GOING_FLAGS_NOLOGFLUSH = 0x8004587D, 2


def _loop_info(size_limit_bytes=0):
    return struct.pack("32xQ12xI176x", size_limit_bytes, _LO_FLAGS_AUTOCLEAR)


class Disk:
    """A file system that can lose power, fail, fill up and be wiped."""

    def __init__(self):
        self.path = None  # where it is mounted
        self._image = self._device = None

    def mount(self, path, run):
        """Mount the disk, formatting it first if it is blank.

        `run` takes a shell command, and may run it in another mount namespace, which `path` then
        leads into.
        """
        blank = self._image is None
        if blank:
            self._image = tempfile.TemporaryFile()  # noqa: SIM115
            self._image.truncate(SIZE_BYTES)
        device = self._attach()
        if blank:
            options = ["-q", "-m0", "-b4096", "-Elazy_journal_init,nodiscard"]
            subprocess.run(["mkfs.ext4", *options, device], check=True)
        run(f"mount -o errors=remount-ro,noinit_itable {device}")
        self.path = path

    def _attach(self):
        with open("/dev/loop-control") as control:
            name = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
        self._device = os.open(name, os.O_RDWR)
        config = struct.pack("I4x", self._image.fileno()) + _loop_info() + bytes(64)
        fcntl.ioctl(self._device, _LOOP_CONFIGURE, config)
        return name

    def cut_power(self):
        """Nothing more reaches the device: no dirty page, and no open journal transaction."""
        root = os.open(self.path, os.O_RDONLY)
        try:
            assert os.fstat(root).st_dev == os.fstat(self._device).st_rdev, "not this disk"
            fcntl.ioctl(root, _EXT4_IOC_SHUTDOWN, struct.pack("I", _EXT4_GOING_FLAGS_NOLOGFLUSH))
        finally:
            os.close(root)
        os.close(self._device)
        self.path = self._device = None

    def fail(self):
        """Until the power is cut, the device refuses I/O. A write to the cache still succeeds."""
        fcntl.ioctl(self._device, _LOOP_SET_STATUS64, _loop_info(size_limit_bytes=4096))

    def wipe(self):
        assert self.path is None
        self._image.close()
        self._image = None

    def fill(self, leaving_bytes=0):
        with open(self.path / _FILLER, "ab") as filler:
            size_bytes, step_bytes = 0, SIZE_BYTES
            while step_bytes >= 4096:
                try:
                    os.posix_fallocate(filler.fileno(), size_bytes, step_bytes)
                    size_bytes += step_bytes
                except OSError as error:
                    if error.errno != ENOSPC:
                        raise
                    step_bytes //= 2
            if leaving_bytes:
                filler.truncate(size_bytes - leaving_bytes)

    def free(self):
        (self.path / _FILLER).unlink()


def flip_bit(path: Path, random):
    with suppress(FileNotFoundError), path.open("r+b") as file:
        if used_bytes := len(file.read().rstrip(b"\0")):
            offset = random.randrange(used_bytes)
            [byte] = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), bytes([byte ^ 1 << random.randrange(8)]), offset)
            os.fsync(file.fileno())
            return f"{path.parent.name}/{path.name} at {offset} of {used_bytes}"
    return None


def truncate(path: Path, random):
    with suppress(FileNotFoundError), path.open("r+b") as file:
        if used_bytes := len(file.read().rstrip(b"\0")):
            size_bytes = file.truncate(random.randrange(used_bytes))
            os.fsync(file.fileno())
            return f"{path.parent.name}/{path.name} to {size_bytes} of {used_bytes}"
    return None
