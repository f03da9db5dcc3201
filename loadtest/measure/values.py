"""Measures a group with state that has many keys: its memory, its failover and its restart."""

import asyncio
import json
import socket
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from random import Random
from typing import Any

import click
import nats
import nats.errors
import psutil
from nats.aio.client import Client

from loadtest.bench.case import wait_for_spares
from loadtest.brokers import JetrayUp, scratch_directory
from loadtest.client import api, connect, pub
from loadtest.processes import MB, actors_of

NODES = ("n1", "n2", "n3")
VALUE_BYTES = 100
WINDOW = 4000  # keys that are published and not yet committed
PULL = 500
ANSWER_S = 300
ASK_AGAIN_S = 0.1
NEXT = "$JS.API.CONSUMER.MSG.NEXT.IN.G"


def value_of(key: bytes) -> bytes:
    return key.ljust(VALUE_BYTES, b".")


def give_values(port: int, keys: int) -> None:
    """Publish one message for each key and commit its value, on a bare socket."""
    with connect(port, b"SUB inbox 1\r\nSUB done 2\r\n") as client:
        client.settimeout(ANSWER_S)
        published = committed = 0
        rest = b""
        while committed < keys:
            frames = []
            while published < keys and published - committed < WINDOW:
                numbers = range(published, min(published + PULL, keys))
                frames += [b"PUB in.%d 0\r\n\r\n" % n for n in numbers]
                frames.append(pub(NEXT.encode(), b"inbox", b"%d" % len(numbers)))
                published = numbers.stop
            client.sendall(b"".join(frames))
            *lines, rest = (rest + _receive(client)).split(b"\r\n")
            committed += _answer(client, lines)


def _receive(client: socket.socket) -> bytes:
    if data := client.recv(1 << 20):
        return data
    raise ConnectionError("the broker has closed the connection")


def _answer(client: socket.socket, lines: list[bytes]) -> int:
    """Commit each delivery among these protocol lines. Return how many commits they confirm."""
    frames, committed = [], 0
    for line in lines:
        if line.startswith(b"HMSG in."):
            _, subject, _, reply, _, _ = line.split()
            frames.append(pub(reply, b"done", _commit(subject[3:])))
        elif line == b'{"outcome":"committed"}':
            committed += 1
        elif line == b"PING":
            frames.append(b"PONG\r\n")
        elif line.startswith((b"{", b"-ERR", b"NATS/1.0 ")):
            raise RuntimeError(f"the broker has answered {line!r}")
    client.sendall(b"".join(frames))
    return committed


def _commit(key: bytes) -> bytes:
    return b'+COMMIT {"state":"%b"}' % b64encode(value_of(key))


async def group_call(client: Client, action: str, **body: object) -> Any:
    """Make a request of the group, again and again until it has a leader."""
    async with asyncio.timeout(ANSWER_S):
        while True:
            with suppress(nats.errors.Error):
                subject = f"$JETRAY.GROUP.{action}.IN.G"
                answer = json.loads((await client.request(subject, json.dumps(body).encode())).data)
                if "error" not in answer:
                    return answer
            await asyncio.sleep(ASK_AGAIN_S)


async def consumer_actors(broker: JetrayUp, *nodes: str) -> list[psutil.Process]:
    actors = [each for node in nodes for each in await asyncio.to_thread(actors_of, broker, node)]
    return [psutil.Process(a["pid"]) for a in actors if a["kind"] == "consumer" and a["replicas"]]


async def show_memory(broker: JetrayUp) -> None:
    sizes = [each.memory_info().rss / MB for each in await consumer_actors(broker, *NODES)]
    print(f"  the group's actors: {', '.join(f'{size:.0f}' for size in sizes)} MB resident")


async def commit_old_key(client: Client, key: bytes) -> None:
    """Have a key delivered with its value and committed, asking again until that succeeds."""
    await client.publish(f"in.{key.decode()}")
    inbox = await client.subscribe(client.new_inbox())
    pull = json.dumps({"batch": 1, "expires": int(ASK_AGAIN_S * 0.8e9)}).encode()
    async with asyncio.timeout(ANSWER_S):
        while True:
            await client.publish(NEXT, pull, inbox.subject)
            with suppress(nats.errors.TimeoutError):
                if (message := await inbox.next_msg(ASK_AGAIN_S)).reply:
                    break
                await asyncio.sleep(ASK_AGAIN_S / 10)
    await inbox.unsubscribe()
    assert b64decode((message.headers or {})["Jetray-State"]) == value_of(key), message
    reply = await client.request(message.reply, _commit(key), ANSWER_S)
    assert json.loads(reply.data) == {"outcome": "committed"}, reply


async def await_current(client: Client) -> str:
    """Return the group's leader, once every replica is current."""
    async with asyncio.timeout(ANSWER_S):
        while True:
            with suppress(RuntimeError, nats.errors.Error):
                cluster = (await api(client, "CONSUMER.INFO.IN.G"))["cluster"]
                if cluster.get("leader") and all(each["current"] for each in cluster["replicas"]):
                    return str(cluster["leader"])
            await asyncio.sleep(ASK_AGAIN_S)


async def await_quiet(broker: JetrayUp) -> None:
    """Wait until the group's actors are idle, as they are once they have indexed their values."""
    while True:
        actors = await consumer_actors(broker, *NODES)
        before_s = sum(sum(each.cpu_times()[:2]) for each in actors)
        await asyncio.sleep(1)
        used_s = sum(sum(each.cpu_times()[:2]) for each in actors) - before_s
        if len(actors) == len(NODES) and used_s < 0.2:
            return


async def time_kill(client: Client, victims: list[psutil.Process], key: bytes) -> float:
    killed_s = time.monotonic()
    for victim in victims:
        victim.kill()
    await commit_old_key(client, key)
    return time.monotonic() - killed_s


async def count_listed(client: Client) -> int:
    listed, cursor = 0, ""
    while True:
        page = await group_call(client, "STATE.LIST", cursor=cursor, limit=10_000, keys_only=True)
        listed, cursor = listed + len(page["values"]), page["cursor"]
        if not cursor:
            return listed


async def measure(broker: JetrayUp, keys: int) -> None:
    random = Random(1)
    async with await nats.connect(broker.urls[0]) as client:
        stream = {"name": "IN", "subjects": ["in.*"], "num_replicas": 3, "retention": "workqueue"}
        await wait_for_spares(client, broker)  # so that each replica has its own actor
        await api(client, "STREAM.CREATE.IN", stream)
        metadata = {"jetray.group.key": "tokens:2", "jetray.group.state": "true"}
        config: dict[str, object] = {
            "durable_name": "G",
            "ack_policy": "explicit",
            "metadata": metadata,
        }
        config |= {"max_ack_pending": WINDOW}
        await wait_for_spares(client, broker)
        await api(client, "CONSUMER.CREATE.IN.G", {"stream_name": "IN", "config": config})

        start_s = time.monotonic()
        await asyncio.to_thread(give_values, broker.ports[0], keys)
        rate, held = keys / (time.monotonic() - start_s), await group_call(client, "INFO")
        print(f"{held['values']:,} values of {VALUE_BYTES} bytes, at {rate:,.0f} commits a second")
        await show_memory(broker)

        for _ in range(3):
            await await_quiet(broker)
            leader = await consumer_actors(broker, await await_current(client))
            pause_s = await time_kill(client, leader, b"%d" % random.randrange(keys))
            print(f"  an old key is committed {pause_s:.2f} s after kill -9 of the leader")

        await await_quiet(broker)
        victims = await consumer_actors(broker, *NODES)
        pause_s = await time_kill(client, victims, b"%d" % random.randrange(keys))
        print(f"  and {pause_s:.1f} s after kill -9 of all three replicas")
        await await_quiet(broker)
        await show_memory(broker)

        start_s = time.monotonic()
        listed = await count_listed(client)
        print(f"  {listed:,} keys are listed in {time.monotonic() - start_s:.0f} s")


@click.command()
@click.option("--keys", default=10_000_000, help="How many keys get a value.")
def main(keys: int) -> None:
    """Measure the memory, the failover and the restart of a group with many values."""
    with scratch_directory() as home, JetrayUp(home, 3) as broker:
        asyncio.run(measure(broker, keys))
