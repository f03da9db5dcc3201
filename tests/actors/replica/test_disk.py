import asyncio
import errno
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from jetray.actors.data_dir import replica_locks
from jetray.actors.limits import MAX_CONCURRENT_SYNCS
from jetray.actors.replica.disk import DiskPool
from jetray.actors.replica.syncer import ThreadSyncer, best_syncer
from jetray.files import DirectoryLocked
from tests.support.resources import no_free_descriptors, small_disk
from tests.support.tools import run
from tests.support.waiting import eventually


class HeldSyncer:
    """Records which files are synced, and finishes each when told."""

    def __init__(self):
        self.open = []

    def sync(self, descriptor, done):
        self.open.append((os.fstat(descriptor).st_ino, done))


def open_in(directory):
    """The names of a directory's files that this process has open, but for the locks' file."""
    names = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if (path := link.readlink()).parent == directory:
                names.add(path.name)
    return names - {replica_locks.FILE}


def call(done, outcome):
    done(outcome)


@pytest.fixture(params=[best_syncer, ThreadSyncer])
async def syncer(request):
    syncer = request.param()
    yield syncer
    syncer.close()


@pytest.fixture
def held():
    return HeldSyncer()


@pytest.fixture
async def disks(held, tmp_path_factory):
    disks = DiskPool(tmp_path_factory.mktemp("node"), held, call, open_files=3)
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


async def test_the_directory_is_synced_after_its_files_and_syncs_end_in_order(
    disks, held, tmp_path
):
    disk, held, ended = disks.open(tmp_path), held.open, []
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


async def test_a_failed_sync_is_reported_and_goes_no_further(disks, held, tmp_path):
    disk, ended, fault = disks.open(tmp_path), [], OSError(errno.EIO, "bad")
    disk.write("a", 0, b"x")
    disk.sync(["a"], True, ended.append)
    held.open.pop()[1](fault)
    disk.sync(["missing"], False, ended.append)
    assert ended == [fault]
    await eventually(lambda: len(ended) == 2)
    assert (ended[1].errno, held.open) == (errno.ENOENT, [])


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


async def test_another_process_is_locked_out_of_the_directories_that_are_open(tmp_path):
    script = """
import pathlib, sys
from jetray.actors.data_dir.replica_locks import DirectoryLocked, ReplicaLock
for name in "abc":
    try:
        ReplicaLock(pathlib.Path(sys.argv[1]), name)
    except DirectoryLocked:
        print(name)
"""
    disks = DiskPool(tmp_path, HeldSyncer(), call)
    for name in "abc":
        (tmp_path / name).mkdir()
    disks.open(tmp_path / "a")
    disks.open(tmp_path / "b").abandon()
    with pytest.raises(DirectoryLocked):
        disks.open(tmp_path / "a")
    assert (await run(sys.executable, "-c", script, tmp_path)).stdout == "a\n"
    disks.close()


async def test_a_synced_file_is_closed_first_and_one_that_is_syncing_never(disks, held, tmp_path):
    disk, ended = disks.open(tmp_path), []
    (tmp_path / "read").write_bytes(b"x")
    disk.write("syncing", 0, b"x")
    disk.sync(["syncing"], False, ended.append)
    disk.write("unsynced", 0, b"x")
    disk.read("read", 0, 1)
    disk.write("new", 0, b"x")
    assert open_in(tmp_path) == {"syncing", "unsynced", "new"}
    for name in "abc":
        disk.write(name, 0, b"x")
    assert len(open_in(tmp_path)) == 3 and "syncing" in open_in(tmp_path)
    held.open.pop()[1](None)
    assert ended == [None]


async def test_a_sync_in_the_background_keeps_its_error_for_the_replica(disks, held, tmp_path):
    disk, ended, fault = disks.open(tmp_path), [], OSError(errno.EIO, "bad")
    disk.write("unsynced", 0, b"x")
    for name in "abc":
        (tmp_path / name).write_bytes(b"x")
        disk.read(name, 0, 1)
    await eventually(lambda: held.open)
    disk.rename("unsynced", "renamed")
    disk.sync(["renamed"], False, ended.append)
    [(_, done)] = held.open
    done(fault)
    held.open[1][1](None)
    assert ended == [fault]


async def test_a_failed_write_back_is_reported_though_its_file_was_closed(tmp_path):
    with small_disk(tmp_path) as device:
        syncer, ended = ThreadSyncer(), []
        disks = DiskPool(device.path, syncer, call, open_files=1)
        disk = disks.open(device.path)
        for name in "ab":
            disk.write(name, 0, bytes(4096))
        disk.sync(["a", "b"], True, ended.append)
        await eventually(lambda: ended == [None])
        disk.write("a", 0, b"lost")
        device.fail()
        disk.read("b", 0, 1)
        assert open_in(tmp_path) == {"b"}
        disk.sync(["a"], False, ended.append)
        await eventually(lambda: len(ended) == 2)
        disks.close()
        syncer.close()
    assert ended[1].errno == errno.EIO


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_file_that_went_while_it_was_closed_fails_its_next_sync(syncer, tmp_path, replaced):
    disks, ended = DiskPool(tmp_path, syncer, call, open_files=1), []
    disk = disks.open(tmp_path)
    disk.write("log", 0, b"first")
    disk.write("other", 0, b"x")
    if replaced:
        (tmp_path / "other").rename(tmp_path / "log")
    else:
        (tmp_path / "log").unlink()
    disk.write("log", 5, b"second")
    disk.sync(["log"], False, ended.append)
    [error] = await eventually(lambda: ended)
    disks.close()
    assert error.errno == errno.ESTALE


async def test_a_directory_that_takes_the_name_of_the_nodes_is_left_alone(held, tmp_path):
    node, moved = tmp_path / "node", tmp_path / "moved"
    (node / "replica").mkdir(parents=True)
    disks = DiskPool(node, held, call, open_files=1)
    disk = disks.open(node / "replica")
    for name in "abc":
        disk.write(name, 0, b"mine")
    node.rename(moved)
    theirs = dict.fromkeys("abx", b"theirs")
    (node / "replica").mkdir(parents=True)
    for name, content in theirs.items():
        (node / "replica" / name).write_bytes(content)
    disk.write("a", 4, b"!")
    disk.remove("b")
    disk.rename("c", "d")
    assert (disk.names(), disk.size("a"), disk.read("a", 0, 9)) == (["a", "d"], 5, b"mine!")
    disks.close()
    assert {path.name: path.read_bytes() for path in (node / "replica").iterdir()} == theirs


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_sync_covers_a_file_that_is_removed_while_it_waits(disks, held, tmp_path, replaced):
    """The removal is not durable yet, so a power loss may bring the file back."""
    disk, ended = disks.open(tmp_path), []
    for name in "abc":
        disk.write(name, 0, b"x")
    inode = (tmp_path / "b").stat().st_ino
    disk.sync(["a"], False, ended.append)
    disk.sync(["b"], False, ended.append)
    disk.rename("c", "b") if replaced else disk.remove("b")
    held.open.pop()[1](None)
    assert [synced for synced, _ in held.open] == [inode]
    held.open.pop()[1](None)
    assert ended == [None, None] and "b (deleted)" not in open_in(tmp_path)


async def test_a_sync_waits_for_a_descriptor_and_does_not_fail(syncer, tmp_path):
    disks, ended = DiskPool(tmp_path, syncer, call), []
    (tmp_path / "log").write_bytes(b"x")
    disk = disks.open(tmp_path)
    with no_free_descriptors():
        disk.sync(["log"], True, ended.append)
        with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):
            disk.read("log", 0, 1)
    await eventually(lambda: ended)
    disks.close()
    assert ended == [None]


async def test_a_job_gives_its_result_or_its_fault(disks, tmp_path):
    disk, results = disks.open(tmp_path), []
    disk.run(lambda: 7, results.append)
    await eventually(lambda: results == [7])
    disk.run(lambda: disk.size("missing"), results.append)
    await eventually(lambda: isinstance(results[-1], FileNotFoundError))


async def test_more_replicas_than_the_syncer_takes_at_once_all_finish(syncer, tmp_path):
    disks, ended, count = DiskPool(tmp_path, syncer, call), [], 3 * MAX_CONCURRENT_SYNCS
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
