import os

import pytest

from jetray.workers.pools import output
from jetray.workers.pools.environment import Redactor
from jetray.workers.pools.limits import LINE_CHARACTERS


@pytest.fixture
def captured(tmp_path, monkeypatch):
    """An `OutputFile` of at most 100 bytes, and the descriptor that it has taken over."""
    monkeypatch.setattr(output, "UNREAD_OUTPUT_BYTES", 100)
    monkeypatch.setattr(output, "LAST_OUTPUT_BYTES", 10)
    stream = os.open(os.devnull, os.O_WRONLY)
    yield output.OutputFile(tmp_path, stream), stream
    os.close(stream)


def test_output_that_is_read_in_time_is_whole_and_takes_no_room(captured, tmp_path):
    (file, stream), read = captured, b""
    for number in range(100):
        os.write(stream, b"%09d\n" % number)
        file.enforce_limit()
        read += file.read(1000).data
        assert (tmp_path / str(stream)).stat().st_size <= 100
    assert list(map(int, read.split())) == list(range(100))


def test_output_over_the_limit_is_dropped_with_a_notice(captured):
    file, stream = captured
    os.write(stream, b"x" * 101)
    file.enforce_limit()
    os.write(stream, b"later\n")
    assert file.read(1000).data == b"\n[101 bytes of output were dropped]\nlater\n"


def test_the_last_lines_of_a_flood_are_kept(captured):
    file, stream = captured
    os.write(stream, b"x" * 100 + b"\nlast\n")
    file.enforce_limit()
    os.write(stream, b"later\n")
    assert file.unread_bytes == len(b"last\nlater\n")
    pieces = [file.read(4).data for _ in range(3)]
    assert b"".join(pieces) == b"\n[101 bytes of output were dropped]\nlast\nlater\n"


def test_the_end_of_a_dead_workers_output_is_taken_in_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "LAST_OUTPUT_BYTES", 10)
    (tmp_path / "1").write_bytes(b"read\nunread\n")
    (tmp_path / "2").write_bytes(b"a long line\nlast\n")
    assert output.take_last_output(str(tmp_path), {1: 5}) == {
        1: b"unread\n",
        2: b"\n[12 bytes of output were dropped]\nlast\n",
    }
    assert not tmp_path.exists()


def test_a_line_has_no_secret_or_control_code_however_it_is_divided():
    (redactor := Redactor()).add("hunter22")
    reader, padding = output.LineReader(redactor), "x" * (LINE_CHARACTERS - 4)
    pieces = [b"a hunt", b"er22\x1b[2J\xff\r\n", f"{padding}hunter22 and more\nunended".encode()]
    lines = [*(line for piece in pieces for line in reader.feed(piece)), *reader.finish()]
    assert lines == [r"a ***\x1b[2J\xff", f"{padding}***  [cut]", "unended"]
