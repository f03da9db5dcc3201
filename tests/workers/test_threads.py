import asyncio
from threading import Barrier

from jetray.workers.threads import HandlerThreads


async def test_no_job_waits_behind_one_that_blocks():
    threads = HandlerThreads()
    for count in (1, 8, 3, 16):
        together = Barrier(count, timeout=30)
        jobs = [job for _ in range(count) for job in (together.wait, lambda: None)]
        results = await asyncio.gather(*[threads.submit(job, lambda: None) for job in jobs])
        assert sorted(results[::2]) == list(range(count))
    threads.close()
