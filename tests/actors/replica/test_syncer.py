"""Which syncer an actor gets, and which syncs block its loop."""

import asyncio
import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jetray.actors.limits import BLOCKING_SYNC_PAUSE, BLOCKING_SYNC_S
from jetray.actors.replica import syncer
from tests.actors.replica.test_disk import HeldSyncer
from tests.stream.rig import StreamRig
from tests.support.resources import small_disk
from tests.support.tools import require_program
from tests.support.waiting import eventually


@pytest.fixture
def descriptor(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        yield file.fileno()


def hosts_of(rig):
    """The leader's, and a follower's."""
    leader = rig.world.leader("S")
    follower = next(node for node in rig.world.hosts if node != leader)
    return rig.world.hosts[leader], rig.world.hosts[follower]


SYNC_A_FILE = """
import asyncio, logging, sys
from jetray.actors.replica.syncer import best_syncer

async def main():
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    syncer, synced = best_syncer(), asyncio.Future()
    with open(sys.argv[1], "wb") as file:
        syncer.sync(file.fileno(), synced.set_result)
        print(type(syncer).__name__, await synced)

asyncio.run(main())
"""


def sync_with_failing(call, error, when, path):
    """Sync a file in a process where a system call fails from its `when`th use on."""
    require_program("strace")
    strace = ["strace", "-f", "--seccomp-bpf", "-e", f"trace={call},fdatasync"]
    strace += ["-e", f"inject={call}:error={error}:when={when}+"]
    command = [*strace, sys.executable, "-c", SYNC_A_FILE, path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "(INJECTED)" in done.stderr and "fdatasync(" in done.stderr
    return done.stdout.splitlines()


# caio calls `io_setup` once as it is imported, and then for each context.
@pytest.mark.parametrize(
    ("error", "when"), [("ENOSYS", 1), ("EPERM", 1), ("EAGAIN", 1), ("EAGAIN", 2)]
)
def test_threads_sync_where_the_kernel_refuses_asynchronous_io(tmp_path, error, when):
    logged, result = sync_with_failing("io_setup", error, when, tmp_path / "file")
    assert "syncing in threads" in logged and result == "ThreadSyncer None"


@pytest.mark.parametrize("error", ["EAGAIN", "EINVAL", "EPERM"])
def test_a_thread_makes_the_sync_that_the_kernel_refuses(tmp_path, error):
    assert sync_with_failing("io_submit", error, 1, tmp_path / "file") == ["KernelSyncer None"]


async def test_a_sync_that_fails_in_the_kernel_is_reported(tmp_path):
    kernel, synced = syncer.KernelSyncer(), asyncio.Future()
    with small_disk(tmp_path) as disk, open(disk.path / "file", "wb", buffering=0) as file:
        file.write(b"lost")
        disk.fail()
        kernel.sync(file.fileno(), synced.set_result)
        failure = await synced
    kernel.close()
    assert failure is not None and failure.errno in (errno.EIO, errno.EROFS)


def test_only_a_follower_that_is_alone_and_has_no_readers_may_block():
    rig = StreamRig()
    leader, follower = hosts_of(rig)
    assert (leader.only_follows, follower.only_follows) == (False, True)
    rig.update(metadata={"jetray.reads": "local"})
    assert not follower.only_follows
    rig.update(metadata={})
    assert follower.only_follows
    StreamRig(beside=rig, name="T", subjects=["t"])
    assert not follower.only_follows


async def test_a_leader_syncs_in_the_background_and_a_follower_on_the_loop(descriptor):
    (leader, follower), background, ended = hosts_of(StreamRig()), HeldSyncer(), []
    syncer.FollowerSyncer(background, leader).sync(descriptor, ended.append)
    syncer.FollowerSyncer(background, follower).sync(descriptor, ended.append)
    assert (len(background.open), ended) == (1, [])
    await eventually(lambda: ended == [None])


async def test_a_failure_on_the_loop_is_reported():
    ended, ends = [], os.pipe()
    syncer.FollowerSyncer(HeldSyncer(), hosts_of(StreamRig())[1]).sync(ends[1], ended.append)
    await eventually(lambda: ended)
    for end in ends:
        os.close(end)
    assert ended[0].errno == errno.EINVAL


async def test_a_slow_disk_is_synced_in_the_background_for_a_while(descriptor, monkeypatch):
    clock, background, ended = SimpleNamespace(now_s=100.0), HeldSyncer(), []

    def slow_sync(_):
        clock.now_s += 2 * BLOCKING_SYNC_S

    monkeypatch.setattr(syncer, "monotonic", lambda: clock.now_s)
    monkeypatch.setattr(syncer, "sync_now", slow_sync)
    following = syncer.FollowerSyncer(background, hosts_of(StreamRig())[1])
    following.sync(descriptor, ended.append)
    await eventually(lambda: ended)
    following.sync(descriptor, ended.append)
    assert len(background.open) == 1
    clock.now_s += 2 * BLOCKING_SYNC_S * BLOCKING_SYNC_PAUSE
    following.sync(descriptor, ended.append)
    await eventually(lambda: len(ended) == 2)
    assert len(background.open) == 1
