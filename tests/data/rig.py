"""A stream named S, and ways to fill and read it that share no code with `jetray.data`."""

import base64
from contextlib import aclosing

import pyarrow as pa

from jetray.data.connection import connect
from jetray.data.ranges import resolve_range
from jetray.data.reader import read_rows
from jetray.data.rows import SCHEMA
from jetray.login import Login

# The configs that make a reader use each of its ways.
WAYS = {"consumer": {}, "direct": {"allow_direct": True}, "gets": {"retention": "workqueue"}}


async def create(server, name="S", **config):
    """Create the stream, and return a raw client."""
    raw = await server.raw(len(server.ports) - 1)
    config = {"name": name, "subjects": [f"{name.lower()}.>"]} | config
    assert "error" not in await raw.api(f"STREAM.CREATE.{name}", config)
    return raw


async def fill(raw, count, subject=lambda number: "s.a"):
    """Publish messages whose payloads are the numbers from 1."""
    frames = [
        b"PUB %b %d\r\n%d\r\n" % (subject(number).encode(), len(str(number)), number)
        for number in range(1, count)
    ]
    await raw.send(b"".join(frames))
    assert "error" not in (await raw.request(subject(count), b"%d" % count)).json()


async def state(raw, name="S"):
    return (await raw.api(f"STREAM.INFO.{name}"))["state"]


async def stored(raw, sequence, name="S"):
    """Return a message's subject, header block and payload."""
    message = (await raw.api(f"STREAM.MSG.GET.{name}", {"seq": sequence}))["message"]
    return message["subject"], *(base64.b64decode(message.get(key, "")) for key in ("hdrs", "data"))


async def read(urls, *filters, name="S", **bounds):
    async with connect(urls, Login()) as connection:
        wanted = await resolve_range(connection, name, filters, **bounds)
        async with aclosing(read_rows(connection, wanted)) as batches:
            return pa.Table.from_batches([batch async for batch in batches], SCHEMA)


def numbers(table):
    return [int(data) for data in table["data"].to_pylist()]


def numbered(count, start=1):
    """Return rows whose payloads are numbers."""
    data = [b"%d" % number for number in range(start, start + count)]
    return pa.record_batch({"subject": ["s.a"] * count, "data": data})
