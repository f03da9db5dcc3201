import errno
import logging
from pathlib import Path

import pytest

from jetray.actors import logs
from jetray.config.schema import LogConfig


@pytest.fixture
def log():
    loggers = [logging.getLogger(name) for name in ("jetray", "asyncio")]
    before = [(each.handlers, each.propagate, each.level) for each in loggers]
    yield loggers[0]
    for handler in loggers[0].handlers:
        handler.close()
    for each, (handlers, propagate, level) in zip(loggers, before, strict=True):
        each.handlers, each.propagate = handlers, propagate
        each.setLevel(level)


def test_a_log_that_cannot_be_opened_stops_no_actor_and_resumes(tmp_path, log):
    directory = tmp_path / "away"
    logs.start(directory, LogConfig(), "n1", "gateway")
    log.error("dropped")
    directory.mkdir()
    log.error("kept")
    directory.rename(tmp_path / "first")
    log.error("dropped")
    directory.mkdir()
    log.error("kept again")
    lines = [(path / logs.FILE).read_text() for path in (tmp_path / "first", directory)]
    assert [line.partition("] ")[2] for line in lines] == ["kept\n", "kept again\n"]


def test_a_long_log_stays_where_it_is_on_a_read_only_disk(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 1)
    (tmp_path / logs.FILE).write_text("long")
    with monkeypatch.context() as read_only:
        read_only.setattr(Path, "replace", refuse)
        logs.rotate(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [logs.FILE]
    logs.rotate(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [f"{logs.FILE}.1"]


def test_only_its_owner_may_read_a_log_even_one_that_was_there(tmp_path, log):
    path = tmp_path / logs.FILE
    path.touch()
    path.chmod(0o644)
    logs.start(tmp_path, LogConfig(), "n1", "gateway")
    log.error("in the old file")
    assert path.stat().st_mode & 0o777 == 0o600
    path.unlink()
    log.error("in a new one")
    assert path.stat().st_mode & 0o777 == 0o600
