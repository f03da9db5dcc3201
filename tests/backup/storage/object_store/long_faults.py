"""Faults at every step, and with the real timeouts. `make test-object-store` runs this file."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.backup.client.test_online import ROWS
from tests.backup.samples import offline, online, write_backup
from tests.backup.storage.object_store.samples import large_backup, large_stream
from tests.backup.storage.object_store.test_faults import (
    WAIT_S,
    is_part,
    once,
    replace_a_base,
    save_and_restore_with_stalls,
)
from tests.backup.storage.test_sets import local


def start(*arguments):
    command = [sys.executable, "-m", "jetray.cli", "backup", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("step", range(12))
async def test_a_store_that_dies_at_any_write(jetray_server, s3, proxy, tmp_path, step):
    await replace_a_base(jetray_server, s3, proxy, tmp_path, step)


async def test_a_store_that_stalls_for_20_s(server, s3, proxy):
    await save_and_restore_with_stalls(server, s3, proxy, megabytes=40, stall_s=20)


async def test_a_store_that_is_killed_and_comes_back(nats_server, s3, proxy):
    await large_stream(nats_server, 120)

    def restart():
        s3.server.kill()
        time.sleep(6)
        s3.server.start()
        s3.server.wait()

    proxy.intercept = once(is_part, restart)
    await online(nats_server, "create", "S", s3 / "a")
    assert "sound: 480 messages" in await local("verify", s3 / "a")


async def test_a_store_that_stays_down_is_named(nats_server, s3, proxy, tmp_path):
    await large_stream(nats_server, 120)
    url = s3.upload(write_backup(tmp_path / "old", ROWS), "a")
    proxy.intercept = once(is_part, s3.server.kill)
    try:
        said = await online(nats_server, "create", "S", url, "--force", fails=True)
    finally:
        s3.server.start()
        await asyncio.to_thread(s3.server.wait)
    assert f"Error: {url}/data.partial: cannot reach" in said
    assert "sound: 3 messages" in await local("verify", url)


def test_a_suspended_command_loses_its_lock_and_harms_nothing(s3, proxy, tmp_path):
    proxy.intercept = once(is_part, lambda: first.send_signal(signal.SIGSTOP))
    with start("edit", large_backup(tmp_path / "first", 80), s3 / "a") as first:
        try:
            os.waitid(os.P_PID, first.pid, os.WSTOPPED)
            said = offline("edit", write_backup(tmp_path / "second", ROWS), s3 / "a")
        finally:
            first.send_signal(signal.SIGCONT)
        assert "has taken over its lock" in first.communicate(timeout=WAIT_S)[0]
    assert "waiting up to 30 s" in said and "sound: 3 messages" in offline("verify", s3 / "a")
    assert not s3.has_unfinished_upload()


def test_of_commands_that_race_without_force_one_succeeds(s3, tmp_path):
    sources = [large_backup(tmp_path / str(size), size) for size in range(5, 9)]
    racers = [start("edit", source, s3 / "a") for source in sources]
    said = [each.communicate(timeout=WAIT_S)[0] for each in racers]
    [winner] = [place for place, each in enumerate(racers) if each.returncode == 0]
    assert sum("is in use" in each or "already holds" in each for each in said) == 3
    assert f"sound: {4 * (5 + winner)} messages" in offline("verify", s3 / "a")
