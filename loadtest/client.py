"""The requests that the benchmark and measurements make, through nats-py or on a bare socket."""

import asyncio
import json
import socket
from contextlib import suppress
from typing import Any

import nats
import nats.errors
from nats.aio.client import Client

TIMEOUT_S = 30


RETRY_S = 0.005


async def api(
    client: Client, subject: str, body: object = None, timeout_s: float = TIMEOUT_S
) -> Any:
    """Make one JetStream API request, and raise `RuntimeError` if the answer is an error."""
    data = b"" if body is None else json.dumps(body).encode()
    answer = json.loads((await client.request(f"$JS.API.{subject}", data, timeout_s)).data)
    if "error" in answer:
        raise RuntimeError(f"{subject}: {answer['error']['description']}")
    return answer


async def cluster_of(client: Client, stream: str) -> Any:
    """Return a stream's `cluster` info, once it has a leader and every replica is current."""
    while True:
        with suppress(RuntimeError, nats.errors.Error):
            cluster = (await api(client, f"STREAM.INFO.{stream}"))["cluster"]
            if cluster.get("leader") and all(
                each["current"] for each in cluster.get("replicas", ())
            ):
                return cluster
        await asyncio.sleep(0.02)


CONNECT = b'CONNECT {"verbose":false,"headers":true}\r\n'


def connect(port: int, first: bytes = b"") -> socket.socket:
    """Open a bare client socket, and send `CONNECT` followed by `first`."""
    client = socket.create_connection(("127.0.0.1", port), timeout=30)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.sendall(CONNECT + first)
    return client


def pub(subject: bytes, reply: bytes, payload: bytes) -> bytes:
    return b"PUB %b %b %d\r\n%b\r\n" % (subject, reply, len(payload), payload)
