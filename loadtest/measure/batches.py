"""Measures atomic batches on three replicas of a running cluster, jetray's or nats-server's."""

import asyncio
import json
import time
import uuid
from statistics import median

import click
import nats
from nats.aio.client import Client

TIMEOUT_S = 60
SHAPES = [(count, size_bytes) for size_bytes in (128, 64 << 10) for count in (10, 100, 1000)]
EVENTS = ("opened", "added", "paid", "sent")


async def _acked(client: Client, subject: str, body: bytes, headers: dict[str, str]) -> float:
    """Publish, and return the seconds until the ack. An error ends the measurement."""
    start_s = time.perf_counter()
    answer = await client.request(subject, body, TIMEOUT_S, headers=headers or None)
    if answer.data and "error" in json.loads(answer.data):
        raise click.ClickException(answer.data.decode())
    return time.perf_counter() - start_s


async def _batch(client: Client, count: int, body: bytes) -> tuple[float, float]:
    """Publish one batch. Return the seconds that its commit took, and that all of it took."""
    start_s, batch_id = time.perf_counter(), uuid.uuid4().hex
    batch_headers = [
        {"Nats-Batch-Id": batch_id, "Nats-Batch-Sequence": str(n + 1)} for n in range(count)
    ]
    for headers in batch_headers[:-2]:
        await client.publish("batches.a", body, headers=headers)
    await _acked(client, "batches.a", body, batch_headers[-2])
    commit_s = await _acked(
        client, "batches.a", body, batch_headers[-1] | {"Nats-Batch-Commit": "1"}
    )
    return commit_s, time.perf_counter() - start_s


async def _commits(client: Client, bystander: Client) -> None:
    waits_s: list[float] = []

    async def publish_beside() -> None:
        while True:
            await asyncio.sleep(0.02)
            waits_s.append(await _acked(bystander, "beside.a", b"", {}))

    click.echo("messages   bytes  commit ms  whole ms  longest publish to another stream, ms")
    async with asyncio.TaskGroup() as tasks:
        beside = tasks.create_task(publish_beside())
        for count, size_bytes in SHAPES:
            waits_s.clear()
            rounds = 3 if count * size_bytes > 10 << 20 else 21
            times_s = [await _batch(client, count, bytes(size_bytes)) for _ in range(rounds)]
            commit_ms, whole_ms = (median(column) * 1000 for column in zip(*times_s, strict=True))
            beside_ms = max(waits_s, default=0) * 1000
            click.echo(
                f"{count:8} {size_bytes:7} {commit_ms:10.1f} {whole_ms:9.1f} {beside_ms:7.0f}"
            )
        beside.cancel()


async def _guards(client: Client) -> None:
    click.echo("subjects  median ms of a publish: plain, and with a wildcard guard")
    stored = 0
    for subjects in (20_000, 2_000_000):
        for number in range(stored, subjects):
            subject = f"batches.{number // len(EVENTS)}.{EVENTS[number % len(EVENTS)]}"
            if number % 5000 == 4999:
                await _acked(client, subject, b"", {})
            else:
                await client.publish(subject, b"")
        stored, plain_s, guarded_s = subjects, [], []
        for order in range(1, subjects // len(EVENTS), subjects // 2000):
            text = f"batches.{order}.*"
            last = await client.jetstream().get_msg("BATCHES", subject=text)
            guard = {
                "Nats-Expected-Last-Subject-Sequence": str(last.seq),
                "Nats-Expected-Last-Subject-Sequence-Subject": text,
            }
            guarded_s.append(await _acked(client, f"batches.{order}.added", b"", guard))
            plain_s.append(await _acked(client, f"batches.{order}.added", b"", {}))
        click.echo(f"{subjects:8} {median(plain_s) * 1000:8.2f} {median(guarded_s) * 1000:8.2f}")


async def _measure(what: str, url: str) -> None:
    async with await nats.connect(url) as client, await nats.connect(url) as bystander:
        streams, names = client.jetstream(timeout=TIMEOUT_S), ("BATCHES", "BESIDE")
        for name in names:
            subjects = [f"{name.lower()}.>"]
            await streams.add_stream(
                name=name, subjects=subjects, num_replicas=3, allow_atomic=True
            )
        try:
            await (_commits(client, bystander) if what == "commits" else _guards(client))
        finally:
            for name in names:
                await streams.delete_stream(name)


@click.command()
@click.argument("what", type=click.Choice(["commits", "guards"]))
@click.argument("url")
def main(what: str, url: str) -> None:
    """Time commits of several sizes, or wildcard guards among few and many subjects."""
    asyncio.run(_measure(what, url))
