"""Backups made by hand, and the `jetray backup` command."""

import asyncio
import json

from click.testing import CliRunner

from jetray.backup.format.archive import (
    END_MARK,
    ArchivedStreamState,
    ArchiveHead,
    ArchiveReader,
    encode_batch,
    encode_head,
)
from jetray.cli.main import main
from jetray.wire.batch import StoredBatch


def archive(rows, consumers=None, last_seq=None):
    """Rows are sequence, time, subject, header and payload."""
    state = ArchivedStreamState(len(rows), 0, rows[0][0] if rows else 0)
    state.last_seq = last_seq or max((row[0] for row in rows), default=0)
    batch = StoredBatch(*([row[column] for row in rows] for column in range(5)))
    return encode_head(ArchiveHead(state, consumers or {}), 1) + encode_batch(batch) + END_MARK


def rows_of(data, chunk_bytes=1 << 20):
    reader, rows = ArchiveReader(), []
    for start in range(0, len(data), chunk_bytes):
        for batch in reader.feed(data[start : start + chunk_bytes]):
            columns = batch.seqs, batch.times, batch.subjects, batch.headers, batch.payloads
            rows += zip(*columns, strict=True)
    reader.finish()
    return rows


def write_backup(path, rows, config=None, consumers=None):
    path.mkdir()
    (path / "stream.arc.s2").write_bytes(archive(rows, consumers))
    config = config or {"name": "S", "subjects": ["s.>"]}
    (path / "backup.json").write_text(json.dumps({"config": config, "state": {}}))
    return path


def read_backup(path):
    return rows_of((path / "stream.arc.s2").read_bytes())


def offline(*arguments, fails=False):
    result = CliRunner().invoke(main, ["backup", *map(str, arguments)], catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


async def online(server, *arguments, fails=False):
    return await asyncio.to_thread(offline, *arguments, "--server", server.url, fails=fails)
