"""What `jetray export` selects, and what it leaves on disk when it fails."""

import json
import os
import pty
import signal
import stat
from pathlib import Path

import pyarrow.parquet as pq

from jetray.data.rows import SCHEMA
from tests.client.proxy import Proxy
from tests.data.files.rig import EXTENSIONS, Stream, jetray
from tests.support.resources import small_disk
from tests.support.waiting import eventually


async def six_messages(server):
    stream = await Stream.create(server)
    for number in range(1, 7):
        await stream.add((b"s.%c" % b"abc"[number % 3], b"", b"%d" % number))
    return stream


async def test_the_bounds_include_both_ends_to_the_nanosecond(server):
    async def selected(options=""):
        await jetray(server, f"export S s.jsonl --force {options}")
        return [json.loads(line) for line in Path("s.jsonl").read_text().splitlines()]

    stream = await six_messages(server)
    times = [None, *(each["time"] for each in await selected())]
    for options, sequences in {
        "--subject s.a --subject s.b": [1, 3, 4, 6],
        "--from-seq 2 --to-seq 4": [2, 3, 4],
        f"--from-time {times[2]} --to-time {times[5]}": [2, 3, 4, 5],
        "--from-time '1h ago' --to-time '9999-12-31 UTC' --subject s.c --to-seq 4": [2],
        "--from-time '2300-01-01 UTC' --allow-empty": [],
        "--to-time '1971-01-01 UTC' --allow-empty": [],
    }.items():
        assert [each["seq"] for each in await selected(options)] == sequences, options
    assert (await stream.state())["consumer_count"] == 0


async def test_a_mistake_replaces_no_file(jetray_server):
    await six_messages(jetray_server)
    Path("s.csv").write_text("mine")
    for line, cause in {
        "export S s.csv": "s.csv exists already: pass --force",
        "export S s.csv --force --subject x": "pass --allow-empty",
        "export T s.csv --force": "stream not found",
        "export s.csv S": "The stream comes first",
        "export S s.csv --subject \udcff": "is not a subject",
        "export S s.xlsx": "one of .parquet, .jsonl",
        "export S s3://key:secret@bucket/s.csv": "not a URL",
        "import S ~$s.csv": "~$s.csv does not exist",
        "export S no/s.csv": "no/s.csv: No such file or directory",
    }.items():
        assert cause in await jetray(jetray_server, line, fails=True)
    assert os.listdir() == ["s.csv"] and Path("s.csv").read_text() == "mine"
    await jetray(jetray_server, "export S s.csv --force")
    assert stat.S_IMODE(os.stat("s.csv").st_mode) == 0o600


async def test_an_empty_stream_gives_files_that_import(jetray_server):
    await Stream.create(jetray_server)
    for extension in EXTENSIONS:
        assert "0 messages" in await jetray(jetray_server, f"export S s.{extension}")
        assert "stored 0 messages" in await jetray(jetray_server, f"import S s.{extension}")
    assert pq.read_schema("s.parquet") == SCHEMA


async def test_a_full_disk_leaves_the_old_file(jetray_server, tmp_path):
    stream = await Stream.create(jetray_server)
    await stream.add((b"s.a", b"", os.urandom(1 << 20)))
    with small_disk(tmp_path) as disk:
        paths = [disk.path / f"s.{extension}" for extension in EXTENSIONS]
        for path in paths:
            path.write_text("old")
        disk.fill()
        before = sorted(disk.path.iterdir())
        for path in paths:
            output = await jetray(jetray_server, f"export S {path} --force", fails=True)
            assert f"{path}: No space left on device" in output
            assert path.read_text() == "old"
        assert sorted(disk.path.iterdir()) == before


async def test_a_terminal_gets_a_bar_and_a_stopped_export_leaves_nothing(
    jetray_server, launcher, monkeypatch
):
    stream = await Stream.create(jetray_server, allow_direct=True)
    await stream.add((b"s.a", b"", b"1"))
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:

        def shows(text):
            shown.extend(screen.read() or b"")
            return text in shown

        async with Proxy(jetray_server.port) as proxy:
            held, line = proxy.at("up", b"DIRECT.GET"), "export S s.parquet"
            async with launcher.start(proxy, line, os.ttyname(terminal.fileno())) as process:
                await held
                await eventually(lambda: shows(b"Exporting S"))
                [hidden] = os.listdir()
                # Another export leaves the hidden file of a running one alone.
                assert await jetray(jetray_server, line) == "s.parquet: 1 message of S\n"
                assert sorted(os.listdir()) == [hidden, "s.parquet"]
                os.kill(process.pid, signal.SIGTERM)
                await eventually(lambda: shows(b"interrupted\r\n  Nothing was written."))
                assert await process.exit_code == 1
    assert os.listdir() == ["s.parquet"]
    Path(hidden).touch()  # as if it had been killed
    await jetray(jetray_server, "export S s.parquet --force")
    assert os.listdir() == ["s.parquet"]


async def test_the_commands_import_no_ray_and_name_a_missing_extra(jetray_server, launcher):
    assert "pip install 'jetray[data]'" in launcher.export_without_pyarrow
    await six_messages(jetray_server)
    for line in "export S s.parquet", "import S s.parquet --again":
        async with launcher.start(jetray_server, line) as process:
            assert "6 messages" in await process.output() and await process.exit_code == 0


async def test_a_damaged_parquet_export_is_refused(jetray_server):
    stream = await Stream.create(jetray_server)
    await stream.add((b"s.a", b"", os.urandom(20_000)))
    await jetray(jetray_server, "export S s.parquet")
    contents = bytearray(Path("s.parquet").read_bytes())
    contents[10_000] ^= 1
    Path("s.parquet").write_bytes(contents)
    assert "checksum" in await jetray(jetray_server, "import S s.parquet --again", fails=True)
