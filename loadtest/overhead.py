"""Measures what `jetray.locust` adds to plain nats-py: `python -m loadtest.overhead`.

Each client publishes 128 bytes to a memory stream of one nats-server, and waits for each ack. It
runs in a process of its own, since importing Locust patches the standard library.
"""

import asyncio
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from loadtest.brokers import NatsServer, scratch_directory

SECONDS = 3
PAYLOAD = bytes(128)
# Users who publish without a pause, and further users who are connected but idle.
CASES = (1, 0), (1, 1000), (50, 0), (1000, 0)


def _summary(latencies_s: list[float], wall_s: float, cpu_s: float) -> str:
    percentiles = statistics.quantiles(latencies_s, n=100)
    return (
        f"{len(latencies_s) / wall_s:7,.0f}/s  median {percentiles[49] * 1e3:7.3f} ms"
        f"  p99 {percentiles[98] * 1e3:7.3f} ms  CPU {cpu_s / len(latencies_s) * 1e6:4.0f} µs each"
    )


def plain(url: str, busy: int, idle: int) -> str:
    import nats
    from nats.aio.client import Client

    latencies_s: list[float] = []

    async def publish(client: Client, end_s: float) -> None:
        js = client.jetstream()
        while (start_s := time.perf_counter()) < end_s:
            await js.publish("S", PAYLOAD)
            latencies_s.append(time.perf_counter() - start_s)

    async def run() -> str:
        clients = [await nats.connect(url) for _ in range(busy + idle)]
        await clients[0].jetstream().add_stream(name="S", storage="memory", max_msgs=1000)
        start_s, cpu_s = time.perf_counter(), time.process_time()
        await asyncio.gather(*(publish(each, start_s + SECONDS) for each in clients[:busy]))
        return _summary(latencies_s, time.perf_counter() - start_s, time.process_time() - cpu_s)

    return asyncio.run(run())


def with_locust(url: str, busy: int, idle: int) -> str:
    import gevent
    from locust import events
    from locust.env import Environment

    from jetray.locust import NatsUser

    latencies_s: list[float] = []

    class Publisher(NatsUser):
        host, timeout_s = url, 30

    def publish(user: NatsUser, end_s: float) -> None:
        while time.perf_counter() < end_s:
            assert user.client.publish("S", PAYLOAD)
            gevent.sleep(0)  # as Locust does between tasks

    def record(response_time: float, **_: object) -> None:
        latencies_s.append(response_time / 1000)

    environment = Environment(events=events)
    environment.create_local_runner()  # which keeps the statistics
    events.init.fire(environment=environment)
    users = [Publisher(environment) for _ in range(busy + idle)]
    for user in users:
        user.client.connection.connect()
    environment.events.request.add_listener(record)
    start_s, cpu_s = time.perf_counter(), time.process_time()
    publishers = [gevent.spawn(publish, each, start_s + SECONDS) for each in users[:busy]]
    gevent.joinall(publishers, raise_error=True)
    return _summary(latencies_s, time.perf_counter() - start_s, time.process_time() - cpu_s)


def _in_new_process(client: Callable[[str, int, int], str], url: str, busy: int, idle: int) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(client, url, busy, idle).result()


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    with scratch_directory() as home, NatsServer(home) as server:
        for busy, idle in CASES:
            for client in plain, with_locust:
                figures = _in_new_process(client, server.urls[0], busy, idle)
                print(f"{busy:4} busy {idle:4} idle  {client.__name__:11} {figures}", flush=True)


if __name__ == "__main__":
    main()
