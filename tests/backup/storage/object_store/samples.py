"""Backups and streams that take more than one request."""

import random

from tests.backup.samples import write_backup


def large_rows(megabytes, seed=0):
    """Rows that do not compress."""
    payloads = random.Random(seed)
    return [(n, n, b"s.a", b"", payloads.randbytes(250_000)) for n in range(1, 4 * megabytes + 1)]


def large_backup(path, megabytes, seed=0):
    return write_backup(path, large_rows(megabytes, seed))


async def large_stream(server, megabytes):
    js = (await server.connect()).jetstream(timeout=30)
    await js.add_stream(name="S", subjects=["s.>"], storage="memory")
    for row in large_rows(megabytes):
        await js.publish("s.a", row[-1])
    return js
