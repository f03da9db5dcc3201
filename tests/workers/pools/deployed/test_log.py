from jetray.workers.pools.deployed import log
from jetray.workers.pools.environment import Redactor
from jetray.workers.pools.output import Line
from tests.support.modes import is_open_to_others


def numbers(lines):
    return [int(line.split()[-1]) for line in lines]


def test_the_log_is_bounded_and_is_followed_across_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "LOG_BYTES", 300)
    monkeypatch.setattr(log, "STEP_S", 0)
    path = tmp_path / "pool.log"
    writer, following = log.PoolLog(path, Redactor()), log.read(path, None, follow=True)
    for number in range(100):
        writer.add_output(Line("w", 1, False, str(number)))
        assert numbers([next(following)]) == [number]
    following.close()
    writer.close()
    files = list(tmp_path.iterdir())
    assert sum(file.stat().st_size for file in files) < 700
    assert not any(map(is_open_to_others, files))
    kept = numbers(log.read(path, None, follow=False))
    assert len(kept) > 10 and kept == list(range(kept[0], 100))
    assert numbers(log.read(path, 2, follow=False)) == [98, 99]


def test_a_workers_line_cannot_pass_for_anothers(tmp_path):
    writer = log.PoolLog(tmp_path / "pool.log", Redactor())
    for name in ("w", "pool"):
        writer.add_output(Line("w", 1, False, f"2020-01-01 00:00:00,000 {name} text"))
    writer.close()
    lines = [line.split(" ", 2)[2] for line in log.read(tmp_path / "pool.log", None, False)]
    assert lines == ["w text", "w 2020-01-01 00:00:00,000 pool text"]
