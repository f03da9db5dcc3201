import asyncio
import errno
import os
import threading

import psutil
import pytest

from jetray.actors.limits import MAX_CONCURRENT_SYNCS
from jetray.actors.replica.disk import DiskPool
from jetray.actors.replica.syncer import ThreadSyncer, best_syncer
from jetray.files import DirectoryLocked
from tests.support.waiting import eventually


class HeldSyncer:
    """Records which files are synced, and finishes each when told."""

    def __init__(self):
        self.open = []

    def sync(self, descriptor, done):
        self.open.append((os.fstat(descriptor).st_ino, done))


def call(done, outcome):
    done(outcome)


@pytest.fixture(params=[best_syncer, ThreadSyncer])
async def syncer(request):
    syncer = request.param()
    yield syncer
    syncer.close()


@pytest.fixture
async def disks():
    disks = DiskPool(HeldSyncer(), call, open_files=3)
    yield disks
    disks.close()


async def test_files_behave_the_same_whether_or_not_they_are_open(disks, tmp_path):
    disk, before = disks.open(tmp_path), psutil.Process().num_fds()
    for name in "abcdefgh":
        disk.write(name, 2, name.encode())
    assert psutil.Process().num_fds() <= before + 3
    disk.rename("h", "g")
    disk.write("h", 0, b"")
    disk.remove("f")
    disk.truncate("a", 1)
    contents = {name: disk.read(name, 0, 99) for name in disk.names()}
    assert contents == {"a": b"\0", "g": b"\0\0h", "h": b""} | {
        n: b"\0\0" + n.encode() for n in "bcde"
    }
    assert disk.size("g") == 3
    with pytest.raises(FileNotFoundError):
        disk.read("f", 0, 1)


async def test_the_directory_is_synced_after_its_files_and_syncs_end_in_order(disks, tmp_path):
    disk, held, ended = disks.open(tmp_path), disks.syncer.open, []
    disk.write("a", 0, b"x")
    disk.sync(["a"], True, lambda error: ended.append(("first", error)))
    disk.sync([], False, lambda error: ended.append(("barrier", error)))
    for path in tmp_path / "a", tmp_path:
        [(inode, done)] = held
        assert (inode, ended) == (path.stat().st_ino, [])
        held.clear()
        done(None)
    await eventually(lambda: ended == [("first", None), ("barrier", None)])
    assert held == []


async def test_a_failed_sync_is_reported_and_goes_no_further(disks, tmp_path):
    disk, ended, fault = disks.open(tmp_path), [], OSError(errno.EIO, "bad")
    disk.write("a", 0, b"x")
    disk.sync(["a"], True, ended.append)
    disks.syncer.open.pop()[1](fault)
    disk.sync(["missing"], False, ended.append)
    assert ended == [fault]
    await eventually(lambda: len(ended) == 2)
    assert (ended[1].errno, disks.syncer.open) == (errno.ENOENT, [])


async def test_the_lock_outlasts_a_job_that_is_still_running(disks, tmp_path):
    disk, go, started, events = disks.open(tmp_path), threading.Event(), threading.Event(), []
    disk.run(lambda: (started.set(), go.wait(), disk.write("late", 0, b"x")), events.append)
    await asyncio.to_thread(started.wait)
    disk.close(lambda: events.append("released"))
    with pytest.raises(DirectoryLocked):
        disks.open(tmp_path)
    go.set()
    await eventually(lambda: events == ["released"])
    assert disks.open(tmp_path).names() == ["late"]


async def test_a_job_gives_its_result_or_its_fault(disks, tmp_path):
    disk, results = disks.open(tmp_path), []
    disk.run(lambda: 7, results.append)
    await eventually(lambda: results == [7])
    disk.run(lambda: disk.size("missing"), results.append)
    await eventually(lambda: isinstance(results[-1], FileNotFoundError))


async def test_more_replicas_than_the_syncer_takes_at_once_all_finish(syncer, tmp_path):
    disks, ended, count = DiskPool(syncer, call), [], 3 * MAX_CONCURRENT_SYNCS
    for number in range(count):
        (tmp_path / str(number)).mkdir()
        disk = disks.open(tmp_path / str(number))
        disk.write("log", 0, b"x")
        disk.sync(["log"], True, ended.append)
    await eventually(lambda: len(ended) == count)
    disks.close()
    assert ended == [None] * count


async def test_what_cannot_be_synced_is_an_error(syncer):
    ended, ends = [], os.pipe()
    syncer.sync(ends[1], ended.append)
    assert ended == []
    await eventually(lambda: ended)
    for end in ends:
        os.close(end)
    assert isinstance(ended[0], OSError)
