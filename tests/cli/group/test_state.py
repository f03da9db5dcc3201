"""`jetray group state`."""

import asyncio
import json
import os
import pty
import sys
from base64 import b64decode
from urllib.parse import unquote_to_bytes

import pytest

from jetray.cli.group import state
from jetray.cli.target import ApiSession
from jetray.consumer.limits import MAX_LISTINGS
from tests.cli.group.rig import Rig
from tests.support import tools

VALUES = {
    b"plain": b"12",
    b"ann@example.com": "caf\u00e9\nline".encode(),
    b"\xff\x1b[2J 100%": bytes(range(256)),
    b"empty": b"",
}


@pytest.fixture
async def rig(jetray_server):
    rig = await Rig.create(jetray_server, "--state")
    for key, value in VALUES.items():
        await rig.set(key, value)
    return rig


def exported(path):
    lines = [json.loads(line) for line in path.read_text("ascii").splitlines()]
    values = {unquote_to_bytes(each["key"]): b64decode(each["value"]) for each in lines}
    assert len(values) == len(lines)
    return values


def before_later_pages(monkeypatch, act):
    """Export one value a page, and await `act()` on this loop before each page but the first."""
    loop, request = asyncio.get_running_loop(), ApiSession.request

    async def interrupted(self, subject, kind, body=None):
        if getattr(body, "cursor", "") and not body.close:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(act(), loop))
        return await request(self, subject, kind, body)

    monkeypatch.setattr(state, "VALUES_PAGE", 1)
    monkeypatch.setattr(ApiSession, "request", interrupted)


async def test_each_key_of_the_list_gets_its_value_as_text_or_exactly(rig):
    listing = await rig.cli("state")
    heading, _, _, *rows = listing.splitlines()
    assert heading == "4 of 4 values" and listing.replace("\n", "").isprintable()
    for row, (key, value) in zip(rows, VALUES.items(), strict=True):
        shown = row.split()[0]
        assert unquote_to_bytes(shown) == key
        assert (await rig.invoke("state", shown, "--raw")).stdout_bytes == value
        assert (await rig.cli("state", shown))[:-1].isprintable()
    assert await rig.cli("state", "ann@example.com") == "caf\u00e9\\nline\n"
    assert (await rig.invoke("state", "\udcff\x1b[2J 100%", "--raw")).stdout_bytes[255] == 255
    assert "1 of 4 values" in await rig.cli("state", "--prefix=ann@")
    assert "Values: 4. Outputs waiting: 0." in await rig.cli("members")


async def test_a_long_key_is_found_whole_and_a_lifetime_is_shown(rig):
    await rig.set(b"k" * 300, b"brief", ttl=3600 * 10**9)
    found = json.loads(await rig.cli("state", "k" * 300, "--json"))
    assert found["expires"] > found["updated"] and b64decode(found["value"]) == b"brief"
    assert await rig.cli("state", found["key"]) == "brief\n"
    assert found["expires"][:19] in await rig.cli("state", "--prefix=kk")


async def test_raw_bytes_are_kept_from_a_terminal(rig):
    reader, terminal = pty.openpty()
    command = "group", "state", "IN", "G", "plain", "--raw", f"--server={rig.server.url}"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "jetray.cli", *command, stdout=terminal, stderr=terminal
    )
    assert await process.wait() == 2
    assert b"Send them to a file or a pipe" in os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)


async def test_lists_that_stop_early_leave_no_listing_open(rig):
    for _ in range(MAX_LISTINGS + 1):
        assert "1 of 4 values" in await rig.cli("state", "--limit=1")


async def test_mistakes_are_named(rig, tmp_path):
    assert "key 'nobody' has no value" in await rig.cli("state", "nobody", exit_code=1)
    assert "names no key" in await rig.cli("state", "", exit_code=1)
    for wrong in ["--raw"], ["plain", "--prefix=p"], ["--export=-"], ["--export=/dev/null"]:
        await rig.cli("state", *wrong, exit_code=2)
    nowhere = await rig.cli("state", "--export", tmp_path / "no" / "file", exit_code=1)
    assert "was not written: No such file or directory" in nowhere

    await rig.cli("create", "--key=subject", group="H")
    stateless = await rig.cli("state", "--export", tmp_path / "file", group="H", exit_code=1)
    assert "the group has no state" in stateless and not list(tmp_path.iterdir())


async def test_an_export_is_exact_private_and_replaces_a_file_only_by_force(rig, tmp_path):
    path = tmp_path / "values.jsonl"
    assert await rig.cli("state", "--export", path) == f"Exported 4 values to {path}.\n"
    assert exported(path) == VALUES and path.stat().st_mode & 0o777 == 0o600
    assert "add --force" in await rig.cli("state", "--export", path, "--prefix=p", exit_code=1)
    assert exported(path) == VALUES
    await rig.cli("state", "--export", path, "--prefix=p", "--force")
    assert exported(path) == {b"plain": b"12"} and list(tmp_path.iterdir()) == [path]


async def test_an_export_shows_one_moment_while_commits_go_on(rig, tmp_path, monkeypatch):
    async def change():
        await rig.set(b"plain", b"later")
        await rig.set(b"empty", b"later")

    before_later_pages(monkeypatch, change)
    await rig.cli("state", "--export", tmp_path / "file")
    assert exported(tmp_path / "file") == VALUES


async def test_an_export_that_breaks_off_leaves_the_old_file(rig, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    before_later_pages(monkeypatch, lambda: rig.client.api("CONSUMER.DELETE.IN.G"))
    assert "not found" in await rig.cli("state", "--export", path, "--force", exit_code=1)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


async def test_an_export_that_runs_out_of_room_leaves_no_file(rig, tmp_path):
    tools.require_program("prlimit")
    command = "group", "state", "IN", "G", "--export", tmp_path / "file", "-s", rig.server.url
    jetray = sys.executable, "-B", "-m", "jetray.cli"
    done = await tools.run("prlimit", "--fsize=100", *jetray, *command, check=False)
    assert done.returncode == 1 and "was not written: File too large" in done.stderr
    assert not list(tmp_path.iterdir())


async def test_an_export_starts_again_under_a_new_leader(jetray_cluster, tmp_path, monkeypatch):
    rig, changes = await Rig.create(jetray_cluster, "--state"), ["CONSUMER.LEADER.STEPDOWN.IN.G"]
    for key, value in VALUES.items():
        await rig.set(key, value)

    async def change_leader():
        if changes:
            assert (await rig.client.api(changes.pop()))["success"]

    before_later_pages(monkeypatch, change_leader)
    assert "starts again" in await rig.cli("state", "--export", tmp_path / "file")
    assert exported(tmp_path / "file") == VALUES and len(list(tmp_path.iterdir())) == 1
