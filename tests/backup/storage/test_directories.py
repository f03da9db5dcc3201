"""Where backups are written, who can read them, and what `--force` may destroy."""

import asyncio
import os
import shutil
import stat
from itertools import count, pairwise
from pathlib import Path

import pytest

from jetray.files import lock_directory
from tests.backup.client.test_online import ROWS, filled, publish
from tests.backup.samples import offline, online, read_backup, write_backup
from tests.backup.storage.test_sets import local


@pytest.mark.parametrize(
    "place",
    ["s3://me:secret@bucket/s", "s3:/b", "https://me:secret@host/s", "me@host:backups", "-", ""],
)
@pytest.mark.parametrize(
    "command",
    [
        "create S {}",
        "create --all {}",
        "create S new --since {}",
        "restore {}",
        "restore --all a {}",
        "inspect {}",
        "verify {}",
        "cat {}",
        "edit {} new",
        "edit a {}",
    ],
)
def test_what_is_no_directory_or_bucket_is_refused(tmp_path, monkeypatch, command, place):
    monkeypatch.chdir(tmp_path)
    write_backup(tmp_path / "a", ROWS)
    said = offline(*(word.format(place) for word in command.split()), fails=True)
    assert ("s3://" if ":" in place else "names none") in said and "secret" not in said
    assert os.listdir() == ["a"]


def test_a_time_of_day_is_a_fine_name_and_a_tilde_is_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_backup(tmp_path / "orders-2026-01-31T14:00", ROWS)
    offline("edit", "orders-2026-01-31T14:00", "~/b")
    assert read_backup(tmp_path / "home" / "b") == ROWS


async def test_all_that_is_written_is_private(jetray_server, tmp_path):
    js, given = await filled(jetray_server, 1), [tmp_path / "a", tmp_path / "set"]
    for path in given:
        path.mkdir()
    umask = os.umask(0)
    try:
        await online(jetray_server, "create", "S", tmp_path / "a")
        await online(jetray_server, "create", "S", tmp_path / "x" / "y", "--since", tmp_path / "a")
        await online(jetray_server, "create", "--all", tmp_path / "set")
        await local("edit", tmp_path / "a", tmp_path / "p" / "q")
        await js.delete_stream("S")
        await filled(jetray_server, 1)
        await online(jetray_server, "create", "S", tmp_path / "a", "--force")
    finally:
        os.umask(umask)
    written = [each for each in tmp_path.rglob("*") if each not in given]
    assert {(each.is_dir(), stat.S_IMODE(each.stat().st_mode)) for each in written} == {
        (True, 0o700),
        (False, 0o600),
    }


def test_a_replacement_that_stops_at_any_step_leaves_a_whole_backup(tmp_path, monkeypatch):
    new, path, moments = write_backup(tmp_path / "new", ROWS), tmp_path / "path", []
    write_backup(path, ROWS[:1])
    numbers = count()

    def watched(step):
        def wrapper(self, *arguments, **options):
            if self.parent == path:
                moments.append(shutil.copytree(path, tmp_path / f"moment{next(numbers)}"))
            return step(self, *arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watched(Path.replace))
        patch.setattr(Path, "unlink", watched(Path.unlink))
        offline("edit", new, path, "--force")
    verdicts = [offline("verify", each).split()[1] for each in moments]
    assert verdicts == sorted(verdicts) and set(verdicts) == {"1", "3"}
    for each in moments:
        assert "--force" in offline("edit", new, each, fails=True)
        offline("edit", new, each, "--force", "--from-seq", 4)
        assert sorted(os.listdir(each)) == ["backup.json", "stream.arc.s2"]
        assert read_backup(each) == ROWS[1:]


def test_two_commands_cannot_write_one_directory(tmp_path):
    source, path = write_backup(tmp_path / "a", ROWS), write_backup(tmp_path / "b", ROWS[:1])
    lock = lock_directory(path)
    assert "in use" in offline("edit", source, path, "--force", fails=True)
    os.close(lock)
    assert read_backup(path) == ROWS[:1]


async def test_an_increment_never_replaces_a_backup_that_it_builds_on(server, tmp_path):
    js, chain = await filled(server, 1), [tmp_path / name / "day" for name in "abcd"]
    await online(server, "create", "S", chain[0])
    for number, (base, path) in enumerate(pairwise(chain), 2):
        await publish(js, [number])
        await online(server, "create", "S", path, "--since", base)
    for path in chain:
        await online(server, "create", "S", path, "--since", chain[-1], "--force", fails=True)
    assert "4 messages" in await local("verify", *chain)


@pytest.mark.parametrize("what", ["S", "--all"])
async def test_a_base_that_is_replaced_is_kept_for_its_increment(server, tmp_path, what):
    js, sun, mon = await filled(server, 1), tmp_path / "sun", tmp_path / "mon"
    await online(server, "create", what, sun)
    await publish(js, [2])
    await online(server, "create", what, mon, "--since", sun)
    await publish(js, [3])
    assert "is an increment of it" in await online(server, "create", what, sun, "--force")
    assert "2 messages" in await local("verify", sun, mon)
    assert "3 messages" in await local("verify", sun)
    await online(server, "create", what, mon, "--since", sun, "--force")
    assert "3 messages" in await local("verify", sun, mon)


async def test_an_edit_does_not_replace_a_base(jetray_server, tmp_path):
    await filled(jetray_server, 1)
    await online(jetray_server, "create", "S", tmp_path / "a")
    await online(jetray_server, "create", "S", tmp_path / "b", "--since", tmp_path / "a")
    other = write_backup(tmp_path / "other", ROWS)
    assert "builds on" in await local("edit", other, tmp_path / "a", "--force", fails=True)


async def test_the_backup_of_a_lost_stream_outlives_that_of_its_empty_successor(server, tmp_path):
    js, path = await filled(server, 3), tmp_path / "nightly"
    await online(server, "create", "S", path)
    assert "kept" not in await online(server, "create", "S", path, "--force")
    await js.delete_stream("S")
    await filled(server, 0)
    assert "is kept in" in await online(server, "create", "S", path, "--force")
    await online(server, "create", "S", path, "--force")
    assert (read_backup(path), len(read_backup(path / "replaced.d"))) == ([], 3)
    other = write_backup(tmp_path / "other", ROWS)
    assert "unedited" in await local("edit", other, path, "--force", "--obfuscate", fails=True)


async def test_no_increment_is_made_of_a_damaged_base(jetray_server, tmp_path):
    await filled(jetray_server, 3000)
    await online(jetray_server, "create", "S", tmp_path / "a")
    file = tmp_path / "a" / "stream.arc.s2"
    file.write_bytes(file.read_bytes()[:-3])
    arguments = "create", "S", tmp_path / "b", "--since", tmp_path / "a"
    assert "cut short" in await online(jetray_server, *arguments, fails=True)


async def test_files_of_different_backups_are_not_sound(jetray_server, tmp_path):
    js = await filled(jetray_server, 1)
    await online(jetray_server, "create", "S", tmp_path / "a")
    await publish(js, [2])
    await online(jetray_server, "create", "S", tmp_path / "b")
    shutil.copy(tmp_path / "a" / "stream.arc.s2", tmp_path / "b")
    said = await asyncio.to_thread(offline, "verify", tmp_path / "b", fails=True)
    assert "different backups" in said


def test_a_backup_whose_config_is_lost_is_not_sound(tmp_path):
    path = write_backup(tmp_path / "a", ROWS, {"subjects": ["s.>"]})
    assert "not a stream's name" in offline("verify", path, fails=True)


@pytest.mark.usefixtures("_no_cloud")
@pytest.mark.parametrize(
    ("scheme", "cause"),
    [("s3", "is not encrypted"), ("gs", "service account"), ("az", "Account must be specified")],
)
def test_the_suites_settings_stop_a_command_before_it_reaches_a_cloud(scheme, cause):
    assert cause in offline("verify", f"{scheme}://bucket/a", fails=True)
