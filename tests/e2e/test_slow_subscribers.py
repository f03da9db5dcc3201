"""A burst of core messages, to subscribers that read more slowly than it comes."""

import asyncio
import socket
import time

PAYLOAD = b"x" * 16_384
PUB = b"PUB burst %d\r\n%b\r\n" % (len(PAYLOAD), PAYLOAD)
MSG_BYTES = len(PUB) + len(b"1 ")


def connect(port, *lines):
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    client.sendall(b"\r\n".join([b'CONNECT {"verbose":false}', *lines, b""]))
    flush(client)
    return client


def flush(client):
    client.sendall(b"PING\r\n")
    with client.makefile("rb", buffering=0) as lines:
        while (line := lines.readline()) != b"PONG\r\n":
            assert line


def publish(client, count):
    for _ in range(count // 64):
        client.sendall(PUB * 64)
    flush(client)


def read(client, count, bytes_per_s):
    """Reads no faster than the rate, and returns how many messages' worth of bytes came."""
    buffer, total = bytearray(1 << 20), 0
    while total < count * MSG_BYTES and (size := client.recv_into(buffer)):
        total += size
        time.sleep(size / bytes_per_s)  # the subscriber's work
    return total // MSG_BYTES


async def burst(publisher_port, subscriber_port, count, bytes_per_s):
    """Returns how many messages the subscriber got."""
    with (
        await asyncio.to_thread(connect, subscriber_port, b"SUB burst 1") as subscriber,
        await asyncio.to_thread(connect, publisher_port) as publisher,
    ):
        _, received = await asyncio.gather(
            asyncio.to_thread(publish, publisher, count),
            asyncio.to_thread(read, subscriber, count, bytes_per_s),
        )
    return received


async def test_a_burst_reaches_a_subscriber_that_reads_40_mb_a_second(server):
    assert await burst(server.ports[0], server.ports[0], 7_680, 40e6) == 7_680  # 126 MB
