import os

from jetray.workers.pools import ray_logs


def test_only_the_logs_of_a_pools_own_ended_workers_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_logs, "ENDED_WORKERS_WITH_LOGS", 2)
    (logs := tmp_path / "logs").mkdir()

    def files(*workers):
        names = "worker-{}-01-7.out", "worker-{}-01-7.err", "python-core-worker-{}_7.log"
        return {logs / name.format(worker) for worker in workers for name in names}

    def start(pool, worker):
        for path in files(worker):
            path.touch()
        for record in tmp_path.glob("jetray-pool-*/*"):  # a second passes
            os.utime(record, (0, record.stat().st_mtime - 1))
        return ray_logs.register(tmp_path, pool, worker)

    os.close(start("other", "a0"))
    oldest = start("p", "b0")
    for number in range(6):
        os.close(start("p", f"c{number}"))
    assert set(logs.iterdir()) == files("a0", "b0", "c3", "c4", "c5")
    os.close(oldest)
    os.close(start("p", "d0"))
    assert set(logs.iterdir()) == files("a0", "b0", "c5", "d0")
