"""A disk that runs callbacks only when told to, and forgets whatever its contract lets it."""

import errno
from collections import deque
from copy import deepcopy
from random import Random


class Died(BaseException):
    """The process ended in the middle of a call."""


class File:
    def __init__(self):
        self.data = bytearray()
        self.durable = bytearray()
        self.pending = deque()


def change(content, offset, data):
    content += bytes(max(0, offset - len(content)))
    if data is None:
        del content[offset:]
    else:
        content[offset : offset + len(data)] = data


def move(names, old, new, file):
    if names.get(old) is file:
        del names[old]
    if new is not None:
        names[new] = file


class FragileDisk:
    def __init__(self, seed=0):
        self.random = Random(seed)
        self.files = {}
        self.capacity_bytes = 1 << 40
        self.changes = 0
        self.dies_at = None
        self.sync_error = None
        self.writes = []
        self.synced = []
        self._durable = {}
        self._moves = deque()
        self._syncs = deque()
        self._jobs = deque()

    @property
    def used_bytes(self):
        return sum(len(file.data) for file in self.files.values())

    def names(self):
        return sorted(self.files)

    def named(self, kind):
        return [name for name in self.names() if kind in name]

    def size(self, name):
        return len(self._file(name).data)

    def read(self, name, offset, size_bytes):
        return bytes(self._file(name).data[offset : offset + size_bytes])

    def write(self, name, offset, data):
        if name not in self.files:
            self._move(None, name, File())
        fits = self.size(name) + max(0, self.free_bytes()) - offset
        self.writes.append((name, offset, len(data)))
        self._change(name, offset, bytes(data[: max(0, fits)]))
        if fits < len(data):
            raise OSError(errno.ENOSPC, "full")

    def truncate(self, name, size_bytes):
        self._change(name, size_bytes, None)

    def rename(self, old, new):
        self._move(old, new, self._file(old))

    def remove(self, name):
        self._move(name, None, self._file(name))

    def free_bytes(self):
        return self.capacity_bytes - self.used_bytes

    def sync(self, names, directory, done):
        self._syncs.append((list(names), directory, self.changes, done))

    def run(self, job, done):
        self._jobs.append((job, done))

    def step(self):
        """Finish one sync or one job. False if there was none."""
        if self._syncs and (not self._jobs or self.random.random() < 0.5):
            self._finish_sync(*self._syncs.popleft())
        elif self._jobs:
            job, done = self._jobs.popleft()
            try:
                result = job()
            except OSError as error:
                result = error
            done(result)
        else:
            return False
        return True

    def run_pending(self):
        for _ in range(100_000):
            if not self.step():
                return
        raise AssertionError("the store never comes to rest")

    def kill(self):
        self.dies_at = None
        self._syncs.clear()
        self._jobs.clear()

    def lose_power(self):
        self.kill()
        random = self.random
        keep = random.choice([0, 0.3, 0.7, 0.95])
        while self._moves:
            _, *moved = self._moves.popleft()
            if random.random() < keep:
                move(self._durable, *moved)
        self.files = dict(self._durable)
        for file in self.files.values():
            while file.pending:
                _, offset, data = file.pending.popleft()
                if random.random() < keep:
                    if data and random.random() < 0.3:
                        start, stop = sorted(random.randint(0, len(data)) for _ in range(2))
                        offset, data = offset + start, data[start:stop]
                    change(file.durable, offset, data)
            file.data = bytearray(file.durable)

    def flip(self, name, offset):
        for content in (self.files[name].data, self.files[name].durable):
            if offset < len(content):
                content[offset] ^= 0x10

    def cut(self, name, size_bytes):
        file = self.files[name]
        del file.data[size_bytes:]
        file.durable, file.pending = bytearray(file.data), deque()

    def lose(self, name):
        del self.files[name]
        self._durable.pop(name, None)

    def corrupt(self, text):
        """Flip a bit of `text`, in the one file that has it."""
        (name,) = self.holding(text)
        self.flip(name, self.files[name].data.index(text))

    def holding(self, text):
        return [name for name, file in self.files.items() if text in file.data]

    def clone(self):
        """The files as they are, all durable."""
        other = FragileDisk()
        for name, file in self.files.items():
            copy = other.files[name] = other._durable[name] = File()
            copy.data, copy.durable = deepcopy(file.data), deepcopy(file.data)
        return other

    def _finish_sync(self, names, directory, through, done):
        if self.sync_error is not None and (names or directory):
            return done(self.sync_error)
        self.synced += names + ["."] * directory
        for file in map(self._file, names):
            while file.pending and file.pending[0][0] <= through:
                change(file.durable, *file.pending.popleft()[1:])
        while directory and self._moves and self._moves[0][0] <= through:
            move(self._durable, *self._moves.popleft()[1:])
        done(None)

    def _file(self, name):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "missing", name)
        return self.files[name]

    def _tick(self):
        if self.dies_at is not None and self.changes >= self.dies_at:
            raise Died
        self.changes += 1
        return self.changes

    def _change(self, name, offset, data):
        file = self._file(name)
        file.pending.append((self._tick(), offset, data))
        change(file.data, offset, data)

    def _move(self, old, new, file):
        self._moves.append((self._tick(), old, new, file))
        move(self.files, old, new, file)
