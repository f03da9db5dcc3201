"""Runs the two commands, and fills and reads streams without the code that they use."""

import asyncio
import base64
import json
import shlex
from pathlib import Path

from click.testing import CliRunner

from jetray.cli.main import main
from tests.support.waiting import eventually

EXTENSIONS = ("parquet", "jsonl", "csv")


async def jetray(server, line, fails=False):
    """Runs a command in this process, and returns all that it printed."""
    env = {"NATS_URL": server.url}
    result = await asyncio.to_thread(CliRunner().invoke, main, shlex.split(line), env=env)
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    assert bool(result.exit_code) == fails, result.output
    return result.output


class Stream:
    """A stream S on `s.>`. A message is a subject, a header block and a payload."""

    def __init__(self, client):
        self.client = client
        client.checks_schemas = False  # tests/conftest.py checks the same replies at the gateway

    @classmethod
    async def create(cls, server, **config):
        stream = cls(await server.raw())
        await stream.recreate(**config)
        return stream

    async def recreate(self, **config):
        await self.client.api("STREAM.DELETE.S")
        await self.configure("CREATE", **config)

    async def configure(self, action="UPDATE", **config):
        config = {"name": "S", "subjects": ["s.>"], "storage": "memory"} | config
        assert "error" not in await self.client.api(f"STREAM.{action}.S", config)

    async def state(self):
        return (await self.client.api("STREAM.INFO.S"))["state"]

    async def add(self, *messages):
        last = (await self.state())["last_seq"] + len(messages)
        for subject, block, payload in messages:
            sizes = len(block), len(block) + len(payload)
            line = (
                b"HPUB %b %d %d" % (subject, *sizes)
                if block
                else b"PUB %b %d" % (subject, sizes[1])
            )
            await self.client.send(b"%b\r\n%b%b\r\n" % (line, block, payload))
        await self.reaches(last)

    async def reaches(self, sequence):
        async def has_reached():
            return (await self.state())["last_seq"] >= sequence

        await eventually(has_reached)

    async def messages(self):
        state, found = await self.state(), []
        for seq in range(max(state["first_seq"], 1), state["last_seq"] + 1):
            if each := (await self.client.api("STREAM.MSG.GET.S", {"seq": seq})).get("message"):
                block, payload = (base64.b64decode(each.get(key, "")) for key in ("hdrs", "data"))
                found.append((each["subject"].encode(), block, payload))
        return found

    async def numbers(self):
        """The numbers of the rows of `write_numbers`, in the order in which they are stored."""
        return [int(json.loads(payload)["n"]) for *_, payload in await self.messages()]


def block(*lines):
    return b"NATS/1.0\r\n%b\r\n" % "".join(f"{line}\r\n" for line in lines).encode()


def write_numbers(numbers, name="n.csv"):
    Path(name).write_text("n,note\n" + "".join(f"{number},x\n" for number in numbers))
