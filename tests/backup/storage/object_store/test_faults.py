"""Commands that die, race or stall never leave a half-written backup that looks whole."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from itertools import count

import pytest

from jetray.backup.edit.editing import Edit, edit
from jetray.backup.format import limits as format_limits
from jetray.backup.storage.directory import BackupChain
from jetray.backup.storage.local import LocalPath
from jetray.backup.storage.location import StoreFailed
from jetray.backup.storage.object_store import limits, upload
from jetray.backup.storage.urls import parse_url
from jetray.backup.storage.writing import writing
from tests.backup.client.test_online import ROWS, filled, publish
from tests.backup.samples import offline, online, read_backup, write_backup
from tests.backup.storage.object_store.samples import large_backup, large_rows, large_stream
from tests.backup.storage.object_store.servers import Request
from tests.backup.storage.test_sets import counts, local
from tests.support.waiting import eventually

WAIT_S = 60


def once(matches, action):
    """An `intercept` that calls `action` before it forwards the first request that matches."""
    first = threading.Lock()

    def intercept(request):
        if matches(request) and first.acquire(blocking=False):
            action()
        request.forward()

    return intercept


def dying_at(step, takes_effect):
    """An `intercept` for a store that goes down at the write with this number, counted from 0."""
    writes, is_down = count(), threading.Event()

    def intercept(request):
        if is_down.is_set():
            request.drop()
        elif request.is_write and next(writes) == step:
            is_down.set()
            request.forward(answer=False) if takes_effect else request.drop()
        else:
            request.forward()

    return intercept


def is_part(request):
    return "partNumber" in request.path


@pytest.mark.usefixtures("impatient")
async def test_a_store_that_dies_keeps_a_base_and_a_whole_backup(
    jetray_server, s3, proxy, tmp_path
):
    await replace_a_base(jetray_server, s3, proxy, tmp_path, step=4)


async def replace_a_base(jetray_server, s3, proxy, tmp_path, step):
    """Have the store die at one of the 12 writes that replace a backup and keep the old one."""
    js, sun, mon = await filled(jetray_server, 1), s3 / "sun", s3 / "mon"
    await online(jetray_server, "create", "S", sun)
    await publish(js, [2])
    await online(jetray_server, "create", "S", mon, "--since", sun)
    await publish(js, [3])
    proxy.intercept = dying_at(step, takes_effect=True)
    said = await online(jetray_server, "create", "S", sun, "--force", fails=True)
    proxy.intercept = Request.forward

    verdict = await local("verify", sun)
    assert verdict.startswith("sound: 1 message" if step < 2 else "sound: 3 messages")
    assert ("new backup is whole" in said) == (step > 2)
    download = s3.download("sun", tmp_path / "sun")
    assert await local("verify", download) == verdict
    if {"backup.json", "stream.arc.s2"} <= {each.name for each in download.iterdir()}:
        for name in ("backup.json.new", "data.partial"):  # which other tools ignore
            (download / name).unlink(missing_ok=True)
        assert "sound" in await local("verify", download)
    assert "2 messages" in await local("verify", sun, mon)

    await online(jetray_server, "create", "S", sun, "--force")
    assert "2 messages" in await local("verify", sun, mon)
    left = [name.removeprefix("sun/") for name in s3.names() if name.startswith("sun/")]
    assert left == [
        "backup.json",
        "replaced.d/backup.json",
        "replaced.d/stream.arc.s2",
        "stream.arc.s2",
    ]


async def test_a_base_is_kept_for_an_increment_that_lacks_its_final_names(jetray_server, s3):
    js, sun, mon = await filled(jetray_server, 1), s3 / "sun", s3 / "mon"
    await online(jetray_server, "create", "S", sun)
    await publish(js, [2])
    await online(jetray_server, "create", "S", mon, "--since", sun)
    s3.store.rename("mon/increment.json", "mon/increment.json.new")
    assert "is an increment of it" in await online(jetray_server, "create", "S", sun, "--force")
    assert "2 messages" in await local("verify", sun, mon)


async def test_a_set_is_not_written_into_a_backup_that_came_while_it_waited_for_the_lock(
    jetray_server, s3, proxy, tmp_path
):
    await filled(jetray_server, 1)
    other = write_backup(tmp_path / "other", ROWS)
    proxy.intercept = once(lambda each: "write.lock" in each.path, lambda: s3.upload(other, "a"))
    await online(jetray_server, "create", "--all", s3 / "a", fails=True)
    assert s3.names() == ["a/backup.json", "a/stream.arc.s2"]


def test_an_edit_notices_that_its_input_is_replaced_between_its_passes(s3, tmp_path, monkeypatch):
    old, new = write_backup(tmp_path / "old", ROWS), write_backup(tmp_path / "new", ROWS[:2])
    url, data = s3.upload(old, "a"), "stream.arc.s2"
    monkeypatch.setattr(upload._Upload, "expect", lambda *_: (new / data).replace(old / data))
    assert "replaced or deleted while" in offline("edit", old, url, "--force", fails=True)
    assert "sound: 3 messages" in offline("verify", url)


@pytest.mark.usefixtures("impatient")
async def test_a_set_that_is_half_written_is_refused(jetray_server, s3, proxy):
    for name in "AB":
        await filled(jetray_server, 1, name)
    proxy.intercept = dying_at(3, takes_effect=True)  # B's data, after the listing and all of A
    await online(jetray_server, "create", "--all", s3 / "set", fails=True)
    proxy.intercept = Request.forward
    assert "sound" in await local("verify", s3 / "set/A")
    assert "is not a backup" in await local("verify", s3 / "set/B", fails=True)
    assert "not finished" in await local("verify", s3 / "set", fails=True)
    assert "not finished" in await online(jetray_server, "restore", "--all", s3 / "set", fails=True)
    await online(jetray_server, "create", "--all", s3 / "set", "--force")
    assert "sound: 2 streams" in await local("verify", s3 / "set")


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_command_that_is_stopped_while_it_uploads(s3, proxy, tmp_path, stop):
    url, new = s3.upload(write_backup(tmp_path / "old", ROWS), "a"), tmp_path / "new"
    command = [sys.executable, "-m", "jetray.cli", "backup", "edit", large_backup(new, 8), url]
    # The upload cannot end before the answer to its beginning.
    proxy.intercept = once(
        lambda request: "?uploads" in request.path,
        lambda: (process.send_signal(stop), time.sleep(0.5)),
    )
    with subprocess.Popen([*command, "--force"], stderr=subprocess.PIPE, text=True) as process:
        assert "Traceback" not in process.communicate(timeout=WAIT_S)[1] and process.returncode
    assert "sound: 3 messages" in offline("verify", url)
    if stop == signal.SIGINT:
        assert s3.names() == ["a/backup.json", "a/stream.arc.s2"]
        assert not s3.has_unfinished_upload()
    said = offline("edit", new, url, "--force", "--to-seq", 1)
    assert ("is locked: waiting" in said) == (stop == signal.SIGKILL)
    assert s3.names() == ["a/backup.json", "a/stream.arc.s2"]


@pytest.mark.usefixtures("impatient")
def test_a_part_that_is_refused_aborts_the_upload(s3, proxy, tmp_path):
    proxy.intercept = lambda request: request.answer(507) if is_part(request) else request.forward()
    said = offline("edit", large_backup(tmp_path / "new", 5), s3 / "a", fails=True)
    assert said == f"Error: {s3 / 'a'}/stream.arc.s2: the store answered 507\n"
    assert s3.names() == [] and not s3.has_unfinished_upload()


async def save(url, source, before_commit=None, overwrite=False):
    """Copy a backup as a command would. Commands themselves cannot share a process's output."""
    chain = await BackupChain.open([LocalPath(source)])
    async with writing(parse_url(url, print), overwrite) as draft:
        await edit(chain, draft, Edit(), False, lambda size_bytes: None)
        if before_commit:
            await before_commit()


async def test_of_writers_that_race_only_one_writes(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOCK_RENEW_S", 0.1)
    sources = [write_backup(tmp_path / str(n), ROWS[:n]) for n in (1, 2, 3)]
    writers = []

    async def until_the_others_give_up():
        await eventually(lambda: sum(each.done() for each in writers) == 2)

    writers += [
        asyncio.create_task(save(s3 / "a", each, until_the_others_give_up, overwrite=True))
        for each in sources
    ]
    results = await asyncio.gather(*writers, return_exceptions=True)
    assert sum("in use by another jetray" in str(each) for each in results) == 2
    assert read_backup(s3.download("a", tmp_path / "a")) == ROWS[: results.index(None) + 1]


async def test_a_writer_that_has_lost_its_lock_writes_and_deletes_nothing(
    s3, tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "LOCK_RENEW_S", WAIT_S)  # as if it were suspended
    old, new = large_backup(tmp_path / "old", 5), write_backup(tmp_path / "new", ROWS)

    async def be_overtaken():
        for name, value in ("LOCK_RENEW_S", 0.1), ("LOCK_EXPIRY_S", 0), ("LOCK_FRESH_S", 0):
            monkeypatch.setattr(limits, name, value)
        await save(s3 / "a", new)

    with pytest.raises(StoreFailed, match="has taken over its lock"):
        await save(s3 / "a", old, be_overtaken)
    assert read_backup(s3.download("a", tmp_path / "a")) == ROWS
    assert s3.names() == ["a/backup.json", "a/stream.arc.s2"] and not s3.has_unfinished_upload()


def test_a_write_is_given_up_before_its_lock_can_expire(s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOCK_RENEW_S", 0.1)
    monkeypatch.setattr("jetray.backup.storage.writing.CLEANUP_TIMEOUT_S", 0.1)
    dying = dying_at(0, takes_effect=False)

    def intercept(request):
        if request.is_write:
            monkeypatch.setattr(limits, "LOCK_TRUSTED_S", 0.3)
        dying(request)

    proxy.intercept = intercept
    said = offline("edit", write_backup(tmp_path / "a", ROWS), s3 / "a", fails=True)
    assert "has not renewed its lock" in said and s3.names() == ["a/write.lock"]


def test_each_request_may_fail_once_and_each_write_may_lose_its_answer(s3, proxy, tmp_path):
    seen = set()

    def intercept(request):
        key = request.command, request.path, request.headers["Range"]
        if key in seen:
            return request.forward()
        seen.add(key)
        request.forward(answer=False) if request.command == "PUT" else request.answer(503)

    url = s3.upload(write_backup(tmp_path / "old", ROWS), "a")
    proxy.intercept = intercept
    offline("edit", large_backup(tmp_path / "new", 5), url, "--force")
    offline("edit", url, tmp_path / "back")
    assert read_backup(tmp_path / "back") == large_rows(5)
    assert s3.names() == ["a/backup.json", "a/stream.arc.s2"]


def test_a_reader_notices_that_its_object_is_replaced(s3, proxy, tmp_path):
    """Both backups have their blocks at the same offsets, so each range by itself is sound."""
    url, other = s3.upload(large_backup(tmp_path / "a", 1), "a"), tmp_path / "other"
    large_backup(other, 1, seed=1)
    proxy.intercept = once(
        lambda request: not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"),
        lambda: s3.upload(other, "a"),
    )
    assert "replaced or deleted while it was being read" in offline("verify", url, fails=True)


def test_the_data_of_one_backup_and_the_summary_of_another_are_not_sound(s3, tmp_path):
    for name, seed in ("a", 0), ("b", 1):
        offline("edit", large_backup(tmp_path / name, 1, seed), s3 / name)
    s3.store.copy("b/stream.arc.s2", "a/stream.arc.s2")
    for place in s3 / "a", s3.download("a", tmp_path / "download"):
        assert "are of different backups" in offline("verify", place, fails=True)


async def test_a_stall_may_outlast_the_servers_timeout(jetray_server, s3, proxy, monkeypatch):
    monkeypatch.setattr(format_limits, "CLIENT_TIMEOUT_S", 1.5)
    monkeypatch.setattr(format_limits, "KEEPALIVE_S", 0.1)
    monkeypatch.setattr(format_limits, "WINDOW_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "BUFFER_BYTES", 4 << 20)
    monkeypatch.setattr(format_limits, "CHUNK_BYTES", 32 << 10)
    said = await save_and_restore_with_stalls(jetray_server, s3, proxy, megabytes=7, stall_s=1.8)
    assert "has stalled" in said


async def save_and_restore_with_stalls(server, s3, proxy, megabytes, stall_s):
    js = await large_stream(server, megabytes)
    proxy.intercept = once(lambda request: "?uploads" in request.path, lambda: time.sleep(stall_s))
    said = await online(server, "create", "S", s3 / "a")
    await js.delete_stream("S")

    reads, stalled = count(), threading.Lock()

    def intercept(request):
        if "=262144-" in request.headers.get("Range", ""):
            with stalled:  # which also holds up the retries
                if next(reads) == 1:  # the first read checks the backup
                    time.sleep(stall_s)
        request.forward()

    proxy.intercept = intercept
    await online(server, "restore", s3 / "a")
    assert await counts(server) == {"S": 4 * megabytes} and next(reads) >= 2
    return said


@pytest.mark.usefixtures("impatient")
async def test_a_restore_whose_store_dies_leaves_no_stream(jetray_server, s3, proxy, tmp_path):
    url, reads = s3.upload(large_backup(tmp_path / "a", 1), "a"), count()

    def intercept(request):
        dies = "=262144-" in request.headers.get("Range", "") and next(reads) == 1
        request.drop() if dies else request.forward()

    proxy.intercept = intercept
    said = await online(jetray_server, "restore", url, fails=True)
    assert f"{url}/stream.arc.s2: cannot reach" in said and await counts(jetray_server) == {}
    assert "restored S: 4 messages" in await online(jetray_server, "restore", url)
