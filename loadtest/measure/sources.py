"""Measures how closely a source or mirror follows a publisher at full speed."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

import click
import nats
from nats.aio.client import Client

from loadtest.bench.case import Case
from loadtest.bench.cli_workloads import STREAM, publish_to_existing
from loadtest.brokers import Broker, JetrayUp, NatsServer, scratch_directory
from loadtest.client import api

SAMPLE_S = 0.05
ORIGIN = {"name": STREAM}
PARTITIONED = [{"src": "bench.*", "dest": "{{partition(8,1)}}.bench.{{wildcard(1)}}"}]
# The origin's settings, the copy's, and options for the publisher.
KINDS: dict[str, tuple[dict[str, Any], dict[str, Any], list[str]]] = {
    "source": ({}, {"sources": [ORIGIN]}, []),
    "mirror": ({}, {"mirror": ORIGIN}, []),
    "ids": ({}, {"sources": [ORIGIN]}, ["--dedup"]),
    "workqueue": ({"retention": "workqueue"}, {"sources": [ORIGIN]}, []),
    "partitions": (
        {},
        {
            "sources": [ORIGIN | {"subject_transforms": PARTITIONED}],
            "retention": "workqueue",
            "discard": "new",
        },
        [],
    ),
    "remote": ({}, {"mirror": ORIGIN | {"external": {"api": "$JS.far.API"}}}, []),
}


async def last_seq(client: Client, stream: str) -> int:
    return int((await api(client, f"STREAM.INFO.{stream}"))["state"]["last_seq"])


async def follow(kind: str, origin: Broker, copier: Broker, messages: int) -> str:
    origin_config, copy_config, options = KINDS[kind]
    async with (
        await nats.connect(origin.urls[0]) as far,
        await nats.connect(copier.urls[0]) as near,
    ):
        replicas = len(origin.urls)
        config = ORIGIN | {"subjects": ["bench.*"], "num_replicas": replicas} | origin_config
        await api(far, f"STREAM.CREATE.{STREAM}", config)
        await api(near, "STREAM.CREATE.COPY", {"name": "COPY", "num_replicas": 3} | copy_config)
        case, worst = Case("async", replicas, 128, messages), 0
        publishing = asyncio.create_task(
            asyncio.to_thread(publish_to_existing, origin, case, *options)
        )
        while not (await asyncio.wait([publishing], timeout=SAMPLE_S))[0]:
            worst = max(worst, await last_seq(far, STREAM) - await last_seq(near, "COPY"))
        per_s, ended_s = publishing.result().per_s, time.perf_counter()
        while await last_seq(near, "COPY") < messages:
            await asyncio.sleep(SAMPLE_S / 10)
        late_s = time.perf_counter() - ended_s
        await api(near, "STREAM.DELETE.COPY")
        await api(far, f"STREAM.DELETE.{STREAM}")
    return f"{kind:11} {per_s:11,.0f} {worst:13,} {late_s:17.2f}"


@click.command()
@click.argument("kinds", nargs=-1, type=click.Choice(list(KINDS)))
@click.option("--messages", type=click.IntRange(min=5), default=500_000, help="Of 128 bytes.")
def main(kinds: list[str], messages: int) -> None:
    """Publish to a stream as fast as it takes messages, while one of each of KINDS copies it.

    Both have three replicas, but the remote origin is on one nats-server that syncs always.
    """
    with ExitStack() as running:
        home = running.enter_context(scratch_directory())
        far = running.enter_context(NatsServer(home / "far", sync_always=True))
        config = home / "jetray.yaml"
        config.write_text(f"accounts: {{$G: {{remotes: {{far: {{urls: {far.urls}}}}}}}}}")
        near = running.enter_context(JetrayUp(home / "near", 3, "--config", str(config)))
        click.echo("copy        publishes/s  greatest lag  seconds to catch up")
        for kind in kinds or KINDS:
            click.echo(asyncio.run(follow(kind, far if kind == "remote" else near, near, messages)))
