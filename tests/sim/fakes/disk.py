"""A disk that keeps the promises of `jetray.store.disk.interface`, and no others.

A `Volume` is one replica's directory, and outlives processes. A `Mount` is one process's use of it.
"""

import errno
import os
from functools import partial

from tests.sim.fakes.world import World

PLENTY_BYTES = 1 << 40


class Interrupted(BaseException):
    """The process died in the middle of a turn. No handler of its own may see that."""


class _File:
    def __init__(self):
        self.data = bytearray()  # as the page cache has it
        self.durable = bytearray()
        self.pending = []  # (number, offset, data), with None as the data of a truncation

    def settle(self, through):
        while self.pending and self.pending[0][0] <= through:
            _change(self.durable, *self.pending.pop(0)[1:])


def _change(file, offset, data):
    if offset > len(file):
        file += bytes(offset - len(file))
    if data is None:
        del file[offset:]
    else:
        file[offset : offset + len(data)] = data


def _error(code, name=None):
    return OSError(code, os.strerror(code), name)


class Volume:
    def __init__(self, world):
        self.files = {}
        self.changes = 0  # numbers every write, truncation and change of name
        self.syncs = 0
        self.synced_since_power_loss = False
        self._world = world
        self._durable = {}
        self._moves = []  # (number, old name or None, new name or None, file)

    @property
    def size_bytes(self):
        return sum(len(file.data) for file in self.files.values())

    def file(self, name):
        if name not in self.files:
            raise _error(errno.ENOENT, name)
        return self.files[name]

    def change(self, name, offset, data):
        if name not in self.files:
            self.move(None, name)
        file = self.files[name]
        self.changes += 1
        file.pending.append((self.changes, offset, data))
        _change(file.data, offset, data)

    def move(self, old, new):
        """Creates if there is no old name, and removes if there is no new one."""
        file = _File() if old is None else self.file(old)
        self.changes += 1
        self._moves.append((self.changes, old, new, file))
        _move(self.files, old, new, file)

    def settle(self, files, directory, through):
        for file in files:
            file.settle(through)
        while directory and self._moves and self._moves[0][0] <= through:
            _move(self._durable, *self._moves.pop(0)[1:])

    def synced_files(self):
        return {name: bytes(file.durable) for name, file in self._durable.items()}

    def write_back(self):
        """What the kernel does by itself, sooner or later."""
        self.settle(self.files.values(), True, self.changes)

    def lose_power(self):
        """Each change that was not synced is lost, kept or torn, whatever became of the others."""
        world = self._world
        self.synced_since_power_loss = False
        keep = world.random.choice([0, 0, 0.5, 0.5, 0.9])
        for _, *move in self._moves:
            if world.chance(keep):
                _move(self._durable, *move)
            else:
                world.reach("name change lost")
        self._moves = []
        self.files = dict(self._durable)
        for file in self.files.values():
            for _, offset, data in file.pending:
                if not world.chance(keep):
                    world.reach("write lost")
                elif data and world.chance(0.4):
                    world.reach("write torn")
                    start, stop = sorted(world.random.randint(0, len(data)) for _ in range(2))
                    start = world.random.choice([0, start])
                    _change(file.durable, offset + start, data[start:stop])
                    if world.chance(0.3):  # the size reached the disk, and the bytes did not
                        _change(file.durable, offset + len(data), b"")
                else:
                    _change(file.durable, offset, data)
            file.pending = []
            file.data = bytearray(file.durable)

    def damage(self, name):
        """Flip a bit of a file, cut it short or remove it. Returns what was done."""
        random, file = self._world.random, self.files[name]
        kind = random.choice(["flip", "flip", "flip", "truncate", "remove"])
        at = random.randrange(len(file.data))
        if kind == "flip":
            self.change(name, at, bytes([file.data[at] ^ (1 << random.randrange(8))]))
        elif kind == "truncate":
            self.change(name, at, None)
        else:
            self.move(name, None)
        self.write_back()
        return kind, at


def _move(names, old, new, file):
    if names.get(old) is file:
        del names[old]
    if new is not None:
        names[new] = file


class _StillProcess:
    """A process in a world of its own, whose time never passes."""

    call_soon = None

    def __init__(self):
        self.world = World(0)

    def maybe_crash(self):
        pass


def synced_copy(volume):
    """Return a `Disk` with only the synced part of a volume. Its syncs and jobs never end."""
    process = _StillProcess()
    copy = Volume(process.world)
    for name, file in volume.synced_files().items():
        copy.change(name, 0, file)
    return Mount(copy, Drive(1), process)


class Drive:
    """How well one node's disk is doing."""

    def __init__(self, sync_s):
        self.healthy_sync_s = sync_s
        self.heal()

    def heal(self):
        self.sync_s = self.healthy_sync_s
        self.free_bytes = PLENTY_BYTES
        self.failing_syncs = 0
        self.failing_writes = 0


class Mount:
    """The `Disk` that a replica is given."""

    def __init__(self, volume, drive, process):
        self._volume = volume
        self._drive = drive
        self._process = process
        self._world = process.world
        self._synced_s = 0.0

    def names(self):
        return sorted(self._volume.files)

    def size(self, name):
        return len(self._volume.file(name).data)

    def read(self, name, offset, size_bytes):
        return bytes(self._volume.file(name).data[offset : offset + size_bytes])

    def write(self, name, offset, data):
        self._process.maybe_crash()
        volume, drive, data = self._volume, self._drive, bytes(data)
        size = len(volume.files[name].data) if name in volume.files else 0
        growth = max(0, offset + len(data) - size)
        code = errno.ENOSPC if growth > drive.free_bytes else 0
        if drive.failing_writes:
            drive.failing_writes -= 1
            code = errno.EIO
        if code:
            self._world.reach("write refused")
            volume.change(name, offset, data[: self._world.random.randint(0, len(data))])
            raise _error(code, name)
        drive.free_bytes -= growth
        volume.change(name, offset, data)

    def truncate(self, name, size_bytes):
        self._process.maybe_crash()
        self._drive.free_bytes += max(0, self.size(name) - size_bytes)
        self._volume.change(name, size_bytes, None)

    def rename(self, old, new):
        self._process.maybe_crash()
        self._volume.move(old, new)

    def remove(self, name):
        self._process.maybe_crash()
        self._drive.free_bytes += self.size(name)
        self._volume.move(name, None)

    def free_bytes(self):
        return self._drive.free_bytes

    def sync(self, names, directory, done):
        world, volume = self._world, self._volume
        files = [volume.files.get(name) for name in names]
        takes_s = self._drive.sync_s * world.random.uniform(0.3, 2)
        volume.syncs += 1
        self._synced_s = max(self._synced_s, world.now_s + takes_s)
        world.at(self._synced_s, self._finish_sync, files, directory, volume.changes, done)

    def run(self, job, done):
        self._world.after(self._job_s(), self._process.call_soon, partial(self._work, job, done))

    def _finish_sync(self, files, directory, through, done):
        if not self._process.alive:
            return
        error = None
        if None in files:
            error = _error(errno.ENOENT)
        elif self._drive.failing_syncs:
            self._drive.failing_syncs -= 1
            self._world.reach("sync failed")
            error = _error(errno.EIO)
        else:
            self._volume.settle(files, directory, through)
        self._process.call_soon(partial(done, error))

    def _job_s(self):
        return self._drive.sync_s * self._world.spread(0.1, 30)

    def _work(self, job, done):
        try:
            result = job()
        except OSError as error:
            result = error
        self._world.after(self._job_s(), self._process.call_soon, partial(done, result))
